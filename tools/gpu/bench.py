#!/usr/bin/env python3
"""Measures gpufetto beside its peers, on a machine with an NVIDIA GPU and nvcc.

A team is one process of the workload under each tracer. In a round they each run a short
burst, in a new order, and are compared with each other alone, so drift in the machine cancels.
There are several teams, so that no one process's luck with memory or cores decides a figure.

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
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import figures

HERE = Path(__file__).resolve().parent
# Each outlasts gpufetto's 100 ms tick, so that it bears its own flushing and encoding.
BURSTS = {"train": 10, "one": 20_000, "eight": 80_000, "graph": 80_000}
PROGRAMS = {"train": ["train"], "storm": ["one", "eight", "graph"]}
# What CUPTI charges beyond the floor for what gpufetto asks of it, by the names in consumer.cc.
LADDER = ["floor + settings", "floor + settings + callbacks"]
STATES = ["recording", "idle"]
IDLE = ["untraced", "dormant", "after a session"]
RECORDING = ["floor", "file", "traced"]
# A ring, since the whole would take minutes to load. Each process's counts come last.
SESSION = """buffers { size_kb: 32768 } incremental_state_config { clear_period_ms: 1000 }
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

    def __init__(self, bench: Bench, program: str, tracer: str, env: dict[str, str]) -> None:
        self.tracer, self.log, self.trace = tracer, bench.path("log"), bench.path("pftrace")
        self.pipes = [bench.path("commands"), bench.path("answers")]
        for pipe in self.pipes:
            os.mkfifo(pipe)
        mode = tracer if tracer in ("kineto", "pause") else "plain"
        training = [sys.executable, str(HERE / "training.py"), mode]
        command = training if program == "train" else [str(bench.folder / "storm")]
        self.process = bench.spawn([*self.wrapper(bench), *command, *self.pipes], env, self.log)
        self.stack = bench.stack

    def wrapper(self, bench: Bench) -> list[str]:
        match self.tracer:
            case name if name.startswith("floor"):
                floor = f"CUDA_INJECTION64_PATH={bench.folder}/floor.so"
                return ["env", floor, "WITH=" + ",".join(name.split(" + ")[1:])]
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

    def burst(self, workload: str, count: int) -> float:
        print(workload, count, file=self.commands, flush=True)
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


def tracers_for(program: str, state: str) -> list[str]:
    if state == "idle":
        return IDLE
    peers = ["kineto"] if program == "train" else LADDER
    return ["untraced", *RECORDING, *peers] + ["nsys"] * bool(shutil.which("nsys"))


def compare(bench: Bench, program: str, state: str, options: argparse.Namespace) -> None:
    workloads = [name for name in PROGRAMS[program] if name in options.parts]
    if not workloads:
        return
    idle, after, live = (bench.service() for _ in range(3))
    envs = {"after a session": after, "traced": live}
    tracers = tracers_for(program, state)
    teams = [
        [Runner(bench, program, name, envs.get(name, idle)) for name in tracers]
        for _ in range(options.copies)
    ]
    runners = [runner for team in teams for runner in team]
    for runner in runners:
        runner.connect()
    # An idle tracer has no ticks for a burst to span, and short bursts pair better.
    sizes = {name: BURSTS[name] // (5 if state == "idle" else 1) for name in workloads}
    trace = bench.path("pftrace")
    earlier, session = bench.session(after, bench.path("pftrace")), bench.session(live, trace)
    for runner in runners:
        runner.burst(workloads[0], sizes[workloads[0]])
    stop(earlier)
    time.sleep(0.5)

    for name, size in sizes.items():
        print(figures.table(name, measure(teams, name, size, options.rounds)))
    # Past a clearing, so that the counts need nothing that the ring has overwritten.
    time.sleep(1.5)
    for runner in runners:
        runner.finish()
    stop(session)
    if "traced" in tracers:
        check_session(trace, options.copies)
        print("\nNeither gpufetto nor the floor lost a record.")


def measure(teams: list[list[Runner]], workload: str, size: int, rounds: int) -> figures.Teams:
    results: figures.Teams = [[] for _ in teams]
    for _ in range(rounds):
        for team, result in zip(teams, results, strict=True):
            shuffled = random.sample(team, len(team))
            times = {runner: runner.burst(workload, size) for runner in shuffled}
            result.append({runner.tracer: times[runner] for runner in team})
    return results


def pause(bench: Bench) -> None:
    runner = Runner(bench, "train", "pause", bench.service())
    runner.connect()
    for steps in (30, 300):
        millis = runner.burst("train", steps) / 1e6
        print(f"\nstopping after {steps} steps holds up its caller for {millis:.1f} ms")
    runner.finish()


def memory(bench: Bench) -> None:
    """The peak, and that of the same program under the floor, which has CUPTI's share."""
    idle = bench.service()
    floor, ours = (Runner(bench, "storm", tracer, idle) for tracer in ("floor", "file"))

    def peak(runner: Runner, count: int) -> float:
        runner.burst("one", count)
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
    parser.add_argument("--copies", type=int, default=4, help="teams")
    parser.add_argument("--rounds", type=int, default=12, help="for each team")
    parser.add_argument("--only", choices=STATES, help="default: both, in turn")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parser.get_default("parts")):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with contextlib.ExitStack() as stack:
        bench = Bench(stack)
        for program in PROGRAMS:
            for state in [options.only] if options.only else STATES:
                compare(bench, program, state, options)
        for part in (pause, memory):
            if part.__name__ in options.parts:
                part(bench)


if __name__ == "__main__":
    main()
