"""Python stacks, on real interpreters. Only the GPU stands in."""

import collections
import json

import pytest
from harness import MS, ROOT, US, exhaustive
from harness.downloads import conda_python
from harness.report import report
from harness.upstream import stacks

PROGRAMS = ROOT / "tests/programs"
VERSIONS = ["3.9", *exhaustive("3.10", "3.11", "3.12", "3.13", "3.14"), "3.15"]


@pytest.fixture(params=VERSIONS)
def python(request):
    return conda_python(f"python-{request.param}")


def own_lines(lab, path=None):
    """For each event with a stack: its name, the program's innermost line, and its weight."""
    return [
        (name, [frame.line for frame in frames if "/program" in frame.file][-1], weight)
        for name, frames, weight in stacks(path or lab.output)
    ]


def test_recorded_stacks_equal_pythons_own(lab, python):
    lab.run(*lab.record_command([python, PROGRAMS / "stacks.py"]))
    lines = (lab.folder / "stacks").read_text().splitlines()
    expected = [tuple(map(tuple, json.loads(line))) for line in lines]
    assert len(expected) > 1200 and max(map(len, expected)) > 950
    assert [frames[0][1].split(".")[-1] for frames in expected[-2:]] == ["probe", "__del__"]
    recorded = collections.Counter(event.frames for event in stacks(lab.output))
    assert recorded == collections.Counter(expected)


def test_threads_that_launch_through_the_shutdown_do_no_harm(lab, python):
    source = """
        init()
        made = prepare("cudaLaunchKernel_v7000", works=[work(duration=1)])
        storm = functools.partial(driver.sim_storm, c.byref(made), u64(10**9), u64(50 * US))
        deep = lambda depth: deep(depth - 1) if depth else storm()
        for _ in range(3):
            on_a_thread(lambda: deep(200))
        class Linger:
            def __del__(self, sleep=time.sleep): sleep(0.05)
        sys.modules["linger"] = Linger()
        flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 1)"""
    lab.run(*lab.record_command(lab.program(source, python)), env={"MALLOC_PERTURB_": "165"})
    recorded = [event for event in stacks(lab.output) if event.frames[-1].file]
    assert len({event.frames for event in recorded}) == 1 and len(recorded[0].frames) > 200
    # The others were made after Python had freed the threads' states, and have native stacks.
    assert report(lab, lab.output)["kernels"][0]["count"] > len(recorded)


def test_a_build_that_we_cannot_read_is_named_once_and_recorded_without(lab, alone):
    said = "free-threaded Python 3.14"
    source = """
        import gpufetto; init()
        for name in "ab":
            with gpufetto.record(name): launch(); sync()"""
    stderr = lab.run(*lab.program(source, conda_python("python-3.14t")), env=alone).stderr
    assert stderr.count(f"there are no Python stacks: this gpufetto cannot read {said}") == 1
    for path in [lab.folder / "a", lab.folder / "b"]:
        trace = lab.load(path)
        assert (trace.count(), stacks(path)) == (1, []) and said in trace.notices()


def test_a_stack_beyond_the_limit_keeps_its_inner_frames(lab):
    lab.record("""
        sys.setrecursionlimit(9000); init()
        deep = lambda depth: deep(depth - 1) if depth else launch()
        deep(5000)""")
    ((_, frames, _),) = stacks(lab.output)
    assert (len(frames), frames[0].function) == (2048, "(outer frames)")
    assert [frame.function for frame in frames[-3:]] == ["<lambda>", "launch", "call"]


def test_endless_new_stacks_take_bounded_memory(lab):
    source = """
        import resource; init()
        made = prepare("cudaLaunchKernel_v7000", works=[work(duration=1)])
        for round in range(2):
            for number in range(30_000):
                file = f"{round}/{number}/{'x' * 400}.py"
                exec(compile("driver.sim_call(c.byref(made))", file, "exec"))
                if number % 2000 == 0:
                    flushes = state().flushes; wait_for(lambda: state().flushes > flushes)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"""
    run = lab.run(*lab.record_command(source))
    first, second = map(int, run.stdout.split())
    # Keeping the second round's would take 30 MiB.
    assert "nothing lost" in run.stderr and second - first < 12 << 10


