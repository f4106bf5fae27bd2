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
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import figures
from processes import Bench, Runner, finish_and_check, stop

# Each outlasts gpufetto's 100 ms tick, so that it bears its own flushing and encoding.
BURSTS = {"train": 10, "one": 20_000, "eight": 80_000, "graph": 80_000}
PROGRAMS = {"train": ["train"], "storm": ["one", "eight", "graph"]}
# What CUPTI charges beyond the floor for what gpufetto asks of it, by the names in consumer.cc.
LADDER = ["floor + settings", "floor + settings + callbacks"]
# Teams, and rounds for each: enough for about ±2 points when recording, and ±1 when idle.
STATES = {"recording": (6, 16), "idle": (12, 100), "annotating": (6, 16)}
IDLE = ["untraced", "dormant", "after a session", "left attached"]
RECORDING = ["floor", "file", "traced"]
ANNOTATING = ["untraced", figures.BARE, "file", "operators", "kineto + CPU"]


def tracers_for(program: str, state: str) -> list[str]:
    if state == "idle":
        return IDLE
    if state == "annotating":
        return ANNOTATING
    peers = ["kineto"] if program == "train" else LADDER
    return ["untraced", *RECORDING, *peers] + ["nsys"] * bool(shutil.which("nsys"))


def compare(bench: Bench, program: str, state: str, options: argparse.Namespace) -> None:
    workloads = [name for name in PROGRAMS[program] if name in options.parts]
    if not workloads or (program, state) == ("storm", "annotating"):
        return
    idle, after, live = (bench.service() for _ in range(3))
    envs = {"after a session": after, "left attached": after, "traced": live}
    tracers = tracers_for(program, state)
    copies, rounds = STATES[state]
    teams = [
        [Runner(bench, program, name, envs.get(name, idle)) for name in tracers]
        for _ in range(options.copies or copies)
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
        print(figures.table(name, measure(teams, name, size, options.rounds or rounds)))
    finish_and_check(runners, session, trace)


def measure(teams: list[list[Runner]], workload: str, size: int, rounds: int) -> figures.Teams:
    results: figures.Teams = [[] for _ in teams]
    for _ in range(rounds):
        for team, result in zip(teams, results, strict=True):
            shuffled = random.sample(team, len(team))
            times = {runner: runner.burst(workload, size) for runner in shuffled}
            result.append({runner.tracer: times[runner] for runner in team})
    return results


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


CHECKS = {"sustained": sustained, "pause": pause, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[*BURSTS, *CHECKS], help="default: %(default)s")
    parser.add_argument("--copies", type=int, help="how many teams")
    parser.add_argument("--rounds", type=int, help="how many for each team")
    parser.add_argument("--only", choices=STATES, help="default: all, in turn")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parser.get_default("parts")):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    with contextlib.ExitStack() as stack:
        bench = Bench(stack)
        for program in PROGRAMS:
            for state in [options.only] if options.only else STATES:
                compare(bench, program, state, options)
        for name, check in CHECKS.items():
            if name in options.parts:
                check(bench)


if __name__ == "__main__":
    main()
