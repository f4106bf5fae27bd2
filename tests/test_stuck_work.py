"""Work that never comes, or comes seconds after its launch."""

import collections
import textwrap

import pytest
from harness import MS
from harness.report import assert_perfetto_agrees, kinds, named, report
from harness.upstream import stacks

LAUNCH, GRAPH_LAUNCH = "cudaLaunchKernel", "cudaGraphLaunch"

# The worker flushes CUPTI at each tick. Counting ticks leaves a loaded machine the time it needs.
HELPERS = """
    def ticks(count):
        flushes = state().flushes; wait_for(lambda: state().flushes > flushes + count)
    def die_in_a_second():
        time.sleep(0.6); ticks(4); os.kill(os.getpid(), 9)
    FOREVER = 3600_000 * MS; n = nvtx(); init()"""


def program(source):
    return textwrap.dedent(HELPERS) + textwrap.dedent(source)


def line_of(lab, text):
    """The number of the line of the lab's first program that has `text`."""
    lines = (lab.folder / "program0.py").read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return number


def own_line(event):
    return [frame.line for frame in event.frames if "/program" in frame.file][-1]


def warning(result, kind):
    (message,) = [it["message"] for it in result["warnings"] if it["kind"] == kind]
    return message


STUCK = program("""
    launch("first"); sync(); ticks(2)
    for step in range(3):
        n.push(b"step"); launch("fine"); n.pop()
    n.push(b"last step")
    launch("stuck", duration=FOREVER)
    launch("behind it"); record(5, stream=7); wait(8, 5); n.mark(b"waiting")""")


def assert_has_the_last_steps(trace):
    assert trace.calls()[2:] == [*[LAUNCH] * 5, "cudaEventRecord", "cudaStreamWaitEvent"]
    ranges = "SELECT name, dur < 0 AS is_open FROM slice WHERE category = 'range' ORDER BY ts"
    assert trace.tuples(ranges) == [*[("step", 0)] * 3, ("last step", 1)]
    assert len(trace.slices("waiting")) == 1
    assert trace.args(trace.slices("cudaStreamWaitEvent")[0])["wait_on_stream"] == 7


def test_a_job_killed_in_a_stuck_kernel_keeps_its_last_steps(each):
    trace = each.record(f"{STUCK}\ndie_in_a_second()", status=-9)
    assert_has_the_last_steps(trace)
    assert line_of(each, '"stuck"') in map(own_line, stacks(each.output))
    # CUPTI holds back the finished kernels that share a buffer with the stuck one.
    lacking = 6 - trace.count()
    assert lacking >= 2
    message = warning(report(each, each.output), "launches_without_work")
    assert message.startswith(f"{lacking} of 6 launches have no work")


def test_traced_gets_the_last_steps_too(lab):
    lab.start_traced()
    session = lab.session()
    job = lab.dormant(STUCK)
    job.do("time.sleep(0.6), ticks(4)")
    job.process.kill()
    lab.wait_for_producers_to_leave()
    assert_has_the_last_steps(session.stop().load())


def test_a_job_whose_first_kernel_is_stuck_leaves_a_file(lab):
    trace = lab.record(program("\nlaunch(duration=FOREVER); die_in_a_second()"), status=-9)
    assert (trace.calls(), trace.count()) == ([LAUNCH], 0)
    refusal = lab.gpufetto("report", lab.output, status=1).stderr
    assert "there is no GPU work in it, though it has 1 launch" in refusal


def test_a_stuck_graph_is_warned_of(lab):
    source = """
        launch_graph([work(graph=1, node=1), work(graph=1, node=2)]); sync(); ticks(2)
        launch_graph([work(graph=1, node=1, duration=FOREVER)]); die_in_a_second()"""
    lab.run(*lab.record_command(program(source)), status=-9)
    message = warning(report(lab, lab.output), "launches_without_work")
    assert message.startswith("1 of 2 launches have no work")


def test_a_stuck_collective_names_the_rank_that_never_came(lab):
    source = """
        import nccl; rank = int(os.environ["RANK"]); world = nccl.init_rank(0xABC, rank, 2)
        world.call("AllReduce", 8, 0); sync(); ticks(2)
        if rank == 0: world.call("AllReduce", 256, 0, duration=FOREVER); die_in_a_second()"""
    both = 'RANK=1 "$@" & RANK=0 "$@"; wait'
    trace = lab.record(["sh", "-c", both, "sh", *lab.program(program(source))])
    launches = trace.rows("SELECT id FROM slice WHERE name GLOB 'cu*LaunchKernel*'")
    (stuck,) = [args for args in map(trace.args, launches) if args.get("sequence") == 1]
    assert (stuck["collective"], stuck["bytes"]) == ("all_reduce", 1024)
    (absence,) = report(lab, lab.output)["absences"]
    assert (absence["sequence"], absence["rank"], absence["absent"][0]["rank"]) == (1, 0, 1)


