"""With default settings, ordinary programs give the results that they give untraced.

They start NCCL, NVML and their own profiler for the first time before, during or after a session,
and use them again in each later phase.
"""

import time
from statistics import median

import pytest
from harness import GPU_PYTHON, GPUFETTO, ROOT
from harness.lab import Puppet
from harness.late import LateRecording

ACTIONS = ["nccl", "nvml", "profile", "compute"]
PHASES = ["before", "during", "after"]
ENV = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_SOCKET_IFNAME": "lo"}
# Longer than gpufetto waits before it takes CUPTI back from the program's profiler.
RESUMING_SECONDS = 2


@pytest.fixture(params=["c++", "cupy", "jax", "torch"])
def command(request):
    if request.param == "c++":
        return [request.getfixturevalue("ordinary")]
    return [GPU_PYTHON, ROOT / "tests/gpu/programs/ordinary.py", request.param]


def run(gpu, command, wrapper):
    """Starts the program twice. Returns the traced one, and a check that both do the same."""
    processes = [gpu.spawn(*words, *command, env=ENV) for words in ([], wrapper)]
    untraced, traced = map(Puppet, processes)

    def agree_on(*actions):
        for action in actions:
            expected = untraced.do(action)
            assert (action, traced.do(action)) == (action, expected) and float(expected) > 0

    return traced, agree_on


def work_in_session(agree_on, actions):
    """Returns when the last computation began."""
    agree_on("compute", *actions)
    time.sleep(RESUMING_SECONDS)
    began = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    agree_on("compute")
    return began


def assert_whole(trace, last_computation):
    print(trace.totals(), trace.notices())
    assert trace.count(f"kind = 'kernel' AND launch_ts > {last_computation}") > 0
    assert trace.count(f"kind = 'kernel' AND launch_ts < {last_computation}") > 0
    assert trace.count("ts - launch_ts NOT BETWEEN -1e6 AND 5e9") == 0
    counters = trace.gpu_counters()
    assert median(counters["Power"]) > 10 and median(counters["Clock"]) > 1e8


def test_under_record(gpu, command):
    traced, agree_on = run(gpu, command, gpu.record_command([]))
    last_computation = work_in_session(agree_on, ACTIONS)
    assert "no stacks of backward work" not in traced.finish().stderr
    assert_whole(gpu.load(), last_computation)


@pytest.mark.parametrize("first", PHASES)
@pytest.mark.parametrize("how", ["dormant", "attached"])
def test_in_a_late_session(gpu, command, how, first):
    before, during, after = (
        ACTIONS if phase >= PHASES.index(first) else [] for phase in range(len(PHASES))
    )
    traced, agree_on = run(gpu, command, [GPUFETTO, "run", "--"] if how == "dormant" else [])
    agree_on(*before)
    recording = LateRecording(gpu, traced, *["--attach"] * (how == "attached"))
    last_computation = work_in_session(agree_on, during)
    said = recording.stop()
    agree_on(*after)
    traced.finish()
    assert_whole(gpu.load(), last_computation)
    if first == "after" and "jax" not in command:
        assert "nothing lost" in said


def test_in_a_session_of_traced_where_the_job_samples_its_own_counters(gpu, command):
    gpu.start_traced()
    traced, agree_on = run(gpu, command, [GPUFETTO, "run", "--"])
    gpu.wait_for_producers()
    session = gpu.session()
    # NCCL and NVML are to start after our first sample.
    agree_on("compute")
    time.sleep(1)
    last_computation = work_in_session(agree_on, ACTIONS)
    session.stop()
    agree_on(*ACTIONS)
    traced.finish()
    assert_whole(session.load(), last_computation)
