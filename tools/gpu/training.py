"""Training steps of a transformer. Each maker returns a function that runs one step of a
warmed-up model, and gives its nanoseconds."""

import time
from collections.abc import Callable

import torch


def make_step() -> Callable[[], float]:
    """Launch-bound: the worst common case for a tracer."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    return warmed_up(model, torch.randn(8, 64, 256, device="cuda"), steps=10)


def make_heavy_step() -> Callable[[], float]:
    """GPU-bound: 300 million parameters, and 16 sequences of 1,024 tokens."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        2048, 16, 8192, batch_first=True, device="cuda", dtype=torch.bfloat16
    )
    batch = torch.randn(16, 1024, 2048, device="cuda", dtype=torch.bfloat16)
    return warmed_up(torch.nn.TransformerEncoder(layer, 6), batch, steps=0)


def warmed_up(model: torch.nn.Module, batch: torch.Tensor, steps: int) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter_ns()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start

    for _ in range(steps):
        step()
    return step


def kineto(with_cpu: bool = False, with_stack: bool = False) -> torch.profiler.profile:
    activity = torch.profiler.ProfilerActivity
    activities = [activity.CUDA] + [activity.CPU] * with_cpu
    return torch.profiler.profile(activities=activities, with_stack=with_stack)
