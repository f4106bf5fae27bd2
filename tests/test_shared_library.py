"""The library that the executable carries. tests/install has the same for installed copies."""

import shutil

from harness import GPUFETTO


def test_a_copy_of_the_executable_records_alone(lab):
    copy = shutil.copy(GPUFETTO, lab.folder)
    lab.run(copy, *lab.record_command("init(); launch(); sync()")[1:])
    assert lab.load().count() == 1


def test_a_limit_on_file_size_that_stops_the_unpacking_is_named(lab):
    # The real home's cache is the next choice, and may have the library already.
    lab.env["HOME"] = str(lab.folder)
    stderr = lab.run("prlimit", "--fsize=500000", GPUFETTO, "env", status=1).stderr
    assert "the library is larger than `ulimit -f` allows" in stderr
