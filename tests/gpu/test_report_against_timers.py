"""`report` on ordinary programs must agree with what the programs timed themselves."""

import json
import pathlib

import pytest
from harness import GPU_PYTHON, ROOT
from harness.report import kinds, report


def record(gpu, name):
    """Returns the program's own figures, in seconds, and the report."""
    program = ROOT / f"tests/gpu/programs/timed/{name}.py"
    command = ["record", "-o", gpu.output, "--", GPU_PYTHON, program]
    output = gpu.gpufetto(*command, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}).stdout
    timed, found = json.loads(output.splitlines()[-1]), report(gpu, gpu.output)
    print(timed, found["phases"], [finding["summary"] for finding in found["findings"]])
    (steps,) = found["steps"]
    assert steps["count"] == timed["steps"]
    assert steps["median_ns"] == about(timed["step"], 0.05)
    return timed, found


def about(seconds, share):
    return pytest.approx(seconds * 1e9, rel=share)


def line_of(finding):
    return f"{pathlib.Path(finding['source']['file']).name}:{finding['source']['line']}"


def phase(found, name):
    (row,) = [row for row in found["phases"] if row["phase"] == name]
    return row


def test_a_loader_with_no_workers(gpu):
    timed, found = record(gpu, "classifier")
    first = found["findings"][0]
    assert (first["kind"], first["cost_ns"]) == ("input_stall", about(timed["loading"], 0.15))
    assert phase(found, "evaluation")["total_ns"] == about(timed["validation"], 0.15)
    assert phase(found, "checkpoints")["count"] == 3


def test_generation_with_long_prompts(gpu):
    timed, found = record(gpu, "chat")
    (_, prefill) = found["steps"][0]["kinds"]
    assert (prefill["phase"], prefill["median_ns"]) == ("prefill", about(timed["prefill"], 0.15))
    assert found["findings"][0]["kind"] == "launch_bound"


def test_a_solver_with_periodic_snapshots(gpu):
    timed, found = record(gpu, "diffusion")
    first = found["findings"][0]
    assert (first["kind"], first["phase"]) == ("host_stall", "periodic_steps")
    assert first["cost_ns"] == about(timed["snapshots"] / 6, 0.1)
    assert line_of(first) == "diffusion.py:22"


def test_accumulated_gradients_and_checkpoints(gpu):
    timed, found = record(gpu, "finetune")
    first, *others = found["findings"]
    assert (first["kind"], first["cost_ns"]) == ("checkpoint", about(timed["checkpoint"], 0.05))
    # The model is not compiled, so it has elementwise kernels that could be fused. The estimated
    # saving is about 10% of a step, which is the threshold of `memory_bound`.
    assert kinds(others) in ([], ["memory_bound"])


def test_jax_behind_numpy(gpu):
    timed, found = record(gpu, "regression")
    (finding,) = found["findings"]
    assert (finding["kind"], finding["cost_ns"]) == ("host_stall", about(timed["batch"], 0.1))
    assert line_of(finding) == "regression.py:31"
    assert "DataLoader" not in finding["advice"]
