"""CUDA C++ programs on a real GPU."""

import glob
import os
import time

import pytest
from harness import GPU_PYTHON, GPUFETTO, MS, ROOT
from harness.lab import Puppet, need_ftrace
from harness.nvidia import AFTER_A_SESSION
from harness.report import causes, report
from harness.trace import FTRACE_GAPS

LAUNCH = "cudaLaunchKernel"
CUPTI_12 = os.environ.get("GPUFETTO_TEST_CUPTI_12") or next(
    iter(glob.glob("/opt/nvidia/nsight-*/*/*/target-linux-x64/libcupti.so.12.9")), None
)


@pytest.mark.parametrize("layout", ["gpu", "track-event"])
@pytest.mark.parametrize(
    "setting", ["sync=callbacks", "sync=records", "host_calls=records", "cupti 12"]
)
def test_a_reused_event_gives_exactly_the_expected_arrows(gpu, scenes, setting, layout):
    if setting == "cupti 12":
        setting = f"cupti_library={CUPTI_12 or pytest.skip('no libcupti 12.9')}"
    gpu.layout = layout
    trace = gpu.record([scenes, "waits"], "--set", setting)
    waits = [
        ("a", "b"),
        ("b", "c"),
        ("b", "cudaEventSynchronize"),
        ("c", "cudaStreamSynchronize"),
        ("d", "cudaDeviceSynchronize"),
    ]
    assert trace.arrows() == sorted(waits + [(LAUNCH, name) for name in "abcd"])
    a, b = trace.work()[:2]
    records = [trace.args(call)["correlation"] for call in trace.slices("cudaEventRecord")]
    found = [trace.args(call) for call in trace.slices("cudaStreamWaitEvent")]
    assert [
        (args["wait_on_stream"], args["wait_on_cuda_event_record_corr_id"]) for args in found
    ] == [
        (a.stream, records[0]),
        (b.stream, records[1]),
    ]
    assert ("CUPTI 12.9" in trace.notices()) == setting.startswith("cupti_library")
    assert trace.args(a)["occupancy_limit_warps"] > 0


def test_a_replay_stays_on_one_stream_with_its_captured_ranges(gpu, scenes):
    trace = gpu.record([scenes, "graph"])
    grouped = """
        SELECT name, range_name, count() AS n, count(DISTINCT launch_id) AS launches
        FROM gpufetto_work GROUP BY 1, 2"""
    assert trace.tuples(grouped) == [("a", "left", 120, 3), ("b", "right", 120, 3)]
    assert len({item.stream for item in trace.work()}) == 1
    replay_streams = (
        "SELECT count(DISTINCT int_value) AS n FROM args WHERE key GLOB '*replay_stream'"
    )
    assert trace.value(replay_streams) > 1


def test_the_passes_of_a_while_node_are_kept_although_cupti_ties_none_to_the_launch(gpu, scenes):
    assert gpu.record([scenes, "loop"]).count("name = 'pass'") == 5


def test_dependent_launches_overlap(gpu, scenes):
    trace = gpu.record([scenes, "overlap"])
    work = trace.work()
    assert len(work) == 3 and all(item.launch_id is not None for item in work)
    assert all(item.dur >= wanted * 0.99 * MS for item, wanted in zip(work, [1, 2, 3], strict=True))


def test_ranges_names_and_memory(gpu, scenes):
    trace = gpu.record([scenes, "ranges"])
    a, b = trace.work()
    assert (a.range_name, b.range_name, trace.args(a)["stream_name"]) == (
        "outer",
        "inner",
        "compute",
    )
    shadows = trace.tuples(
        "SELECT name, ts, ts + dur AS end FROM slice WHERE category = 'gpu_range' ORDER BY ts"
    )
    assert shadows == [("outer", a.ts, b.ts + b.dur), ("inner", b.ts, b.ts + b.dur)]
    assert len(trace.slices("before CUDA")) == 1
    assert trace.column("SELECT value FROM counter ORDER BY ts") == [64 << 20, 0]


def test_planted_stalls_get_their_causes(gpu, scenes):
    need_ftrace(gpu)
    trace = gpu.record([scenes, "stalls"], "--system", tolerating=FTRACE_GAPS)
    found = causes(report(gpu, gpu.output)["gpus"][0])
    print(found, trace.problems())
    for cause in [
        "host late: sleeping",
        "host late: running",
        "host late: runnable but off CPU",
        "waiting for another stream",
    ]:
        assert found[cause] == pytest.approx(300 * MS, rel=0.1)


def test_each_of_many_sessions_has_all_its_kernels(gpu, scenes):
    gpu.start_traced()
    program = Puppet(gpu.spawn(GPUFETTO, "run", "--", scenes, "batches"))
    sessions = []
    for number in range(20):
        sessions.append(gpu.session())
        program.do("")
        sessions[-1].stop()
        # Some start while the last one is still ending.
        time.sleep(0.1 * (number % 2))
        program.do("")
    assert program.finish().stderr == AFTER_A_SESSION
    near = "launch_id IS NOT NULL AND abs(ts - launch_ts) < 1e9"
    assert [session.load().count(near) for session in sessions] == [50] * 20


def test_a_capture_leaves_other_threads_their_arrows_and_raises_no_alarm(gpu, scenes):
    trace = gpu.record([scenes, "beside-capture"])
    waits = [("a", "b"), ("b", "cudaStreamSynchronize"), ("b", "cudaDeviceSynchronize")]
    assert trace.arrows() == sorted([*waits, (LAUNCH, "a"), (LAUNCH, "b")])
    assert trace.totals()["launches_without_work"] == 0 and "another tool" not in trace.stderr


def test_green_contexts_wait_for_each_other(gpu, scenes):
    arrows = gpu.record([scenes, "green"]).arrows()
    assert {("a", "b"), ("b", "cuCtxSynchronize_v2")} <= set(arrows)


def test_execution_contexts_wait_for_each_other(gpu, cupti):
    if not (runtime := os.environ.get("GPUFETTO_TEST_CUDART")):
        pytest.skip("GPUFETTO_TEST_CUDART does not name a libcudart of CUDA 13.1 or later")
    program = ROOT / "tests/gpu/programs/execution_contexts.py"
    trace = gpu.record([GPU_PYTHON, program, runtime], env=cupti)
    *_, fill, copy = [it.name for it in trace.work()]
    assert {(fill, copy), (copy, "cudaExecutionCtxSynchronize")} <= set(trace.arrows())
    assert {"cudaExecutionCtxRecordEvent", "cudaExecutionCtxWaitEvent"} <= set(trace.calls())
    assert trace.totals()["unresolved_waits"] == 0


def test_the_rust_example_shows_its_spans_over_its_kernels(gpu):
    gpu.run(GPUFETTO.parent / "examples/tracing_cuda", gpu.output)
    trace = gpu.load()
    layers = trace.tuples(
        "SELECT ts, dur FROM slice WHERE category = 'gpu_range' AND name = 'layer' ORDER BY ts"
    )
    assert layers == [(kernel.ts, kernel.dur) for kernel in trace.work()] and len(layers) == 6


def test_the_demo_runs_on_the_gpu(gpu):
    assert "no NVIDIA GPU" not in gpu.gpufetto("demo", "-o", gpu.output).stderr
    trace = gpu.load()
    assert trace.count("launch_id IS NOT NULL") == trace.count() == 78
