"""`--version` and every trace say which build they come from."""

import re
import subprocess
import tomllib

import pytest
from harness import DATA, ROOT
from harness.convert import convert

WRITERS = """
    SELECT DISTINCT extract_arg(source_arg_set_id, 'description') AS writer FROM track
    WHERE writer IS NOT NULL"""


@pytest.fixture
def build(lab):
    return lab.gpufetto("--version").stdout.strip()


def test_the_version_has_the_commit(build):
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    if (ROOT / ".git").exists():
        commit = subprocess.check_output(["git", "-C", ROOT, "rev-parse", "HEAD"], text=True)
        assert re.fullmatch(rf"gpufetto {version} \({commit[:10]}\w*(-dirty)?\)", build)
    else:
        assert build == f"gpufetto {version}"


def test_recorded_and_converted_traces_name_their_writer(each, build):
    recorded = each.record("init(); launch(); sync()")
    assert recorded.column(WRITERS) == [f"Written by {build}"]
    each.output.unlink()
    assert convert(each, DATA / "kineto.json").column(WRITERS) == [f"Written by {build}"]


def test_the_trace_of_a_killed_program_names_its_writer(lab, build):
    source = "init(); launch(); sync(); wait_for(lambda: os.path.exists('trace.pftrace'))"
    trace = lab.record(f"{source}; os.kill(os.getpid(), 9)", status=-9)
    assert trace.column(WRITERS) == [f"Written by {build}"]
