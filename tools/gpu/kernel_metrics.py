#!/usr/bin/env python3
"""What `record --kernel-metrics` costs: kernel_metrics.py PART [SECONDS [LOOP]].

`cost` records one dormant training loop in short windows, with and without the flag in turn.
`sustained` records it once for all that time, and follows the CPU and the memory of `record`.
Needs PyTorch, and gpufetto on PATH.
"""

import contextlib
import os
import random
import re
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean, quantiles

from figures import RESAMPLES

FLAG = "--kernel-metrics"
# This is long enough for sampling to start, and for a window to have two reads of the samples.
SETTLING_SECONDS, WINDOW_SECONDS = 0.4, 0.5

# A loop runs steps for some seconds, and returns the nanoseconds of its mean step.
Loop = Callable[[float], float]


def serve_steps(loop_name: str) -> None:
    """Runs steps without a pause, and times them for as many seconds as each line of input says.

    A GPU at its power limit changes its clock after a pause, which would count as a cost.
    """
    import training

    step = {"launch-bound": training.make_step, "gpu-bound": training.make_heavy_step}[loop_name]()
    while True:
        while not select.select([sys.stdin], [], [], 0)[0]:
            step()
        if not (line := sys.stdin.readline()):
            return
        end, times = time.monotonic() + float(line), [step()]
        while time.monotonic() < end:
            times.append(step())
        print(mean(times), flush=True)


@contextlib.contextmanager
def dormant_loop(name: str) -> Iterator[tuple[int, Loop]]:
    # CUPTI stays attached, so that a window starts warm.
    command = ["gpufetto", "run", "--set", "finalize=off", sys.executable, __file__, "steps", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:

        def run(seconds: float) -> float:
            assert job.stdout
            print(seconds, file=job.stdin, flush=True)
            return float(job.stdout.readline())

        run(1)
        yield job.pid, run


@contextlib.contextmanager
def recording(pid: int, flags: list[str], summary: list[str]) -> Iterator[int]:
    """Yields the pid of a `record` that has begun. At the end, `summary` gets what it said."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["gpufetto", "record", "-o", f"{folder}/trace", "--pid", str(pid), *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as record:
            assert record.stderr
            next(line for line in record.stderr if "recording 1 process" in line)
            try:
                yield record.pid
            finally:
                # A shell makes its background jobs ignore SIGINT.
                record.terminate()
                summary.extend(line.strip() for line in record.stderr)


def cost(seconds: float, pid: int, loop: Loop) -> None:
    untraced, summary = loop(2), list[str]()

    def window(flags: list[str]) -> float:
        with recording(pid, flags, summary):
            loop(SETTLING_SECONDS)
            return loop(WINDOW_SECONDS)

    added, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        times = {it: window([FLAG] if it else []) for it in random.sample([False, True], 2)}
        added.append(100 * (times[True] - times[False]) / untraced)
    if sum("samples, none lost" in line for line in summary) != len(added):
        sys.exit("\n".join(["some windows lack their samples:", *summary]))
    means = (mean(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
    low, *_, high = quantiles(means, n=40)
    print(f"a step takes {untraced / 1e6:.2f} ms untraced")
    print(
        f"{FLAG} adds {mean(added):.2f} points ({low:.2f} to {high:.2f}), over {len(added)} pairs"
    )


def sustained(seconds: float, pid: int, loop: Loop) -> None:
    parts, summary = 10, list[str]()
    with recording(pid, [FLAG], summary) as record:
        for _ in range(parts):
            began, before = time.monotonic(), cpu_seconds(record)
            step = loop(seconds / parts)
            cores = (cpu_seconds(record) - before) / (time.monotonic() - began)
            status = Path(f"/proc/{record}/status").read_text()
            mebibytes = int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) / 1024
            print(f"step {step / 1e6:.2f} ms; record has {cores:.2f} cores and {mebibytes:.0f} MiB")
    print(*(line for line in summary if line.startswith("gpufetto:")), sep="\n")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = int(fields[11]), int(fields[12])
    return (user + system) / os.sysconf("SC_CLK_TCK")


def main(part: str, seconds: str = "120", loop_name: str = "launch-bound") -> None:
    with dormant_loop(loop_name) as (pid, loop):
        {"cost": cost, "sustained": sustained}[part](float(seconds), pid, loop)


if __name__ == "__main__":
    if sys.argv[1] == "steps":
        serve_steps(sys.argv[2])
    else:
        main(*sys.argv[1:])
