"""The first finding names what stalled a real PyTorch job, with its line and its time."""

import json
import statistics

import pytest
from harness import GPU_PYTHON, GPUFETTO, ROOT
from harness.lab import Puppet
from harness.report import comment_at, report

PROGRAM = ROOT / "tests/gpu/programs/timed/stalls.py"


def record(gpu, fault, is_late):
    """Returns the program's own times of its steps, in seconds, and the report."""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(gpu.folder / "inductor")}
    if is_late:
        job = Puppet(gpu.spawn(GPUFETTO, "run", "--", GPU_PYTHON, PROGRAM, fault, env=env))
        gpu.gpufetto("record", "-o", gpu.output, "--pid", job.pid)
        output = job.finish().stdout
    else:
        output = gpu.run(*gpu.record_command([GPU_PYTHON, PROGRAM, fault]), env=env).stdout
    return json.loads(output.splitlines()[-1]), report(gpu, gpu.output)


def assert_names(finding, kind):
    assert (finding["kind"], comment_at(finding["source"])) == (kind, kind), finding


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("fault", ["garbage_collection", "gil", "compilation"])
def test_the_cause_of_two_slow_steps(gpu, fault, is_late):
    steps, found = record(gpu, fault, is_late)
    extra = steps[120] + steps[153] - 2 * statistics.median(steps)
    first = found["findings"][0]
    print(f"The program timed {extra * 1e3:.1f} ms more. {first['summary']}")
    assert_names(first, fault)
    # The cost is a mean over the finding's phase. On a host that makes other steps slow too, that
    # phase has all the steps.
    (phase,) = [row for row in found["phases"] if row["phase"] == first["phase"]]
    assert first["cost_ns"] * phase["count"] == pytest.approx(extra * 1e9, rel=0.1)


def test_slow_code_in_every_step_and_none_in_a_healthy_job(gpu):
    healthy, found = record(gpu, "none", is_late=False)
    assert not {"host_stall", "gil", "cpu_starved"} & {row["kind"] for row in found["findings"]}
    slow, found = record(gpu, "host_stall", is_late=False)
    extra = statistics.mean(slow[5:]) - statistics.mean(healthy[5:])
    first = found["findings"][0]
    print(f"The program timed {extra * 1e3:.1f} ms a step. {first['summary']}")
    assert_names(first, "host_stall")
    assert first["cost_ns"] == pytest.approx(extra * 1e9, rel=0.1)
