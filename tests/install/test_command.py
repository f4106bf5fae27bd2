"""An installed executable works alone."""

import platform
import re

from harness import GPUFETTO, ROOT

RUNTIMES_LOOK_FOR = {
    "InitializeInjection",
    "InitializeInjectionNvtx2",
    "InitializeInjectionNvtxExtension",
    "ncclProfiler_v4",
    "ncclProfiler_v5",
    "rocprofiler_configure",
    "rocprofiler_set_api_table",
    "zeInit",
    "zeInitDrivers",
    "xptiTraceInit",
    "xptiTraceFinish",
    "xptiQuerySubscriberStreamDetailLevel",
}
# docs/intel.md says why.
STANDS_IN_FRONT_OF = {"dlsym", "__cxa_atexit"} if platform.machine() == "x86_64" else set()


def test_it_records_a_program(lab):
    trace = lab.record("init(); launch('gemm', duration=3 * MS); sync()")
    assert [(item.name, item.dur) for item in trace.work()] == [("gemm", 3_000_000)]
    assert trace.arrows() == [("cudaLaunchKernel", "gemm"), ("gemm", "cudaDeviceSynchronize")]


def test_it_plays_the_demo(lab):
    lab.gpufetto("demo", "-o", lab.output)
    assert lab.load().count("name = 'attention'") == 15


def test_its_library_exports_the_entry_points_and_nothing_else(lab, injected):
    declared = re.findall(r"(gpufetto_\w+)\(", (ROOT / "include/gpufetto.h").read_text())
    exported = lab.run("nm", "--dynamic", "--defined-only", "--just-symbols", injected).stdout
    ours = {*declared, "gpufetto_internal_table_v1", "gpufetto_internal_attach"}
    assert set(exported.split()) == ours | RUNTIMES_LOOK_FOR | STANDS_IN_FRONT_OF


def test_its_library_has_none_of_the_command_lines_code(injected):
    """A key of the JSON that `convert` reads, and a word of the help."""
    for text in [b"traceEvents", b"Usage:"]:
        assert text in GPUFETTO.read_bytes() and text not in injected.read_bytes()
