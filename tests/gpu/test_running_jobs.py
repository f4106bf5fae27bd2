"""Jobs that are already running on a real GPU, with no Perfetto program."""

import json
import os
import re

import pytest
from harness import GPU_PYTHON, GPUFETTO, ROOT
from harness.lab import Puppet
from harness.upstream import stacks
from test_sessions import STEP_FOR_EVER, TRAINING

ATTACHES = int(os.environ.get("GPUFETTO_TEST_ATTACHES", 50))
BATCHES = 10


def record(gpu, job, *flags):
    """Returns how many kernels it saw."""
    result = gpu.gpufetto("record", "-o", gpu.output, "--pid", job.pid, *flags, status=None)
    said = result.stderr
    if result.returncode != 0:
        # The job's own last words tell a crash from a refusal.
        said += f"The job then said: {job.finish(status=None)}"
    assert result.returncode == 0 and "nothing lost" in said, said
    return int(re.search(r"(\d+) kernels", said)[1])


def listed(gpu, program):
    rows = json.loads(gpu.gpufetto("ps", "--json").stdout)["processes"]
    return [row for row in rows if str(program) in row["command"] and row["gpus"]]


def test_torchrun_is_found_and_recorded_again_and_again(gpu):
    program = ROOT / "tests/gpu/programs/ranks.py"
    torchrun = [GPU_PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
    job = Puppet(gpu.spawn(GPUFETTO, "run", "--", *torchrun, "--nproc-per-node=2", program))
    rows = listed(gpu, program)
    assert sorted((row["rank"], row["state"]) for row in rows) == [(0, "dormant"), (1, "dormant")]
    for _ in range(20):
        assert record(gpu, job, "--duration", "1s")
        trace = gpu.load()
        by_rank = "SELECT DISTINCT upid FROM gpufetto_work WHERE name GLOB 'nccl*'"
        assert len(trace.column(by_rank)) == 2
    assert trace.column("SELECT DISTINCT gpu FROM gpufetto_work") == rows[0]["gpus"]
    power = trace.column("SELECT ts FROM gpufetto_counter WHERE name = 'Power'")
    assert min(b - a for a, b in zip(power, power[1:], strict=False)) > 100e6
    (gpu.folder / "stop").touch()
    job.finish()


@pytest.mark.parametrize("batch", range(BATCHES))
def test_attaching_to_pytorch(gpu, python, batch):
    for _ in range(batch, ATTACHES, BATCHES):
        command = python(TRAINING + STEP_FOR_EVER)
        job = Puppet(gpu.spawn(*command))
        assert [row["state"] for row in listed(gpu, command[1])] == ["not_under_gpufetto"]
        assert record(gpu, job, "--attach", "--duration", "1s")
        assert any(it.function == "train" for event in stacks(gpu.output) for it in event.frames)
        job.do(100)
        job.finish()


@pytest.mark.parametrize("batch", range(BATCHES))
def test_attaching_to_cuda_cpp(gpu, rounds, batch):
    scenes = [
        "launch-on-several",
        "replay",
        "replay-beside-launches",
        "replay-on-several",
        "capture",
    ]
    for _ in range(batch, ATTACHES, BATCHES):
        job = Puppet(gpu.spawn(rounds, scenes[batch % len(scenes)]))
        assert record(gpu, job, "--attach", "--duration", "500ms")
        job.do(3)
        job.finish()


@pytest.mark.parametrize("batch", range(BATCHES))
def test_a_first_session_does_not_crash_a_job_that_is_making_graphs(gpu, rounds, batch):
    for _ in range(batch, ATTACHES, BATCHES):
        job = Puppet(gpu.spawn(GPUFETTO, "run", "--", rounds, "make-graphs"))
        assert record(gpu, job, "--duration", "200ms")
        job.do(3)
        job.finish()
