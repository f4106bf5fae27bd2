"""Who holds the memory of a real GPU. Run these alone, since some of them fill it."""

import json
import signal

import pytest
from harness import GPU_PYTHON, GPUFETTO, ROOT, shared
from harness.lab import Puppet, finish
from harness.memory import GIB, MIB, counter, finding, heaps, memory_kinds
from harness.report import comment_at, line_at, report
from harness.trace import LOSSES

SCENES = ROOT / "tests/gpu/programs/memory.py"
LEAK = 8 * 1024 * 32000 * 2
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def reported(gpu):
    """Returns the report, and prints what it says about memory."""
    result = report(gpu, gpu.output)
    for row in result["memory"]:
        print({**row, "lines": row["lines"][:4]})
    for found in result["findings"]:
        print(found["kind"], found["summary"], found["evidence"])
    return result


def assert_the_leak_is_found(result):
    growth = finding(result, "memory_growth")
    assert line_at(growth["source"]).strip() == "return s.head(x)"
    assert "leak.py:12" in growth["evidence"]
    assert result["memory"][0]["growth_bytes_per_step"] == pytest.approx(LEAK, rel=0.01)


def test_a_training_job_that_keeps_its_logits(gpu):
    gpu.record([GPU_PYTHON, shared("jobs/programs/leak.py")])
    result = reported(gpu)
    assert_the_leak_is_found(result)
    assert result["findings"][0]["kind"] == "memory_growth"


def test_the_same_job_recorded_once_it_runs(gpu):
    job = gpu.spawn(GPUFETTO, "run", "--", GPU_PYTHON, shared("jobs/programs/leak.py"))
    assert job.stdout.readline().startswith("TRUTH step 0")
    gpu.gpufetto("record", "-o", gpu.output, "--pid", job.pid)
    finish(job)
    result = reported(gpu)
    assert_the_leak_is_found(result)
    (memory,) = result["memory"]
    assert "PyTorch, before the recording" in [it["origin"] for it in memory["origins"]]
    assert memory["peak_bytes"] > 60 * LEAK and not memory["is_uncertain"]


def test_the_same_job_until_it_dies(gpu):
    trace = gpu.record([GPU_PYTHON, shared("jobs/programs/leak.py"), "oom"], status=1)
    print(trace.stderr.splitlines()[-2:])
    result = reported(gpu)
    assert [it["kind"] for it in result["findings"][:2]] == ["out_of_memory", "memory_growth"]
    assert_the_leak_is_found(result)
    assert "to blame" not in result["findings"][0]["evidence"]
    assert result["memory"][0]["rest_bytes"] > 100 * MIB
    assert sum(heaps(trace)["out of memory"].values()) > 0.9 * result["memory"][0]["capacity_bytes"]


@pytest.mark.parametrize(
    ("megabytes", "expected"), [(32, ["memory_growth"]), (2048, ["out_of_memory", "memory_growth"])]
)
def test_a_cuda_program_that_leaks_gets_its_function(gpu, leak, megabytes, expected):
    gpu.record([leak, megabytes], status=3 if "out_of_memory" in expected else 0)
    result = reported(gpu)
    assert memory_kinds(result) == expected
    assert not any("to blame" in it["evidence"] for it in result["findings"])
    source = finding(result, "memory_growth")["source"]
    assert (source["function"], comment_at(source, "// ")) == ("exchange_halos", "planted")
    assert result["memory"][0]["growth_bytes_per_step"] == megabytes * MIB


