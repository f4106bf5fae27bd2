"""Kernel metrics against Nsight Compute's. Nothing else may use the GPU meanwhile."""

import csv
import functools
import itertools
import shutil
import subprocess
from statistics import mean

import pytest
from harness import GPU_PYTHON, ROOT
from harness.report import report

PROGRAM = ROOT / "tests/gpu/programs/ten_kernels.py"
METRICS = {
    "tensor_pipe": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "dram_throughput": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
}
DURATION = "gpu__time_duration.sum"
MAX_DIFFERENCE = 10


@functools.cache
def nsight_compute(order):
    """Returns the name and the mean figures of each of the ten kernels, in the order of the lines.

    Nsight Compute must measure the kernels as the program runs them. By default it flushes the
    caches before each launch, which adds about 0.5 µs to a short kernel and lowers its shares.
    """
    if not shutil.which("ncu"):
        pytest.skip("ncu is not on PATH")
    metrics = [*METRICS.values(), DURATION]
    flags = ["--clock-control=none", "--cache-control=none", "--replay-mode=application"]
    flags += ["--profile-from-start=off", "--csv", "--page=raw", "--print-units=base"]
    flags.append(f"--metrics={','.join(metrics)}")
    output = subprocess.check_output(["ncu", *flags, GPU_PYTHON, PROGRAM, order, "eager", "0"])
    _units, *rows = csv.DictReader(line for line in output.decode().splitlines() if line[:1] == '"')
    kernels = []
    for name, launches in itertools.groupby(rows, lambda row: row["Kernel Name"]):
        launches = list(launches)
        means = {it: mean(float(row[it].replace(",", "")) for row in launches) for it in metrics}
        kernels.append((name, means))
    return kernels


@pytest.mark.parametrize("launch", ["eager", "graph"])
@pytest.mark.parametrize("order", ["runs", "mixed"])
def test_tensor_and_dram_shares_agree_with_nsight_compute(gpu, order, launch):
    """A kernel of a few microseconds between two others may be unsure, but must then say so."""
    theirs = nsight_compute(order)
    command = gpu.record_command([GPU_PYTHON, PROGRAM, order, launch, "6"], "--kernel-metrics")
    assert "samples, none lost" in gpu.run(*command).stderr
    lines = report(gpu, gpu.output, "--top", "50")["steady"]["stacks"]
    lines = sorted((it for it in lines if it["function"] == "step"), key=lambda it: it["line"])
    misses = []
    for line, (name, their) in zip(lines, theirs, strict=True):
        for key, metric in METRICS.items():
            ours, expected = line["metrics"][key], their[metric]
            words = f"{key} {ours['percent']:.0f} ±{ours['error']:.0f}, ncu {expected:.0f}"
            print(f"{name[:40]}, of {their[DURATION]:.0f} ns in ncu: {words}")
            allowed = MAX_DIFFERENCE if order == "runs" else max(MAX_DIFFERENCE, ours["error"])
            if abs(ours["percent"] - expected) > allowed:
                misses.append((line["line"], words))
    assert not misses
