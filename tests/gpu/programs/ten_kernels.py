"""ten_kernels.py MODE SECONDS runs ten kernels of 5 µs to 5 ms in turn, each from a line of its own.

MODE is `eager`, `graph`, or `once` for Nsight Compute, which profiles only the last step.
"""

import sys
import time

import torch


def tensor(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


vector, small, rows, weights = tensor(3 << 20), tensor(1024, 1024), tensor(8, 4096), tensor(8192, 4096)
medium, scores = tensor(2048, 2048, dtype=torch.half), tensor(32768, 1024, dtype=torch.float)
large, odd, long = tensor(4096, 4096), tensor(4095, 4095), tensor(128 << 20)
plain = tensor(5120, 5120, dtype=torch.float)


def step():
    torch.mm(plain, plain)
    torch.nn.functional.silu(vector)
    torch.mm(large, large)
    torch.nn.functional.linear(rows, weights)
    torch.mm(medium, medium)
    torch.softmax(scores, dim=1)
    torch.mm(odd, odd)
    torch.mm(small, small)
    torch.mul(long, 2)
    torch.erfinv(long)


mode, seconds = sys.argv[1], float(sys.argv[2])
for _ in range(3):
    step()
run = step
if mode == "graph":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay
end = time.monotonic() + seconds
while time.monotonic() < end:
    with torch.cuda.nvtx.range("step"):
        run()
        torch.cuda.synchronize()
if mode == "once":
    with torch.cuda.profiler.profile():
        step()
        torch.cuda.synchronize()
