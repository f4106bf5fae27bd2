#!/usr/bin/env python3
"""Measures gpufetto beside its peers, on a machine with an NVIDIA GPU and nvcc.

A team is one process of the workload under each tracer. In a round they each run a short
burst, in a new order, and are compared with each other alone, so drift in the machine cancels.
There are several teams, so that no one process's luck with memory or cores decides a figure.

Needs gpufetto, traced, perfetto and trace_processor_shell on PATH; for `train`, `heavy`, `decode`
and `ahead`, PyTorch; and for `pause`, the gpufetto module. Nsight Systems is measured if `nsys` is
on PATH. The default parts take about 12 minutes.
"""

import argparse
import contextlib
import ctypes
import os
import random
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import figures
from figures import BARE, BASELINE, LATE, NEWER
from processes import Bench, Runner, finish_and_check, stop

# Each outlasts gpufetto's 100 ms tick, so that it bears its own flushing and encoding. Decoding
# spans whole periods of sampling.
BURSTS = {"train": 10, "heavy": 4, "decode": 193, "ahead": 193}
BURSTS |= {"one": 20_000, "eight": 80_000, "graph": 160_000}
STORMS = ["one", "eight", "graph"]
OURS = ["floor", "file", "traced"]
DECODERS = ["floor", "file", "sampled", LATE, "whole", "kineto", "nsys", f"sampled{NEWER}"]
# These show what CUPTI charges for callbacks on launches, and for copies between GPUs.
FLOORS = ["floor", "floor + callbacks", "floor + peers", f"floor{NEWER}", f"file{NEWER}"]
IDLE = ["dormant", "finalized", "left attached"]


class Comparison(NamedTuple):
    state: str
    workloads: list[str]
    tracers: list[str]
    teams: int
    # For each workload, beside starting the processes.
    seconds: float


COMPARISONS = [
    Comparison("recording", ["train"], ["floor", BARE, "file", "kineto", "nsys"], 6, 120),
    # This job has few teams, since their models all have to fit in the GPU's memory.
    Comparison("recording", ["heavy"], ["floor", "file"], 4, 200),
    Comparison("recording", ["decode", "ahead"], DECODERS, 2, 56),
    Comparison("recording", ["one", "eight"], [*OURS, "nsys"], 8, 30),
    Comparison("idle", ["train"], IDLE, 10, 45),
    Comparison("idle", STORMS, IDLE, 8, 8),
    Comparison("cupti", STORMS, FLOORS, 6, 30),
    Comparison("release", ["train"], ["floor", "file", BASELINE], 6, 60),
    Comparison("annotating", ["train"], ["operators", "kineto + CPU", "kineto + stacks"], 4, 60),
]


