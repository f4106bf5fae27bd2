"""A launch-bound training loop, the worst common case for a tracer.

For bench.py: `training.py plain|kineto|"kineto + CPU"|pause COMMANDS ANSWERS`. For each `train
COUNT` read it runs that many steps, and answers with the median step's nanoseconds. With `pause` it
records them, and answers with the time for which stopping holds up the caller.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

import torch


def make_step() -> Callable[[], float]:
    """Returns a function that runs one step of a warmed-up model, and gives its nanoseconds."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, 64, 256, device="cuda")

    def step() -> float:
        start = time.perf_counter_ns()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start

    for _ in range(10):
        step()
    return step


def kineto(with_cpu: bool = False) -> torch.profiler.profile:
    activity = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[activity.CUDA] + [activity.CPU] * with_cpu)


def pause(step: Callable[[], float], steps: int) -> float:
    import gpufetto

    with gpufetto.record("pause.pftrace"):
        for _ in range(steps):
            step()
        stopping = time.perf_counter_ns()
    return time.perf_counter_ns() - stopping


def main(mode: str, commands: str, answers: str) -> None:
    step = make_step()
    with open(commands) as lines, open(answers, "w") as out:
        for count in (int(line.split()[1]) for line in lines):
            with kineto("CPU" in mode) if "kineto" in mode else contextlib.nullcontext():
                times = [pause(step, count)] if mode == "pause" else [step() for _ in range(count)]
            print(statistics.median(times), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
