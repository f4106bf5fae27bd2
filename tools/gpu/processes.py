"""The processes of a benchmark: workloads under tracers, and private copies of traced."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import figures

HERE = Path(__file__).resolve().parent
# A small ring, since a megabyte takes a second to load. Each process's counts come last.
SESSION = """buffers { size_kb: 2048 } incremental_state_config { clear_period_ms: 1000 }
             data_sources { config { name: "gpufetto" } }"""
NVCC = ["nvcc", "-O2", "-std=c++17"]


def compile_floor(folder: Path) -> Path:
    library = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-lcupti", "-lcuda"]
    subprocess.run([*NVCC, HERE / "consumer.cc", *library, "-o", folder / "floor.so"], check=True)
    return folder / "floor.so"


class Bench:
    """A scratch folder, and the processes that are killed when it goes."""

    def __init__(
        self, stack: contextlib.ExitStack, newer_cupti: Path | None, baseline: Path | None
    ) -> None:
        self.baseline = baseline and baseline.resolve()
        self.stack, self.newer_cupti = stack, newer_cupti and newer_cupti.resolve()
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.files = 0
        storm = subprocess.Popen(
            [*NVCC, "-arch=native", HERE / "storm.cu", "-o", self.folder / "storm"]
        )
        compile_floor(self.folder)
        if storm.wait():
            sys.exit("the storm did not compile")

    def path(self, suffix: str) -> str:
        self.files += 1
        return str(self.folder / f"{self.files}.{suffix}")

    def spawn(
        self, command: list[str], env: dict[str, str], log: str = os.devnull
    ) -> subprocess.Popen[bytes]:
        with open(log, "w") as errors:
            process = subprocess.Popen(
                command,
                env=os.environ | env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        self.stack.callback(kill, process)
        return process

    def service(self) -> dict[str, str]:
        """Starts a private traced, and returns the variables that lead to it."""
        env = {f"PERFETTO_{side}_SOCK_NAME": self.path("sock") for side in ("PRODUCER", "CONSUMER")}
        self.spawn(["traced"], env)
        while not all(map(os.path.exists, env.values())):
            time.sleep(0.01)
        return env

    def session(self, env: dict[str, str], output: str) -> subprocess.Popen[bytes]:
        config = self.path("pbtxt")
        Path(config).write_text(SESSION)
        client = self.spawn(
            ["perfetto", "--txt", "-c", config, "-o", output, "--notify-fd", "1"], env
        )
        assert client.stdout and client.stdout.read(1) == b"\0"
        return client


class Runner:
    """One process of a workload under one tracer."""

    def __init__(self, bench: Bench, program: str, tracer: str, env: dict[str, str]) -> None:
        self.tracer, self.log, self.trace = tracer, bench.path("log"), bench.path("pftrace")
        self.pipes = [bench.path("commands"), bench.path("answers")]
        for pipe in self.pipes:
            os.mkfifo(pipe)
        mode = tracer if tracer.startswith(("kineto", "pause")) else "plain"
        job = [sys.executable, str(HERE / "jobs.py"), program, mode]
        command = [str(bench.folder / "storm")] if program == "storm" else job
        if tracer.endswith(figures.NEWER):
            env = env | {"LD_PRELOAD": str(bench.newer_cupti)}
        self.process = bench.spawn([*self.wrapper(bench), *command, *self.pipes], env, self.log)
        self.bench, self.recorder = bench, self.process

    def wrapper(self, bench: Bench) -> list[str]:
        record = ["gpufetto", "record", "-o", self.trace]
        match self.tracer.removesuffix(figures.NEWER):
            case name if name.startswith("floor"):
                floor = f"CUDA_INJECTION64_PATH={bench.folder}/floor.so"
                return ["env", floor, "WITH=" + ",".join(name.split(" + ")[1:])]
            case "file":
                return [*record, "--"]
            case figures.BASELINE:
                return [str(bench.baseline), *record[1:], "--"]
            case "whole" | "sampled" as graphs:
                return [*record, "--set", f"graphs={graphs}", "--"]
            case figures.BARE:
                return [*record, *(f"--set={it}" for it in figures.BARE_SETTINGS.split()), "--"]
            case "operators":
                return [*record, "--operators", "--"]
            case "finalized":
                return ["gpufetto", "run", "--set", "finalize=on", "--"]
            case "left attached":
                return ["gpufetto", "run", "--set", "finalize=off", "--"]
            case "dormant" | "traced" | figures.LATE:
                return ["gpufetto", "run", "--"]
            case "nsys":
                only_cuda = ["-t", "cuda", "-s", "none", "--cpuctxsw=none"]
                return ["nsys", "profile", *only_cuda, "--cuda-graph-trace=node", "-o", self.trace]
        return []

    def connect(self) -> None:
        # Opening a pipe would wait for ever for a process that has failed.
        while True:
            with contextlib.suppress(OSError):
                pipe = os.open(self.pipes[0], os.O_WRONLY | os.O_NONBLOCK)
                break
            if self.process.poll() is not None:
                self.fail("did not start")
            time.sleep(0.01)
        self.commands = self.bench.stack.enter_context(open(pipe, "w"))  # noqa: SIM115
        self.answers = self.bench.stack.enter_context(open(self.pipes[1]))  # noqa: SIM115

    def join_late(self) -> None:
        """Starts to record the running program, and returns once its trace has begun."""
        record = ["gpufetto", "record", "--set", "graphs=sampled", "-o", self.trace]
        self.log = self.bench.path("log")
        self.recorder = self.bench.spawn([*record, "--pid", str(self.process.pid)], {}, self.log)
        while not Path(self.log).read_text():
            time.sleep(0.01)

    def program_pid(self) -> int:
        """Returns the pid of the workload, which is a child if `record` started it."""
        pid = self.process.pid
        (child,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() or [str(pid)]
        return int(child)

    def fail(self, what: str) -> NoReturn:
        # A program closes its pipes before it has printed why it failed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        sys.exit(f"{self.tracer} {what}:\n{Path(self.log).read_text()}")

    def burst(self, workload: str, count: int) -> float:
        print(workload, count, file=self.commands, flush=True)
        return float(self.answers.readline() or self.fail("ended"))

    def finish(self) -> str:
        self.commands.close()
        reports_losses = self.tracer.startswith(("file", "whole", "sampled", "floor", "operators"))
        if reports_losses or self.tracer == "traced":
            self.recorder.wait()
        log = Path(self.log).read_text()
        if reports_losses and "nothing lost" not in log:
            self.fail("lost records")
        if self.tracer.startswith("sampled") and "estimates them" not in log:
            self.fail("did not sample")
        kill(self.process)
        return log


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def stop(client: subprocess.Popen[bytes]) -> None:
    client.terminate()
    client.wait()


def check_session(trace: str, processes: int) -> None:
    sql = """
        SELECT sum(key = 'debug.kernels' AND int_value > 0), sum((key GLOB '*lost_*') * int_value)
        FROM slice JOIN args USING (arg_set_id) WHERE name = 'Recording ended'"""
    output = subprocess.check_output(
        ["trace_processor_shell", "-Q", sql, trace], stderr=subprocess.DEVNULL, text=True
    )
    if output.split()[-1] != f"{processes},0":
        sys.exit(f"the session lost records or processes: {output}")


def finish_and_check(runners: list[Runner], session: subprocess.Popen[bytes], trace: str) -> None:
    # Past a clearing, so that the counts need nothing that the ring has overwritten.
    time.sleep(1.5)
    with ThreadPoolExecutor(len(runners)) as pool:
        list(pool.map(Runner.finish, runners))
    stop(session)
    if processes := sum(runner.tracer == "traced" for runner in runners):
        check_session(trace, processes)
    if any(runner.tracer == "floor" for runner in runners):
        print("\nNeither gpufetto nor the floor lost a record.")