def compare(bench: Bench, comparison: Comparison, options: argparse.Namespace) -> None:
    workloads = [name for name in comparison.workloads if name in options.parts]
    if not workloads:
        return
    idle, after, live = (bench.service() for _ in range(3))
    envs = {"finalized": after, "left attached": after, "traced": live}
    program = "storm" if workloads[0] in STORMS else ",".join(workloads)
    tracers = [name for name in ["untraced", *comparison.tracers] if is_available(bench, name)]
    teams = [
        [Runner(bench, program, name, envs.get(name, idle)) for name in tracers]
        for _ in range(options.copies or comparison.teams)
    ]
    runners = [runner for team in teams for runner in team]
    for runner in runners:
        runner.connect()
        if runner.tracer == LATE:
            runner.join_late()
    # An idle tracer has no ticks for a burst to span, and short bursts pair better.
    shortening = 5 if comparison.state == "idle" else 1
    sizes = {name: BURSTS[name] // shortening for name in workloads}
    trace = bench.path("pftrace")
    earlier, session = bench.session(after, bench.path("pftrace")), bench.session(live, trace)
    for runner in runners:
        runner.burst(workloads[0], sizes[workloads[0]])
    stop(earlier)
    time.sleep(0.5)

    for name, size in sizes.items():
        times = measure(teams, name, size, options.seconds or comparison.seconds, options.rounds)
        print(figures.table(f"{name}, {comparison.state}", times), flush=True)
    finish_and_check(runners, session, trace)


def is_available(bench: Bench, tracer: str) -> bool:
    if tracer.startswith("nsys"):
        return bool(shutil.which("nsys"))
    if tracer == BASELINE:
        return bool(bench.baseline)
    return bool(bench.newer_cupti) or not tracer.endswith(NEWER)


def measure(
    teams: list[list[Runner]], workload: str, size: int, seconds: float, rounds: int | None
) -> figures.Teams:
    results: figures.Teams = [[] for _ in teams]
    end = time.monotonic() + seconds
    while len(results[0]) < rounds if rounds else time.monotonic() < end:
        for team, result in zip(teams, results, strict=True):
            shuffled = random.sample(team, len(team))
            times = {runner: runner.burst(workload, size) for runner in shuffled}
            result.append({runner.tracer: times[runner] for runner in team})
    return results


def cpu(bench: Bench) -> None:
    """What a kernel costs the program's other threads, which are CUPTI's and ours."""
    kernels = 200_000
    idle, live, trace = bench.service(), bench.service(), bench.path("pftrace")
    runners = [Runner(bench, "storm", it, live if it == "traced" else idle) for it in OURS]
    for runner in runners:
        runner.connect()
    session = bench.session(live, trace)

    def per_kernel(runner: Runner, workload: str) -> float:
        before = runner.burst("elsewhere", 0)
        runner.burst(workload, kernels)
        # For the last tick to come.
        time.sleep(0.15)
        return (runner.burst("elsewhere", 0) - before) / kernels

    for workload in ("one", "graph"):
        rounds = [[per_kernel(runner, workload) for runner in runners] for _ in range(4)]
        print(f"\n{workload}: CPU ns a kernel off the launching thread, over {len(rounds)} rounds")
        for runner, times in zip(runners, zip(*rounds, strict=True), strict=True):
            print(f"{runner.tracer}: {median(times):.0f} ({min(times):.0f} to {max(times):.0f})")
    finish_and_check(runners, session, trace)


def sustained(bench: Bench) -> None:
    """Storms that last long enough to fill every buffer, if any stage is too slow for them."""
    live, trace = bench.service(), bench.path("pftrace")
    runners = [
        Runner(bench, "storm", "file", bench.service()),
        Runner(bench, "storm", "traced", live),
    ]
    for runner in runners:
        runner.connect()
    session = bench.session(live, trace)
    for runner in runners:
        for workload in ("eight", "graph"):
            rate = 1e9 / runner.burst(workload, 3_000_000)
            print(f"\n{workload}, {runner.tracer}: 3 million kernels at {rate:,.0f} a second")
    finish_and_check(runners, session, trace)


def pause(bench: Bench) -> None:
    runner = Runner(bench, "train", "pause", bench.service())
    runner.connect()
    for steps in (30, 300):
        millis = runner.burst("train", steps) / 1e6
        print(f"\nstopping after {steps} steps holds up its caller for {millis:.1f} ms")
    runner.finish()


def peak_mib(runner: Runner) -> float:
    status = Path(f"/proc/{runner.program_pid()}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def floor_and_file(bench: Bench) -> list[Runner]:
    """Starts a storm under each. The floor's memory has CUPTI's share, and the program's own."""
    idle = bench.service()
    runners = [Runner(bench, "storm", tracer, idle) for tracer in ("floor", "file")]
    for runner in runners:
        runner.connect()
    return runners


def memory(bench: Bench) -> None:
    runners = floor_and_file(bench)
    for total, count in [(1, 1_000_000), (10, 9_000_000)]:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Runner.burst, runners, ["one"] * 2, [count] * 2))
        base, own = map(peak_mib, runners)
        print(f"\npeak at {total} million kernels: {own:.0f} MiB; the floor's is {base:.0f} MiB")
    print(runners[1].finish())


def stalled(bench: Bench) -> None:
    """Stops gpufetto's worker with ptrace until every buffer is full, and does so twice."""
    seize, interrupt, detach = 0x4206, 0x4207, 17
    floor, ours = floor_and_file(bench)
    # Some versions of CUPTI leak with each launch, so both make the same number.
    for count in (1000, 500_000, 500_000):
        floor.burst("one", count)
    ours.burst("one", 1000)
    tasks = Path(f"/proc/{ours.program_pid()}/task").iterdir()
    # A thread that the worker has started may have inherited its name.
    worker = min(int(task.name) for task in tasks if (task / "comm").read_text() == "gpufetto\n")

    def ptrace(request: int) -> None:
        if ctypes.CDLL(None, use_errno=True).ptrace(request, worker, None, None):
            sys.exit(f"ptrace failed: {os.strerror(ctypes.get_errno())}")

    for _ in range(2):
        time.sleep(1)
        ptrace(seize)
        ptrace(interrupt)
        ours.burst("one", 500_000)
        ptrace(detach)
    time.sleep(1)
    print(f"\nwith a stalled worker, gpufetto takes {peak_mib(ours) - peak_mib(floor):.0f} MiB")


CHECKS = {"cpu": cpu, "sustained": sustained, "pause": pause, "memory": memory, "stalled": stalled}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = [*BURSTS, *CHECKS]
    parser.add_argument(
        "parts", nargs="*", default=[*BURSTS, "stalled"], help=f"of {parts}\ndefault: %(default)s"
    )
    parser.add_argument("--copies", type=int, help="how many teams")
    parser.add_argument("--rounds", type=int, help="how many for each team, in place of a time")
    parser.add_argument("--seconds", type=float, help="how long to measure each workload")
    states = sorted({comparison.state for comparison in COMPARISONS})
    parser.add_argument("--only", choices=states, default="recording", help="default: %(default)s")
    parser.add_argument(
        "--newer-cupti", type=Path, help="a libcupti of 13.5 or later, to measure graphs with too"
    )
    parser.add_argument(
        "--baseline", type=Path, help="another build of gpufetto, for `--only release` to compare"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with contextlib.ExitStack() as stack:
        bench = Bench(stack, options.newer_cupti, options.baseline)
        for comparison in COMPARISONS:
            if comparison.state == options.only:
                compare(bench, comparison, options)
        for name, check in CHECKS.items():
            if name in options.parts:
                check(bench)


if __name__ == "__main__":
    main()
