"""Training steps of a transformer. Each maker returns a function that runs one step, and
gives its nanoseconds."""

import time
from collections.abc import Callable

import torch


def make_step() -> Callable[[], float]:
    """Launch-bound: the worst common case for a tracer."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 6).cuda()
    return timed(model, torch.randn(8, 64, 256, device="cuda"), warm_up=10)


def make_heavy_step() -> Callable[[], float]:
    """GPU-bound: 300 million parameters, and 16 sequences of 1,024 tokens."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(
        2048, 16, 8192, batch_first=True, device="cuda", dtype=torch.bfloat16
    )
    batch = torch.randn(16, 1024, 2048, device="cuda", dtype=torch.bfloat16)
    model = torch.nn.TransformerEncoder(layer, 6)
    # On one sequence, since the GPU has no room for many processes' whole steps at once.
    timed(model, batch[:1], warm_up=1)
    return timed(model, batch, warm_up=0)


def timed(model: torch.nn.Module, batch: torch.Tensor, warm_up: int) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        start = time.perf_counter_ns()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start

    for _ in range(warm_up):
        step()
    return step


def kineto(with_cpu: bool = False, with_stack: bool = False) -> torch.profiler.profile:
    activity = torch.profiler.ProfilerActivity
    activities = [activity.CUDA] + [activity.CPU] * with_cpu
    return torch.profiler.profile(activities=activities, with_stack=with_stack)
