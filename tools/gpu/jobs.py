"""The PyTorch jobs of bench.py: `jobs.py JOB,... MODE COMMANDS ANSWERS`.

For each `JOB COUNT` read it runs that many steps, and answers with the median step's nanoseconds.
Decoding answers with the mean, since the median would leave the sampled replays out.
MODE is `plain`, one of `KINETO`, or `pause`, which records the steps and answers with the time for
which stopping holds up the caller.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import decoding
import torch
import training

JOBS = {
    "train": training.make_step,
    "heavy": training.make_heavy_step,
    "decode": decoding.make_step,
    "ahead": decoding.make_step_ahead,
}
DECODING = ("decode", "ahead")
KINETO: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "kineto": training.kineto,
    "kineto + CPU": lambda: training.kineto(with_cpu=True),
    "kineto + stacks": lambda: training.kineto(with_cpu=True, with_stack=True),
}


def pause(step: Callable[[], float], steps: int) -> float:
    import gpufetto

    with gpufetto.record("pause.pftrace"):
        for _ in range(steps):
            step()
        stopping = time.perf_counter_ns()
    return time.perf_counter_ns() - stopping


def main(jobs: str, mode: str, commands: str, answers: str) -> None:
    steps = {job: JOBS[job]() for job in jobs.split(",")}
    with open(commands) as lines, open(answers, "w") as out:
        for job, size in map(str.split, lines):
            step, count = steps[job], int(size)
            with KINETO[mode]() if mode in KINETO else contextlib.nullcontext():
                # The host that runs ahead does not wait in its first step.
                if job == "ahead":
                    step()
                times = [pause(step, count)] if mode == "pause" else [step() for _ in range(count)]
                torch.cuda.synchronize()
            if job == "heavy":
                # The GPU has room for the activations of only a few processes.
                torch.cuda.empty_cache()
            average = statistics.mean if job in DECODING else statistics.median
            print(average(times), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
