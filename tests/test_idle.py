"""Why a GPU was idle, in programs with planted stalls."""

import itertools

import pytest
from harness import DATA, MS
from harness.lab import need_ftrace
from harness.report import assert_perfetto_agrees, causes, named, report
from harness.trace import FTRACE_GAPS

# Each stall prints how long it really was, so that a slow machine fails no test.
STALLS = """
    init()
    def stall(body):
        launch(stream=1); sync()
        start = now(); body(); print(now() - start)
    def spin():
        end = now() + 400 * MS
        while now() < end: pass
"""


def record_with_scheduling(lab, command):
    """Returns the trace, its report, and the time for which the launcher's state is unknown.

    Some kernels write no event for a switch away from certain tasks, as /sys/kernel/tracing/trace
    shows without Perfetto. A state that such a switch ended has no length. The report must leave
    exactly those states unexplained that Perfetto does, and so none on any other kernel.
    """
    lab.run(*lab.record_command(command, "--system"))
    result, trace = assert_perfetto_agrees(lab, lab.output, tolerating=FTRACE_GAPS)
    unknown = causes(result["gpus"][0]).get("host late", 0)
    assert unknown == 0 or "mismatched_sched_switch_tids" in trace.problems()
    return trace, result, unknown


def time_runnable(trace, start, end):
    """Returns for how long the launching thread waited for a CPU between two times."""
    return trace.value(f"""
        SELECT coalesce(sum(min(ts + dur, {end}) - max(ts, {start})), 0) AS ns FROM thread_state
        WHERE utid IN (SELECT launch_utid FROM gpufetto_work) AND state GLOB 'R*'
            AND state != 'Running' AND ts < {end} AND ts + dur > {start}""")


def test_each_cause_of_idleness_is_told_apart_and_the_parts_add_up(lab):
    trace = lab.record(
        STALLS
        + """
    stall(lambda: time.sleep(0.4))
    launch(stream=1)
    free_at[1] += 300 * MS  # As behind a host function.
    record(5, stream=1); wait(2, 5); launch(stream=2); sync()
    copy(1 << 30, stream=1, duration=200 * MS); launch("compute", stream=1, duration=100 * MS)
    free_at[3] = free_at[1] - 40 * MS
    launch("ncclDevKernel", stream=3, duration=50 * MS); sync()"""
    )
    result, _ = assert_perfetto_agrees(lab, lab.output)
    (gpu,) = result["gpus"]
    planted = {
        "host late": int(trace.stdout),
        "waiting for another stream": 300 * MS,
        "waiting for a copy": 200 * MS,
    }
    for cause, length in planted.items():
        assert causes(gpu)[cause] == pytest.approx(length, rel=0.1)
    busy = trace.value("SELECT sum(dur) AS busy FROM gpufetto_work WHERE kind = 'kernel'") - 40 * MS
    assert gpu["idle_ns"] == gpu["span_ns"] - busy
    assert result["communication"] == [
        {"gpu": gpu["gpu"], "total_ns": 50 * MS, "overlapped_ns": 40 * MS}
    ]
    assert result["copies"] == [
        {"direction": "HtoD", "count": 1, "bytes": 1 << 30, "total_ns": 200 * MS}
    ]
    assert result["kernels"][0] == {
        "name": "compute",
        "count": 1,
        "total_ns": 100 * MS,
        "mean_ns": 100 * MS,
    }
    assert result["launch_delay"][0]["max_ns"] == max(
        item.ts - item.launch_ts for item in trace.work("kind = 'kernel'")
    )
    assert "waiting for another stream" in lab.gpufetto("report", lab.output).stdout


def test_a_stream_waits_for_another_although_the_gpu_is_busy(each):
    trace = each.record("""
        init(); launch(stream=2); sync()
        launch(stream=1, duration=500 * MS); record(5, stream=1)
        wait(2, 5); launch(stream=2); sync()""")
    idle = """
        SELECT coalesce(sum(dur), 0) AS ns FROM gpufetto_idle
        WHERE cause = 'waiting for another stream' AND stream"""
    assert trace.value(f"{idle} = 2") == pytest.approx(500 * MS, rel=0.1)
    assert trace.value(f"{idle} IS NULL") == 0


def test_a_kernel_that_is_written_before_its_launch_returns_has_that_launch(each):
    """A thread that loses its CPU inside a launch returns long after the kernel has ended."""
    each.record("""
        init(); launch(); sync(); time.sleep(0.1)
        nvtx().push(b"starved")
        call("cudaLaunchKernel_v7000", works=[work("early")], preempted_for=2000 * MS)
        nvtx().pop(); sync()""")
    result, _ = assert_perfetto_agrees(each, each.output)
    assert "launch not in the trace" not in causes(result["gpus"][0])
    assert named(result["ranges"], "starved")["count"] == 1


