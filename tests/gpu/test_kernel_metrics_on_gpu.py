"""Kernel metrics against Nsight Compute's. Nothing else may use the GPU meanwhile."""

import csv
import functools
import shutil
import subprocess

import pytest
from harness import GPU_PYTHON, ROOT
from harness.report import report

PROGRAM = ROOT / "tests/gpu/programs/ten_kernels.py"
METRICS = {
    "tensor_pipe": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "dram_throughput": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
}
MAX_DIFFERENCE = 10


@functools.cache
def nsight_compute():
    """Returns a row for each of the ten kernels, in the order of their lines."""
    if not shutil.which("ncu"):
        pytest.skip("ncu is not on PATH")
    flags = ["--csv", "--page=raw", "--clock-control=none", "--profile-from-start=off"]
    flags.append(f"--metrics={','.join(METRICS.values())}")
    output = subprocess.check_output(["ncu", *flags, GPU_PYTHON, PROGRAM, "mixed", "eager", "0"])
    _units, *rows = csv.DictReader(line for line in output.decode().splitlines() if line[:1] == '"')
    return rows


@pytest.mark.parametrize("launch", ["eager", "graph"])
@pytest.mark.parametrize("order", ["runs", "mixed"])
def test_tensor_and_dram_shares_agree_with_nsight_compute(gpu, order, launch):
    """A kernel of a few microseconds between two others may be unsure, but must then say so."""
    theirs = nsight_compute()
    command = gpu.record_command([GPU_PYTHON, PROGRAM, order, launch, "6"], "--kernel-metrics")
    assert "samples, none lost" in gpu.run(*command).stderr
    lines = report(gpu, gpu.output, "--top", "50")["steady"]["stacks"]
    lines = sorted((it for it in lines if it["function"] == "step"), key=lambda it: it["line"])
    misses = []
    for line, their in zip(lines, theirs, strict=True):
        for key, metric in METRICS.items():
            ours, expected = line["metrics"][key], float(their[metric])
            words = f"{key} {ours['percent']:.0f} ±{ours['error']:.0f}, ncu {expected:.0f}"
            print(f"{line['gpu_ns'] // line['launches']} ns {their['Kernel Name'][:40]}: {words}")
            allowed = MAX_DIFFERENCE if order == "runs" else max(MAX_DIFFERENCE, ours["error"])
            if abs(ours["percent"] - expected) > allowed:
                misses.append((line["line"], words))
    assert not misses
