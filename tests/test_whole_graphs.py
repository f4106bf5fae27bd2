"""`graphs=whole`. The stand-in crashes, faults and misses graphs where CUPTI does."""

import pytest
from harness.report import assert_perfetto_agrees, kinds, named, report
from harness.trace import LOSSES

WHOLE = ["--set", "graphs=whole"]
REPLAY = "cudaGraphLaunch"
STEPS = """
    def replay(graph=1, nodes=3, **details):
        works = [work(graph=graph, node=1 + it, **details) for it in range(nodes)]
        for index, each in enumerate(works):
            each.start = now() + (index + 1) * MS
        launch_graph(works, graph=graph)
"""
STARTED = STEPS + "    init(); instantiate(1); instantiate(2)\n"
NAMES = "SELECT name, count() AS n FROM gpufetto_work WHERE launch_id IS NOT NULL GROUP BY 1"


@pytest.mark.parametrize("release", ["13.0", "13.5"])
def test_a_replay_is_one_slice_with_its_arrows_and_range(each, builds, release):
    source = """
    init(); instantiate(5)
    first, last = (work(graph=5, node=node, duration=MS) for node in [1, 2])
    first.start, last.start = now() + 50 * MS, now() + 53 * MS
    nvtx().push(b"decode"); launch_graph([first, last], stream=9, graph=5); nvtx().pop()
    launch("eager"); time.sleep(0.06); sync_stream(9)"""
    trace = each.record(source, *WHOLE, env=builds.cupti(release))
    (graph,) = trace.work("name = 'CUDA graph 5'")
    assert (graph.stream, graph.range_name, trace.args(graph)["graph_id"]) == (9, "decode", 5)
    assert trace.count() == 2 and graph.dur > 1_000_000
    assert trace.arrows() == [
        ("CUDA graph 5", "cudaStreamSynchronize"),
        (REPLAY, "CUDA graph 5"),
        ("cudaLaunchKernel", "eager"),
    ]
    assert "graphs" not in trace.stderr and "stays attached" not in trace.stderr


def test_report_gives_a_replay_its_line_and_says_what_it_hides(lab):
    source = STARTED + "    for graph in [1, 2, 1]:\n        replay(graph); sync()"
    trace = lab.record(source, *WHOLE)
    said = report(lab, lab.output)
    first = named(said["kernels"], "CUDA graph 1")
    assert first["count"] == 2
    assert first["total_ns"] == sum(it.dur for it in trace.work("name = 'CUDA graph 1'"))
    assert kinds(said["warnings"]) == ["whole_graphs"]
    assert "3 graph replays were recorded whole" in said["warnings"][0]["message"]
    assert_perfetto_agrees(lab, lab.output)
    lab.gpufetto("report", lab.output, "--folded", "stacks")
    assert ";replay " in (lab.folder / "stacks").read_text()


def test_a_graph_that_starts_on_the_host_goes_on_the_gpu_where_it_ends(lab):
    source = """
    init(); instantiate()
    host, gpu = (work(graph=1, device=device) for device in [2**31 - 1, 1])
    launch_graph([host, gpu]); launch_graph([host, host]); sync()"""
    trace = lab.record(source, *WHOLE, tolerating=LOSSES)
    assert [trace.args(it)["device"] for it in trace.work()] == [1]
    assert trace.totals()["lost_untimed"] == 1


@pytest.mark.parametrize(
    ("before", "work"), [("cupti()", ("CUDA graph 1", 1)), ("init()", ("k", 3))]
)
def test_the_programs_own_recording_has_to_precede_cuda(lab, alone, before, work):
    source = f"""
    import gpufetto; {before}
    with gpufetto.record("{lab.output}", "graphs=whole"):
        init(); instantiate(); replay(); sync()"""
    lab.run(*lab.program(STEPS + source), env=alone)
    assert lab.load().tuples(NAMES) == [work]


@pytest.mark.parametrize("release", ["13.0", "13.5"])
def test_a_late_session_gets_nodes_and_the_reason(lab, builds, release):
    lab.start_traced()
    program = lab.dormant(STARTED, env=builds.cupti(release))
    for number in [1, 2]:
        session = lab.session(lab.config("graphs=whole finalize=on"))
        program.do("replay(), sync()")
        trace = session.stop().load()
        assert trace.tuples(NAMES) == [("k", 3)]
        assert "has to be on before the program starts CUDA" in trace.notices()
        assert program.do("sync(), state().finalized") == f"(None, {number})"


@pytest.mark.parametrize(
    ("release", "later", "said"),
    [
        ("13.0", [("k", 6)], "node by node"),
        ("13.3", [("k", 6)], "node by node"),
        ("13.5", [("CUDA graph 1", 1)], "made while nothing recorded are missing"),
    ],
)
def test_cupti_stays_after_whole_graphs_and_a_later_session_does_no_harm(
    lab, builds, release, later, said
):
    lab.start_traced()
    session = lab.session(lab.config("graphs=whole finalize=on"))
    program = lab.dormant(STARTED, env=builds.cupti(release))
    program.do("replay(), sync()")
    assert session.stop().load().tuples(NAMES) == [("CUDA graph 1", 1)]
    program.do("sync(), wait_for(lambda: not state().subscribed), instantiate(3), replay(), sync()")

    session = lab.session(lab.config("graphs=whole"))
    program.do("replay(1), sync(), replay(3), sync()")
    trace = session.stop().load()
    assert trace.tuples(NAMES) == later and said in trace.notices()
    assert program.do("sync(), replay(), state().finalized") == "(None, None, 0)"
    assert "would fault without it" in program.finish().stderr


@pytest.mark.parametrize(
    ("nodes", "launches", "is_suggested"), [(3000, 1000, True), (3000, 4000, False), (90, 0, False)]
)
def test_the_summary_suggests_sampling_when_nodes_dominate(lab, nodes, launches, is_suggested):
    source = f"""
    init(); storm({launches})
    launch_graph([work(graph=1, node=1 + it, duration=1) for it in range({nodes})]); sync()"""
    said = lab.run(*lab.record_command(source)).stderr
    assert ("graphs=sampled" in said) == is_suggested
    assert ("75.0% of the kernels were nodes" in said) == is_suggested
