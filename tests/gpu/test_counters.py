"""GPU counters against nvidia-smi. Nothing else may use the GPU meanwhile."""

import datetime
import statistics

import pytest
from harness.report import report

LOADS = """
    import time, torch, gpufetto
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    for name, operator, count in [("add", torch.add, 50), ("matmul", torch.matmul, 10)]:
        start = time.time()
        while time.time() < start + 5:
            with gpufetto.range(name):
                [operator(a, a) for _ in range(count)]; torch.cuda.synchronize()
        print(name, start + 2, time.time())"""
QUERY = "timestamp,power.draw.instant,clocks.sm,clocks.mem,temperature.gpu"


def time(row):
    return datetime.datetime.strptime(row[0], "%Y/%m/%d %H:%M:%S.%f").timestamp()


def test_counters_agree_with_nvidia_smi_and_follow_the_work(gpu, python):
    flags = [f"--query-gpu={QUERY}", "--format=csv,noheader,nounits", "--loop-ms=100", "--id=0"]
    smi = gpu.spawn("nvidia-smi", *flags)
    trace = gpu.record(python(LOADS))
    smi.terminate()
    rows = [line.split(", ") for line in smi.stdout.read().splitlines()[:-1]]
    means = {}
    for name, start, end in map(str.split, trace.stdout.splitlines()):
        during = [row[1:] for row in rows if float(start) < time(row) < float(end)]
        theirs = [statistics.mean(map(float, column)) for column in zip(*during, strict=True)]
        result = report(gpu, gpu.output, "--range", name, "--step", name)
        (ours,) = result["counters"]
        same = [ours["power_w"], ours["clock_hz"] / 1e6, ours["memory_clock_hz"] / 1e6]
        print(name, ours, theirs, [it["summary"] for it in result["findings"]])
        assert same == pytest.approx(theirs[:3], rel=0.05)
        assert ours["temperature_c"] == pytest.approx(theirs[3], abs=3)
        means[name] = ours
    if "tensor_percent" not in means["add"]:
        pytest.skip("this GPU does not report the activity of its parts")
    assert means["add"]["tensor_percent"] < 5 < 50 < means["matmul"]["tensor_percent"]
    assert means["add"]["dram_percent"] > means["matmul"]["dram_percent"]
