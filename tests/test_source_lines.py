"""A kernel's slice: its short name, and the source line that its args begin with."""

from harness import DATA
from harness.convert import convert, kineto, launch
from harness.report import report
from harness.server import Server

SYMBOL = "_ZN2at6native18elementwise_kernelILi4ENS0_11FillFunctorEEEvi"
FULL_NAME = "void at::native::elementwise_kernel<4, at::native::FillFunctor>(int)"
# The stand-in's own functions would count as the user's code, so the program calls the driver.
PROGRAM = f"""
    init(); made = prepare("cudaLaunchKernel_v7000", works=[work({SYMBOL!r})])
    def forward(): driver.sim_call(c.byref(made))
    def backward(): driver.sim_call(c.byref(made))
    for _ in range(2): forward(); backward()
    sync()"""


def first_own_arg(trace, work):
    keys = f"SELECT key FROM args JOIN slice USING (arg_set_id) WHERE slice.id = {work.id}"
    perfettos = ["render_stage_category", "description", "utid", "end_utid"]
    return next(key for key in trace.column(f"{keys} ORDER BY args.id") if key not in perfettos)


def test_a_kernel_shows_a_short_name_and_begins_its_args_with_its_line(each):
    trace = each.record(PROGRAM)
    place = f"{each.folder.name}/program0.py"
    works = trace.work()
    lines = [f"{place}:5 (forward)", f"{place}:6 (backward)"] * 2
    assert [it.source_line for it in works] == lines
    assert first_own_arg(trace, works[0]).removeprefix("debug.") == "source_line"
    assert len(trace.slices("elementwise_kernel<FillFunctor>")) == 4
    assert {it.name for it in works} == {FULL_NAME}
    assert [it["name"] for it in report(each, each.output)["kernels"]] == [FULL_NAME]

    copy = each.folder / "copy.pftrace"
    each.gpufetto("convert", each.output, "-o", copy)
    assert [(it.name, it.source_line) for it in each.load(copy).work()] == [
        (FULL_NAME, line) for line in lines
    ]


def test_a_graphs_node_has_the_line_of_its_capture_and_not_of_its_replay(each):
    trace = each.record("""
        init(); begin_capture()
        made = prepare("cudaLaunchKernel_v7000", under="cuLaunchKernel", node=1)
        def layer(): driver.sim_call(c.byref(made))
        layer(); end_capture(); cupti().sim_graph_node(u64(11), u64(1))
        launch_graph([work(graph=1, node=11), work(graph=1, node=12)]); sync()""")
    captured, unknown = trace.work()
    assert captured.source_line.endswith("program0.py:6 (layer)")
    assert "standin/cuda.py" in unknown.source_line


def test_open_shortens_the_names_in_a_trace_of_the_first_release(lab):
    path = DATA / "format-1/generate.pftrace"
    long_names = "SELECT count() FROM gpu_slice WHERE name GLOB 'void *'"
    original, served = lab.load(path), Server(lab, path).load()
    assert original.value(long_names) > 0 == served.value(long_names)
    assert [it.name for it in served.work()] == [it.name for it in original.work()]


def test_open_gives_the_kernels_of_an_earlier_release_their_lines(lab):
    path = DATA / "format-2/decode.pftrace"
    assert lab.load(path).count("source_line IS NOT NULL") == 0
    trace = Server(lab, path).load()
    lines = report(lab, path, "--top", "1000")["stacks"]
    assert trace.count("source_line IS NULL") == 0 and lines
    times = trace.tuples("SELECT source_line, sum(dur) AS ns FROM gpufetto_work GROUP BY 1")
    for line in lines:
        place = f"{line['file'].split('/')[-1]}:{line['line']} ({line['function']})"
        assert sum(ns for shown, ns in times if place in shown.split(",")[0]) == line["gpu_ns"]


def test_a_symbol_that_no_demangler_knows_shows_its_function(each):
    symbol = "_ZN5aiter24add_rmsnorm_quant_kernelIDF16bDF16bLi256EEEvPT0_PT_"
    trace = convert(each, kineto(launch(symbol, 1, 100)))
    assert trace.slices("add_rmsnorm_quant_kernel") and trace.work()[0].name == symbol
