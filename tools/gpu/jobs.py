"""The PyTorch jobs of bench.py: `jobs.py JOB MODE COMMANDS ANSWERS`.

For each `JOB COUNT` read it runs that many steps, and answers with the median step's nanoseconds.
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
}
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


def main(job: str, mode: str, commands: str, answers: str) -> None:
    step = JOBS[job]()
    with open(commands) as lines, open(answers, "w") as out:
        for count in (int(line.split()[1]) for line in lines):
            with KINETO[mode]() if mode in KINETO else contextlib.nullcontext():
                times = [pause(step, count)] if mode == "pause" else [step() for _ in range(count)]
            if job == "heavy":
                # The GPU has room for the activations of only a few processes.
                torch.cuda.empty_cache()
            print(statistics.median(times), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