AHEAD = program("""
    import cuda; cuda.nodes = iter([1, 2])
    begin_capture(2); n.push(b"captured"); launch(stream=2); launch(stream=2); n.pop()
    end_capture()
    n.push(b"forward"); launch("long", stream=1, duration=2500 * MS); n.pop()
    record(5, stream=1); wait(2, 5)
    n.push(b"backward"); launch("waiter", stream=2, duration=3 * MS); n.pop()
    start = free_at[2] + MS
    times = [(start + i * MS, start + (i + 1) * MS) for i in range(3)]
    node = lambda i: work(f"node {i}", stream=2 + 20 * i, at=times[i], graph=1, node=1 + i)
    n.push(b"replay"); launch_graph([node(0), node(1), node(2)], stream=2); n.pop()
    launch("aside", stream=3, duration=20 * MS); sync_stream(3)
    time.sleep(2.6); sync()""")


def assert_late_work_has_its_links(trace):
    work = trace.tuples("""
        SELECT work.name, range_name, stream, call.name AS launch
        FROM gpufetto_work AS work JOIN slice AS call ON call.id = launch_id ORDER BY work.name""")
    assert work == [
        ("aside", None, 3, LAUNCH),
        ("long", "forward", 1, LAUNCH),
        ("node 0", "captured", 2, GRAPH_LAUNCH),
        ("node 1", "captured", 2, GRAPH_LAUNCH),
        ("node 2", "replay", 2, GRAPH_LAUNCH),
        ("waiter", "backward", 2, LAUNCH),
    ]
    assert trace.args(trace.work("name = 'node 2'")[0])["replay_stream"] == 42
    names = {name for name, *_ in work}
    assert [arrow for arrow in trace.arrows() if arrow[0] in names] == [
        ("aside", "cudaStreamSynchronize"),
        ("long", "waiter"),
        ("node 2", "cudaDeviceSynchronize"),
    ]
    over_work = "SELECT name, dur FROM slice WHERE category = 'gpu_range' ORDER BY ts"
    assert trace.tuples(over_work) == [
        ("forward", 2500 * MS),
        ("backward", 3 * MS),
        ("replay", 3 * MS),
    ]
    totals = trace.totals()
    assert (totals["launches_without_work"], totals["unresolved_waits"]) == (0, 0)


def assert_late_work_is_reported(lab, path):
    result = report(lab, path)
    assert result["warnings"] == []
    assert named(result["ranges"], "forward")["gpu_ns"] == 2500 * MS
    assert named(result["ranges"], "replay")["gpu_ns"] == 3 * MS
    assert sum(line["gpu_ns"] for line in result["stacks"]) == 2526 * MS
    weights = collections.Counter()
    for event in stacks(path):
        weights[own_line(event)] += event.weight
    assert +weights == {
        line_of(lab, "begin_capture"): 2 * MS,
        line_of(lab, '"long"'): 2500 * MS,
        line_of(lab, '"waiter"'): 3 * MS,
        line_of(lab, "launch_graph"): MS,
        line_of(lab, '"aside"'): 20 * MS,
    }


def test_a_host_that_is_seconds_ahead_keeps_its_links(each):
    assert_late_work_has_its_links(each.record(AHEAD))
    assert_late_work_is_reported(each, each.output)
    assert_perfetto_agrees(each, each.output)


def test_late_work_keeps_its_links_and_through_convert(lab):
    lab.run(*lab.record_command(AHEAD))
    assert_late_work_is_reported(lab, lab.output)
    converted = lab.folder / "converted.pftrace"
    lab.gpufetto("convert", lab.output, "-o", converted, "--layout", "track-event")
    assert_late_work_has_its_links(lab.load(converted))
    assert_late_work_is_reported(lab, converted)


def test_a_job_killed_after_its_late_work_came_lacks_none(lab):
    lab.run(*lab.record_command(f"{AHEAD}\ndie_in_a_second()"), status=-9)
    assert kinds(report(lab, lab.output)["warnings"]) == ["input"]


@pytest.mark.parametrize("ends_inside", [False, True])
def test_late_work_is_in_the_capture_range_if_its_launch_is(lab, ends_inside):
    source = f"""
        launch("before", duration=1500 * MS)
        n.push(b"chosen"); launch("inside"); n.pop()
        launch("after")
        if {ends_inside}: n.push(b"chosen")
        time.sleep(1.5); ticks(2)
        if {ends_inside}: n.pop()"""
    trace = lab.record(program(source), "--capture-range", "chosen")
    assert [(item.name, item.range_name) for item in trace.work()] == [("inside", "chosen")]
    assert trace.arrows() == [(LAUNCH, "inside")]
    assert trace.value("SELECT count() AS n FROM slice WHERE dur < 0") == 0


def test_work_that_outlasts_the_hold_keeps_its_range(lab):
    source = "\nn.push(b'slow step'); launch('slow', duration=5500 * MS); n.pop(); sync()"
    trace = lab.record(program(source))
    assert [(item.name, item.range_name) for item in trace.work()] == [("slow", "slow step")]
    assert trace.totals()["launches_without_work"] == 0
