"""`gpufetto report`, on programs with planted stalls."""

import itertools
import json
import sys

import pytest
from harness import MS, ROOT
from harness.lab import need_ftrace
from harness.trace import modern_processor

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


@pytest.fixture
def report(lab):
    processor = modern_processor()
    if not processor:
        processor = lab.folder / "processor"
        processor.write_text(
            f'#!/bin/sh\nPYTHONPATH={ROOT}/tests exec {sys.executable} -m harness.ui "$@"\n'
        )
        processor.chmod(0o755)
    return lambda *flags: (
        lab.gpufetto("report", *flags, lab.output, env={"TRACE_PROCESSOR": str(processor)}).stdout
    )


def causes(lane):
    assert sum(row["ns"] for row in lane["idle"]) == lane["idle_ns"]
    return {row["cause"]: row["ns"] for row in lane["idle"]}


def record_with_whole_scheduling(lab, command):
    """Some kernels now and then omit a switch. The state before it then has no end to measure."""
    endless_states = """
        SELECT count() AS n FROM thread_state
        WHERE dur < 0 AND utid IN (SELECT launch_utid FROM gpufetto_work)
          AND ts < (SELECT max(launch_ts) FROM gpufetto_work)"""
    for _ in range(5):
        trace = lab.record(command, "--system", clean=False)
        if trace.value(endless_states) == 0:
            return trace
    pytest.skip("ftrace omitted switches of the launching thread in every recording")


def test_each_cause_of_idleness_is_told_apart_and_the_parts_add_up(lab, report):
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
    result = json.loads(report("--json"))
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
    assert "waiting for another stream" in report()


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


def test_with_ftrace_a_late_host_is_split_by_what_its_thread_was_doing(lab, report):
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
    trace = record_with_whole_scheduling(
        lab, ["chrt", "--reset-on-fork", "--fifo", "1", *lab.program(source)]
    )
    found = causes(json.loads(report("--json"))["gpus"][0])
    # The thread can also starve after it has timed a stall, which only the next launch shows.
    returns = [item.launch_ts + item.launch_dur for item in trace.work()]
    states = ["sleeping", "running", "runnable but off CPU"]
    for state, (start, end) in zip(states, itertools.pairwise(returns), strict=True):
        assert found[f"host late: {state}"] == pytest.approx(end - start, rel=0.1)


def test_without_a_processor_the_message_says_where_to_get_one(lab):
    lab.output.write_bytes(b"")
    result = lab.gpufetto(
        "report", lab.output, env={"PATH": str(lab.folder), "TRACE_PROCESSOR": ""}, status=1
    )
    assert "pip install perfetto" in result.stderr
    assert "gpufetto_idle" in lab.gpufetto("report", "--sql").stdout