def test_an_uncaught_exception_of_thrusts_keeps_the_failure(gpu, too_large):
    trace = gpu.record([too_large], status=-signal.SIGABRT, tolerating=LOSSES)
    assert "bad_alloc" in trace.stderr and len(trace.slices("Out of memory")) == 1
    failure = reported(gpu)["findings"][0]
    assert failure["kind"] == "out_of_memory" and "1.0 TiB was asked for" in failure["summary"]


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["plain", "expandable"])
def test_an_emptied_cache_shows_at_once(gpu, python, env):
    source = """
        import torch
        kept = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
        torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved(), flush=True)
        import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))  # It is never freed."""
    trace = gpu.record(python(source), env=env)
    reserved = counter(trace, "Reserved by PyTorch")
    assert max(reserved) >= 3 * GIB and reserved[-1] == int(trace.stdout) < 2 * GIB


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["plain", "expandable"])
@pytest.mark.parametrize("scene", ["healthy", "cache", "graphs", "threads"])
def test_the_peak_is_pytorchs_own_and_there_is_no_finding(gpu, scene, env):
    trace = gpu.record([GPU_PYTHON, SCENES, scene], env=env)
    statistics, result = json.loads(trace.stdout), reported(gpu)
    (memory,) = result["memory"]
    assert memory["peak_bytes"] == statistics["allocated_bytes.all.peak"]
    assert max(counter(trace, "Allocated by PyTorch")) == memory["peak_bytes"]
    assert max(counter(trace, "Reserved by PyTorch")) == statistics["reserved_bytes.all.peak"]
    in_pytorch = [it["bytes"] for it in memory["origins"] if it["origin"].startswith("PyTorch")]
    assert sum(in_pytorch) == memory["peak_bytes"]
    assert not memory["is_uncertain"] and not memory_kinds(result)


def test_backward_has_its_forward_line_and_libraries_their_names(gpu):
    trace = gpu.record([GPU_PYTHON, SCENES, "libraries"])
    (memory,) = reported(gpu)["memory"]
    origins = {it["origin"].partition(".")[0] for it in memory["origins"]}
    assert {"PyTorch", "libnccl"} <= origins and any("cublas" in it for it in origins)
    assert all(it["source"] for it in memory["lines"] if it["origin"] == "PyTorch")
    assert any("Backward" in (caller or "") for caller, _ in heaps(trace)["at the peak"])


def test_retries_are_found(gpu):
    trace = gpu.record([GPU_PYTHON, SCENES, "retries"])
    assert len(trace.slices("Allocator retry")) == json.loads(trace.stdout)["num_alloc_retries"]
    assert comment_at(finding(reported(gpu), "allocator_retries")["source"]) == "grows"


def test_fragmentation_is_blamed(gpu):
    print(gpu.record([GPU_PYTHON, SCENES, "fragments"]).stderr)
    failure = finding(reported(gpu), "out_of_memory")
    assert comment_at(failure["source"]) == "too large"
    assert failure["evidence"].startswith("Fragmentation is to blame")


def test_another_process_is_blamed(gpu, python):
    holder = """
        import torch
        free, _ = torch.cuda.mem_get_info()
        held = torch.empty(free - (4 << 30), dtype=torch.uint8, device="cuda")
        print("ready"); sys.stdin.read()"""
    victim = """
        import time, torch
        torch.ones(1, device="cuda"); time.sleep(1)
        torch.ones(8 << 30, dtype=torch.uint8, device="cuda")"""
    other = Puppet(gpu.spawn(*python(holder)))
    gpu.record(python(victim), status=1)
    other.finish()
    evidence = finding(reported(gpu), "out_of_memory")["evidence"]
    assert evidence.startswith("Another process is to blame: 2 processes share the GPU.")


def test_with_the_drivers_allocator_the_leak_is_still_found(gpu):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    trace = gpu.record([GPU_PYTHON, shared("jobs/programs/leak.py")], env=env)
    assert trace.stderr.count("cannot read `cudaMallocAsync` or a pluggable allocator") == 1
    result = reported(gpu)
    assert_the_leak_is_found(result)
    assert result["memory"][0]["peak_bytes"] > 29 * GIB


def test_memory_takes_few_bytes_for_each_kernel(gpu, python):
    program = python("import training; step = training.make_step(); [step() for _ in range(200)]")

    def bytes_for_each_kernel(setting):
        kernels = gpu.record(program, "--set", setting).count()
        return gpu.output.stat().st_size / kernels

    without, with_memory = map(bytes_for_each_kernel, ["memory=off", "memory=on"])
    print(f"A kernel takes {without:.2f} compressed bytes, and {with_memory:.2f} with memory.")
    assert with_memory - without <= 3
