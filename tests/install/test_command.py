"""An installed executable works alone."""

from harness import GPUFETTO

# pytest collects the imported tests too, and runs them here on the installed executable.
from test_shared_library import (  # noqa: F401
    test_the_interposer_exports_only_the_functions_that_it_overrides,
    test_the_library_exports_only_its_entry_points,
)


def test_it_records_a_program(lab):
    trace = lab.record("init(); launch('gemm', duration=3 * MS); sync()")
    assert [(item.name, item.dur) for item in trace.work()] == [("gemm", 3_000_000)]
    assert trace.arrows() == [("cudaLaunchKernel", "gemm"), ("gemm", "cudaDeviceSynchronize")]


def test_it_plays_the_demo(lab):
    lab.gpufetto("demo", "-o", lab.output)
    assert lab.load().count("name = 'attention'") == 15


def test_its_library_has_none_of_the_command_lines_code(injected):
    """The two texts are a key of the JSON that `convert` reads, and a word of the help."""
    for text in [b"traceEvents", b"Usage:"]:
        assert text in GPUFETTO.read_bytes() and text not in injected.read_bytes()
