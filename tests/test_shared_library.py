"""The libraries that the executable embeds. tests/install checks the same of installed copies."""

import os
import pathlib
import platform
import re
import shutil

import pytest
from harness import GPUFETTO, ROOT
from harness.build import compile_c

# The vendors' runtimes look these up in a tool's library.
VENDOR_ENTRY_POINTS = {
    "InitializeInjection",
    "InitializeInjectionNvtx2",
    "InitializeInjectionNvtxExtension",
    "ncclProfiler_v4",
    "ncclProfiler_v5",
    "rocprofiler_configure",
    "rocprofiler_set_api_table",
    "xptiTraceInit",
    "xptiTraceFinish",
    "xptiQuerySubscriberStreamDetailLevel",
}
INTERNAL_ENTRY_POINTS = {
    "gpufetto_internal_attach",
    "gpufetto_internal_interposer_hooks_v1",
    "gpufetto_internal_table_v1",
}


def unpacked_library(lab):
    return pathlib.Path(lab.gpufetto("run", "--", "printenv", "GPUFETTO_LIBRARY").stdout.strip())


def exported_symbols(lab, library):
    return set(
        lab.run("nm", "--dynamic", "--defined-only", "--just-symbols", library).stdout.split()
    )


def test_the_library_exports_only_its_entry_points(lab):
    c_api = set(re.findall(r"(gpufetto_\w+)\(", (ROOT / "include/gpufetto.h").read_text()))
    expected = c_api | VENDOR_ENTRY_POINTS | INTERNAL_ENTRY_POINTS
    assert exported_symbols(lab, unpacked_library(lab)) == expected


def test_the_interposer_exports_only_the_functions_that_it_overrides(lab):
    interposer = unpacked_library(lab).with_name("libgpufetto_level_zero.so")
    if platform.machine() == "x86_64":
        expected = {"zeInit", "zeInitDrivers", "dlsym", "__cxa_atexit"}
        assert exported_symbols(lab, interposer) == expected
    else:
        assert not interposer.exists()


def test_a_c_program_that_links_the_library_keeps_the_functions_of_libc(lab):
    source = lab.folder / "linked.c"
    source.write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <gpufetto.h>
        #include <stdio.h>
        int __cxa_atexit(void (*)(void *), void *, void *);
        static void print_file_of(void *function) {
          Dl_info info;
          if (dladdr(function, &info)) puts(info.dli_fname);
        }
        int main(void) {
          print_file_of(gpufetto_mark);
          print_file_of(dlsym);
          print_file_of(__cxa_atexit);
        }""")
    folder = unpacked_library(lab).parent
    flags = ["-fPIE", "-pie", f"-I{ROOT}/include", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    program = compile_c(source, lab.folder / "linked", *flags, "-lgpufetto", "-ldl")
    ours, dlsym, cxa_atexit = map(os.path.basename, lab.run(program).stdout.split())
    assert (ours, cxa_atexit) == ("libgpufetto.so", "libc.so.6")
    # Before glibc 2.34, `dlsym` is in libdl.
    assert dlsym in ("libc.so.6", "libdl.so.2")


def test_a_copy_of_the_executable_records_alone(lab):
    copy = shutil.copy(GPUFETTO, lab.folder)
    lab.run(copy, *lab.record_command("init(); launch(); sync()")[1:])
    assert lab.load().count() == 1


def without_a_cache(lab, cause):
    """Makes every cache unusable. Returns a command to run gpufetto under, and its error."""
    folder = lab.folder / os.fsdecode(b"caf\xe9" if cause == "not UTF-8" else b"caches")
    lab.env |= dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(folder))
    if cause == "no folder":
        folder.touch()
        return [], "Not a directory"
    folder.mkdir()
    if cause == "not UTF-8":
        return [], "not UTF-8"
    if cause == "ulimit":
        return ["prlimit", "--fsize=500000"], "the library is larger than `ulimit -f` allows"
    lab.need_namespaces()
    option, said = {
        "read-only": ("ro", "Read-only file system"),
        "full": ("size=64k", "No space left"),
        "noexec": ("noexec", "mounted noexec"),
    }[cause]
    mount = f'mount -t tmpfs -o {option} tmpfs "$HOME" && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "sh"], said


@pytest.mark.parametrize(
    "cause", ["no folder", "read-only", "full", "noexec", "ulimit", "not UTF-8"]
)
def test_a_job_starts_untraced_if_the_library_cannot_be_unpacked(lab, cause):
    under, why = without_a_cache(lab, cause)
    job = ["sh", "-c", 'echo "started $GPUFETTO_LIBRARY$CUDA_INJECTION64_PATH"; exit 7']
    run = lab.run(*under, GPUFETTO, "run", "--", *job, status=7)
    exports = lab.run(*under, GPUFETTO, "env")
    assert (run.stdout, exports.stdout) == ("started \n", "")
    for said in [run.stderr, exports.stderr]:
        (line,) = said.splitlines()
        assert "runs untraced" in line and why in line

    record = lab.run(*under, *lab.record_command(job), status=1)
    assert record.stdout == "" and why in record.stderr


def test_a_wrong_setting_is_still_an_error_without_a_cache(lab):
    without_a_cache(lab, "no folder")
    run = lab.gpufetto("run", "--", "echo", env={"GPUFETTO_SETTINGS": "stack=on"}, status=1)
    assert run.stdout == "" and "stack" in run.stderr


def test_a_cache_whose_path_is_not_utf_8_is_skipped(lab):
    env = {"XDG_CACHE_HOME": str(lab.folder / os.fsdecode(b"caf\xe9")), "HOME": str(lab.folder)}
    assert f"GPUFETTO_LIBRARY={lab.folder}/.cache/" in lab.gpufetto("env", env=env).stdout