CALLS = """
    init()
    launch(duration=3 * MS)
    copy(4096, duration=64 * US); record(1, 7)
    wait(8, 1)
    sync()"""


def test_launches_copies_and_waits_have_stacks_weighted_by_their_work(each):
    trace = each.record(CALLS)
    assert own_lines(each) == [
        ("cudaLaunchKernel", 5, 3 * MS),
        ("cudaMemcpyAsync", 6, 64 * US),
        ("cudaEventRecord", 6, 0),
        ("cudaStreamWaitEvent", 7, 0),
        ("cudaDeviceSynchronize", 8, 0),
    ]
    if trace.knows_stacks():
        assert trace.stacks() == stacks(each.output)


def test_rounded_weights_add_up_to_the_true_time(lab):
    lab.record("init()\nfor _ in range(100): launch(duration=1370)")
    weights = [event.weight for event in stacks(lab.output)]
    assert (set(weights), sum(weights)) == ({US, 2 * US}, 137 * US)


def test_converting_keeps_stacks_and_weights(lab):
    lab.record(CALLS)
    lab.gpufetto("convert", lab.output, "-o", "again.pftrace")
    assert stacks(lab.folder / "again.pftrace") == stacks(lab.output) != []


def test_stacks_off_keeps_paths_out_even_beside_a_session_that_has_them(lab):
    lab.start_traced()
    program = lab.dormant("init()")
    lab.wait_for_producers()
    for _ in range(2):
        sessions = lab.session(lab.config("stacks=off")), lab.session()
        program.do("launch(), sync()")
        without, with_them = (session.stop() for session in sessions)
        assert without.load().count() == 1 and b"cuda.py" not in without.path.read_bytes()
        assert [event.name for event in stacks(with_them.path)][0] == "cudaLaunchKernel"


def test_a_graphs_nodes_keep_the_stacks_of_their_capture(each):
    trace = each.record("""
        import cuda; init(); cuda.nodes = iter([1, 2, 3, 4]); begin_capture()
        def layer(): launch()
        for _ in range(2): layer()
        layer()
        launch(); end_capture()
        for node in [1, 2, 3, 4]: cupti().sim_graph_node(u64(node + 10), u64(node))
        nodes = [work(graph=1, node=10 + node, duration=node * MS) for node in [1, 2, 3, 4, 5]]
        launch_graph(nodes); launch_graph(nodes); sync()""")
    file = f"{each.folder}/program0.py"
    weighed = [(name, line, weight) for name, line, weight in own_lines(each) if weight]
    # The stand-in is the innermost code that looks like a user's, so all have one name.
    name = weighed[1][0]
    replay = [
        ("cudaGraphLaunch", 11, 5 * MS),
        (name, 5, 3 * MS),
        (f"{name} (2)", 5, 3 * MS),
        (f"{name} (3)", 8, 4 * MS),
    ]
    assert weighed == replay * 2 and file in stacks(each.output)[1].frames[0]
    parts = [trace.args(item).get("captured_at") for item in trace.work()]
    assert parts == [name, name, f"{name} (2)", f"{name} (3)", None] * 2
    each.gpufetto("report", each.output, "--folded", "folded")
    lines = [line.rsplit(" ", 1) for line in (each.folder / "folded").read_text().splitlines()]
    assert sorted((stack.split(";")[0], int(time)) for stack, time in lines) == [
        (f"<module> ({file}:{line})", time * MS)
        for line, time in [(11, 10), (6, 6), (7, 6), (8, 8)]
    ]


@pytest.mark.parametrize("setting", ["host_calls=default", "host_calls=records", "host_calls=none"])
def test_the_profiler_api_is_a_capture_range(lab, setting):
    source = """
        init()
        def start(): call("cudaProfilerStart_v4000")
        def stop(): call("cudaProfilerStop_v4000")
        def step(name): launch(name); sync()
        stop(); step("before")
        start(); start(); step("inside"); stop()
        step("after")
        call("cuProfilerStart"); step("again")"""
    trace = lab.record(source, "--capture-range", "cudaProfilerApi", "--set", setting)
    assert [item.name for item in trace.work()] == ["inside", "again"]
