#!/usr/bin/env python3
"""Measures gpufetto beside its peers, on a machine with an NVIDIA GPU and nvcc.

Every tracer gets several processes of each workload. All stay alive, and take turns to
run a short burst, in a new order each round. So drift in the machine hits all alike,
and no one process's luck with memory or cores decides a figure.

Needs gpufetto, traced, perfetto and trace_processor_shell on PATH, and for `train`
PyTorch and the gpufetto module. Nsight Systems is measured if `nsys` is on PATH.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
BURSTS = {"train": 10, "one": 20_000, "eight": 20_000, "graph": 50_000}
# Each rung adds to the floor one more thing that gpufetto asks of CUPTI, as in consumer.cc.
LADDER = ["+ small buffers", "+ flushes", "+ our clock", "+ more kinds", "+ empty callbacks"]
IDLE = ["untraced", "dormant", "after a session"]
RECORDING = ["floor", "file", "traced"]
SESSION = """write_into_file: true file_write_period_ms: 1000 buffers { size_kb: 262144 }
             data_sources { config { name: "gpufetto" } }"""


class Bench:
    """A scratch folder, and the processes that are killed when it goes."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.files = 0
        nvcc = ["nvcc", "-O2", "-std=c++17"]
        storm = subprocess.Popen(
            [*nvcc, "-arch=native", HERE / "storm.cu", "-o", self.folder / "storm"]
        )
        library = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-lcupti", "-lcuda"]
        subprocess.run(
            [*nvcc, HERE / "consumer.cc", *library, "-o", self.folder / "floor.so"], check=True
        )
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

    def __init__(self, bench: Bench, workload: str, tracer: str, env: dict[str, str]) -> None:
        self.tracer, self.log, self.trace = tracer, bench.path("log"), bench.path("pftrace")
        self.pipes = [bench.path("commands"), bench.path("answers")]
        for pipe in self.pipes:
            os.mkfifo(pipe)
        mode = tracer if tracer in ("kineto", "pause") else "plain"
        training = [sys.executable, str(HERE / "training.py"), mode]
        program = training if workload == "train" else [str(bench.folder / "storm"), workload]
        self.process = bench.spawn([*self.wrapper(bench), *program, *self.pipes], env, self.log)
        self.stack = bench.stack

    def wrapper(self, bench: Bench) -> list[str]:
        floor = ["env", f"CUDA_INJECTION64_PATH={bench.folder}/floor.so"]
        match self.tracer:
            case "floor":
                return floor
            case rung if rung in LADDER:
                return [*floor, f"RUNGS={LADDER.index(rung) + 1}"]
            case "file":
                return ["gpufetto", "record", "-o", self.trace, "--"]
            case "dormant" | "after a session" | "traced":
                return ["gpufetto", "run", "--"]
            case "nsys":
                only_cuda = ["-t", "cuda", "-s", "none", "--cpuctxsw=none"]
                return ["nsys", "profile", *only_cuda, "-o", self.trace]
        return []

    def connect(self) -> None:
        self.commands = self.stack.enter_context(Path(self.pipes[0]).open("w"))  # noqa: SIM115
        self.answers = self.stack.enter_context(Path(self.pipes[1]).open())  # noqa: SIM115

    def burst(self, count: int) -> float:
        print(count, file=self.commands, flush=True)
        return float(self.answers.readline())

    def finish(self) -> str:
        self.commands.close()
        if self.tracer in RECORDING + LADDER:
            self.process.wait()
        log = Path(self.log).read_text()
        if self.tracer in ["file", "floor", *LADDER] and "nothing lost" not in log:
            sys.exit(f"{self.tracer} lost records:\n{log}")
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


def tracers_for(workload: str, options: argparse.Namespace) -> list[str]:
    if options.idle:
        return IDLE
    if options.ladder:
        return ["untraced", "floor", *LADDER, "file", "traced"]
    peers = ["kineto"] * (workload == "train") + ["nsys"] * bool(shutil.which("nsys"))
    return IDLE + RECORDING + peers


def compare(bench: Bench, workload: str, tracers: list[str], copies: int, rounds: int) -> None:
    idle, after, live = (bench.service() for _ in range(3))
    envs = {"after a session": after, "traced": live}
    runners = [
        Runner(bench, workload, name, envs.get(name, idle))
        for name in tracers
        for _ in range(copies)
    ]
    for runner in runners:
        runner.connect()
    trace = bench.path("pftrace")
    earlier, session = bench.session(after, bench.path("pftrace")), bench.session(live, trace)
    for runner in runners:
        runner.burst(BURSTS[workload])
    stop(earlier)
    time.sleep(0.5)

    times: dict[str, list[float]] = {name: [] for name in tracers}
    for _ in range(rounds):
        for runner in random.sample(runners, len(runners)):
            times[runner.tracer].append(runner.burst(BURSTS[workload]))
    for runner in runners:
        runner.finish()
    stop(session)
    if "traced" in tracers:
        check_session(trace, copies)

    print(f"\n{workload}: {copies} processes and {copies * rounds} bursts a tracer; nothing lost")
    print("| tracer | median, µs | quartiles | added | 95% interval |\n|---|---|---|---|---|")
    for name, samples in times.items():
        low, median, high = (value / 1000 for value in statistics.quantiles(samples))
        resampled = (
            added(*(random.choices(s, k=len(s)) for s in (samples, times["untraced"])))
            for _ in range(1000)
        )
        least, *_, most = statistics.quantiles(resampled, n=40)
        cost = added(samples, times["untraced"])
        time_cells = f"{median:.2f} | {low:.2f} to {high:.2f}"
        print(f"| {name} | {time_cells} | {cost:+.1%} | {least:+.1%} to {most:+.1%} |")


def added(traced: list[float], untraced: list[float]) -> float:
    return statistics.median(traced) / statistics.median(untraced) - 1


def pause(bench: Bench) -> None:
    runner = Runner(bench, "train", "pause", bench.service())
    runner.connect()
    for steps in (30, 300):
        millis = runner.burst(steps) / 1e6
        print(f"\nstopping after {steps} steps holds up its caller for {millis:.1f} ms")
    runner.finish()


def memory(bench: Bench) -> None:
    """The peak, and that of the same program under the floor, which has CUPTI's share."""
    idle = bench.service()
    floor, ours = (Runner(bench, "one", tracer, idle) for tracer in ("floor", "file"))

    def peak(runner: Runner, count: int) -> float:
        runner.burst(count)
        pid = runner.process.pid
        (pid_text,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split() or [str(pid)]
        return (
            int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid_text}/status").read_text())[0])
            / 1024
        )

    floor.connect()
    ours.connect()
    for total, count in [(1, 1_000_000), (10, 9_000_000)]:
        with ThreadPoolExecutor() as pool:
            base, own = pool.map(peak, (floor, ours), (count, count))
        print(f"\npeak at {total} million kernels: {own:.0f} MiB; the floor's is {base:.0f} MiB")
    print(ours.finish())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", default=[*BURSTS, "pause", "memory"], help="default: %(default)s"
    )
    parser.add_argument("--copies", type=int, default=4, help="processes for each tracer")
    parser.add_argument("--rounds", type=int, default=12)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--idle", action="store_true", help="only tracers that are not recording")
    choice.add_argument("--ladder", action="store_true", help="what lies between the floor and us")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        bench = Bench(stack)
        for part in options.parts:
            if part in BURSTS:
                compare(bench, part, tracers_for(part, options), options.copies, options.rounds)
            else:
                {"pause": pause, "memory": memory}[part](bench)


if __name__ == "__main__":
    main()