def test_with_ftrace_a_late_host_is_split_by_what_its_thread_was_doing(lab):
    need_ftrace(lab)
    source = (
        STALLS
        + """
    import subprocess
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    hog = subprocess.Popen(["sh", "-c", "read go; while :; do :; done"], stdin=subprocess.PIPE)
    def give_way_to_the_hog():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        hog.stdin.close(); spin()
    stall(lambda: time.sleep(0.4))
    stall(spin)
    stall(give_way_to_the_hog)
    launch(stream=1); sync(); hog.kill()"""
    )
    # Real-time priority keeps the rest of the machine from turning running into runnable.
    if lab.run("chrt", "--fifo", "1", "true", status=None).returncode != 0:
        pytest.skip("real-time priority is not permitted here")
    trace, result, unknown = record_with_scheduling(
        lab, ["chrt", "--reset-on-fork", "--fifo", "1", *lab.program(source)]
    )
    found = causes(result["gpus"][0])
    # The thread can also starve after it has timed a stall, which only the next launch shows.
    returns = [item.launch_ts + item.launch_dur for item in trace.work()]
    states = ["sleeping", "running", "runnable but off CPU"]
    asleep, running, starved = itertools.pairwise(returns)
    # Linux takes the CPU from a real-time thread for 50 ms a second, if other threads wait for it.
    taken = [time_runnable(trace, *stall) for stall in [asleep, running]]
    corrections = [-taken[0], -taken[1], sum(taken)]
    for state, (start, end), more in zip(
        states, [asleep, running, starved], corrections, strict=True
    ):
        measured, expected = found.get(f"host late: {state}", 0), end - start + more
        assert 0.9 * expected - unknown <= measured <= 1.1 * expected, state


def test_the_thread_that_woke_the_launcher_is_named(lab):
    need_ftrace(lab)
    source = """
        import ctypes
        init(); launch(); sync()
        go = threading.Event()
        def feed():
            ctypes.CDLL(None).prctl(15, b"feeder"); time.sleep(0.4); go.set()
        on_a_thread(feed); go.wait()
        launch(); sync()"""
    _, result, _ = record_with_scheduling(lab, source)
    asleep = causes(result["gpus"][0])["host late: sleeping"]
    assert named(result["wakers"], "feeder")["ns"] == pytest.approx(asleep, rel=0.1)


def test_perfetto_agrees_on_the_scheduling_of_a_real_job(lab):
    ours, _ = assert_perfetto_agrees(lab, DATA / "culprits/loader-system.pftrace", FTRACE_GAPS)
    assert ours["wakers"][0]["name"] == "pt_data_pin"


def test_a_wait_is_followed_through_copies_and_fills(each):
    each.record("""
        init(); launch(stream=2); sync()
        launch(stream=1, duration=500 * MS); record(5, stream=1)
        wait(3, 5); copy(64, stream=3, duration=20 * MS); record(6, stream=3)
        wait(2, 6); copy(64, kind=FILL, stream=2); launch(stream=2); sync()""")
    ours, trace = assert_perfetto_agrees(each, each.output)
    (lane,) = [lane for lane in ours["streams"] if lane["stream"] == 2]
    _, long, _, _, last = trace.work()
    assert causes(lane)["waiting for another stream"] == (
        long.ts + long.dur - last.launch_ts - last.launch_dur
    )
    assert causes(lane)["waiting for a copy"] == pytest.approx(20 * MS, rel=0.01)


def test_the_summary_of_record_has_the_reports_figures(lab):
    trace = lab.record("""
        init(); begin = now()
        launch(at=(begin, begin + 300 * MS)); launch(stream=2, at=(begin, begin + 100 * MS))
        launch(at=(begin + 900 * MS, begin + 1000 * MS)); time.sleep(1)""")
    (gpu,) = report(lab, lab.output)["gpus"]
    assert (gpu["span_ns"], gpu["idle_ns"]) == (1000 * MS, 600 * MS)
    assert "busy 40.0% of the time" in trace.stderr


def test_work_that_arrives_long_after_its_launch_does_not_inherit_an_old_wait(lab):
    lab.record("""
        init(); wait(7, 99); launch("waited"); sync()
        free_at[7] = now() + 5500 * MS
        launch("held up"); sync()""")
    ours, _ = assert_perfetto_agrees(lab, lab.output)
    assert causes(ours["gpus"][0]).keys() == {"host late", "launch latency"}
