"""`stacks`, `record --last` and `record --every` on a real GPU. None of it needs root or ptrace."""

import os
import signal
import time

import pytest
from harness import GPU_PYTHON, GPUFETTO, MS, ROOT, shared, wait_for
from harness.hangs import stacks, suspect, suspects_line
from harness.lab import finish
from harness.report import assert_perfetto_agrees, line_at, report

TRIES = int(os.environ.get("GPUFETTO_TEST_HANGS", 200))
TORCHRUN = [GPU_PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
HANGS = ROOT / "tests/gpu/programs/hangs.py"
VERDICTS = {"kernel": "waits_for_gpu", "host": "blocked", "rank": "missing_rank"}


def command(program, mode, *arguments):
    ranks = [*TORCHRUN, "--nproc-per-node=2"] if mode in ("rank", "mismatch") else [GPU_PYTHON]
    return [*ranks, program, mode, *arguments]


def start_ordinary_hang(gpu, mode, *under):
    mark = gpu.folder / "mark"
    job = gpu.spawn(GPUFETTO, *under, "--", *command(shared("jobs/programs/hang.py"), mode, mark))
    wait_for(lambda: mark.exists() or job.poll() is not None, "the hang", seconds=120)
    time.sleep(0.3)
    return job


def saves(gpu):
    return sorted(gpu.folder.glob("trace.*.pftrace"))


@pytest.mark.parametrize("mode", VERDICTS)
def test_a_dormant_job_says_where_it_hangs_and_runs_on(gpu, mode):
    job = start_ordinary_hang(gpu, mode, "run")
    began = time.monotonic()
    result = stacks(gpu, job)
    print(f"answered in {time.monotonic() - began:.2f} s")
    print(gpu.gpufetto("stacks", "--pid", job.pid).stdout)
    assert result["verdict"] == VERDICTS[mode], result["statements"]
    assert ("loss.item()" if mode == "kernel" else "a stuck upload") in suspects_line(result)
    assert suspect(result)["rank"] == (1 if mode == "rank" else None)
    assert "TRUTH finished" in finish(job).stdout


def test_a_recorded_job_names_the_launch_of_its_stuck_kernel(gpu):
    flags = ["--last", "5s", "--save-on", "hang=2s", "-o", gpu.output]
    said = finish(start_ordinary_hang(gpu, "kernel", "record", *flags)).stderr
    print(said)
    # The job also stalls while it starts, so an earlier file may be of that.
    results = [report(gpu, path) for path in saves(gpu)]
    (result,) = [it for it in results if it.get("hang", {}).get("verdict") == "waits_for_gpu"]
    (launch, *_) = suspect(result["hang"])["unfinished_launches"]
    assert "the stuck kernel" in line_at(launch["source"])
    assert result["findings"][0]["kind"] == "hang" and result["steps"][0]["count"] > 10
    gpu.load(saves(gpu)[results.index(result)])


@pytest.mark.parametrize("mode", VERDICTS)
def test_record_of_a_hung_job_gives_the_verdict(gpu, mode):
    job = start_ordinary_hang(gpu, mode, "run")
    flags = ["--duration", "100ms", "--set", "attach_wait=500ms", "-o", gpu.output]
    print(gpu.gpufetto("record", "--pid", job.pid, *flags, status=1).stderr)
    assert report(gpu, gpu.output)["hang"]["verdict"] == VERDICTS[mode]
    assert "TRUTH finished" in finish(job).stdout


@pytest.mark.parametrize("mode", VERDICTS)
def test_a_job_is_unharmed_however_often_it_is_asked(gpu, mode):
    job = gpu.spawn(GPUFETTO, "run", "--", *command(HANGS, mode, TRIES))
    for _ in range(TRIES):
        _, pid = job.stdout.readline().split()
        time.sleep(0.1)
        result = stacks(gpu, job, flags=["--wait", "250ms"])
        assert result["verdict"] == VERDICTS[mode], result["statements"]
        assert suspects_line(result).endswith("the GPU" if mode == "kernel" else "stuck upload")
        if mode != "kernel":
            os.kill(int(pid), signal.SIGUSR1)
    assert set(finish(job).stdout.replace("losses", " ").split()) == {"1"}


def test_collectives_of_different_sizes_are_named(gpu):
    job = gpu.spawn(GPUFETTO, "run", "--", *command(HANGS, "mismatch", 0))
    assert job.stdout.readline().startswith("here"), job.stderr.read()
    result = stacks(gpu, job)
    print(result["statements"])
    assert result["verdict"] == "mismatch"
    assert "4,096 bytes, but rank 1 entered an all-reduce of 4,092" in result["statements"][0]


@pytest.mark.parametrize(("mode", "verdict"), [("stuck", "waits_for_gpu"), ("healthy", "running")])
def test_a_program_without_python_is_judged_by_its_native_stack(gpu, waits, mode, verdict):
    job = gpu.spawn(GPUFETTO, "run", "--", waits, mode)
    assert job.stdout.readline() == "here\n"
    time.sleep(0.1)
    assert stacks(gpu, job, flags=["--wait", "3500ms"])["verdict"] == verdict
    finish(job)


def test_a_servers_worker_that_is_stuck_on_the_gpu_is_found(gpu, python):
    source = """
        import asyncio, threading, torch
        def work():
            value = torch.ones(1, device="cuda"); value.item()
            torch.cuda._sleep(6_000_000_000); print("here", flush=True)
            value.item()  # the wait
        threading.Thread(target=work).start()
        asyncio.run(asyncio.sleep(60))"""
    job = gpu.spawn(GPUFETTO, "run", "--", *python(source))
    assert job.stdout.readline() == "here\n", job.stderr.read()
    time.sleep(0.1)
    result = stacks(gpu, job, flags=["--wait", "2s"])
    assert result["verdict"] == "waits_for_gpu" and suspects_line(result).endswith("the wait")


SERVER = """
    import http.server, torch, training
    step = training.make_step()
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self): step(); self.send_error(404)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print("here", flush=True); server.serve_forever()"""
TRAINING = """
    import training
    step = training.{}()
    step(); print("here", flush=True)
    while True: step()"""
REPLAYS = """
    import torch
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph): torch.cuda._sleep({})
    print("here", flush=True)
    def loop():
        while True: graph.replay(); torch.cuda.synchronize()
    {}"""
IN_A_THREAD = "import threading; threading.Thread(target=loop).start()"
JAX = """
    import os; os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax, jax.numpy as jnp
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: jnp.tanh(y @ x), x))
    x = step(jnp.ones((8192, 8192))).block_until_ready()
    print("here", flush=True)
    while True: x = step(x).block_until_ready()"""
HEALTHY = {
    "server": (SERVER, {"idle"}),
    "launch-bound": (TRAINING.format("make_step"), {"running"}),
    "gpu-bound": (TRAINING.format("make_heavy_step"), {"running"}),
    "long-replays": (REPLAYS.format(400_000_000, "loop()"), {"running"}),
    "short-replays": (REPLAYS.format(40_000_000, "loop()"), {"running"}),
    "thread-replays": (REPLAYS.format(400_000_000, IN_A_THREAD), {"running"}),
    "jax": (JAX, {"running", "slow"}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_is_not_called_hung(gpu, python, name):
    source, verdicts = HEALTHY[name]
    job = gpu.spawn(GPUFETTO, "run", "--", *python(source))
    assert job.stdout.readline() == "here\n", job.stderr.read()
    time.sleep(0.3)
    for _ in range(5):
        result = stacks(gpu, job)
        assert result["verdict"] in verdicts, result["statements"]
    print(result["statements"])
    assert job.poll() is None


def test_one_slow_step_in_five_thousand_is_saved_and_explained(gpu, python):
    source = """
        import time, torch
        model = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True).cuda()
        optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 64, 256).cuda()
        def flush_metrics():
            time.sleep(0.25)  # the planted stall
        for step in range(5000):
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward(); optimizer.step(); loss.item()
            if step == 2777: flush_metrics()"""
    flags = ["--last", "6s", "--save-on", "slow-step,oom,hang=1m"]
    print(gpu.run(*gpu.record_command(python(source), *flags)).stderr)
    (path,) = [it for it in saves(gpu) if "slow-step" in report(gpu, it)["saved_for"]]
    print(gpu.gpufetto("report", path).stdout)
    result, _ = assert_perfetto_agrees(gpu, path)
    assert line_at(result["findings"][0]["source"]).endswith("the planted stall")
    assert result["steps"][0]["outliers"][0]["duration_ns"] > 250 * MS
    assert report(gpu, saves(gpu)[-1])["steps"][0]["count"] < 5000


def test_running_out_of_memory_is_saved_and_explained(gpu):
    program = [GPU_PYTHON, shared("jobs/programs/leak.py"), "oom"]
    said = gpu.run(
        *gpu.record_command(program, "--last", "2s", "--save-on", "oom"), status=1
    ).stderr
    print(said.splitlines()[-3:])
    print(gpu.gpufetto("report", saves(gpu)[0]).stdout)
    result = report(gpu, saves(gpu)[0])
    assert "oom" in result["saved_for"]
    assert [it["kind"] for it in result["findings"][:2]] == ["out_of_memory", "memory_growth"]
    assert result["findings"][1]["source"]["file"].endswith("nets.py")
    gpu.load(saves(gpu)[0])


def test_a_ring_has_both_ranks_of_a_job_that_was_already_running(gpu):
    program = ROOT / "tests/gpu/programs/ranks.py"
    job = gpu.spawn(GPUFETTO, "run", "--", *TORCHRUN, "--nproc-per-node=2", program)
    assert job.stdout.readline() == "ready\n"
    assert stacks(gpu, job)["verdict"] == "running"
    gpu.gpufetto("record", "--pid", job.pid, "--last", "2s", "--duration", "5s", "-o", gpu.output)
    result, _ = assert_perfetto_agrees(gpu, *saves(gpu))
    print(gpu.gpufetto("report", *saves(gpu)).stdout)
    assert [steps["rank"] for steps in result["steps"]] == [0, 1] and not result["absences"]
    (gpu.folder / "stop").touch()
    finish(job)


def test_windows_show_when_the_step_became_longer(gpu, python):
    source = """
        import time, training
        step = training.make_step()
        for pause in [0, 0.02]:
            end = time.monotonic() + 6
            while time.monotonic() < end: step(); time.sleep(pause)"""
    print(gpu.run(*gpu.record_command(python(source), "--every", "2s", "--duration", "1s")).stderr)
    print(gpu.gpufetto("report", *saves(gpu)).stdout)
    levels = report(gpu, *saves(gpu))["trend"]["levels"]
    assert levels[-1]["step_ns"] > min(level["step_ns"] for level in levels) + 15 * MS
