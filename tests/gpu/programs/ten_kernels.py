"""ten_kernels.py ORDER LAUNCH SECONDS runs ten kernels of 5 µs to 5 ms, each from its own line.

With the ORDER `runs`, a step repeats each kernel on other inputs, and with `mixed` it runs each
once. LAUNCH is `eager` or `graph`. A last step follows between cudaProfilerStart and Stop.
"""

import sys
import time

import torch
from torch.nn import functional

order, launch, seconds = sys.argv[1], sys.argv[2], float(sys.argv[3])


def inputs(copies, *shape, dtype=torch.bfloat16):
    """The copies do not fit in the cache together, so each launch reads its input from memory."""
    copies = copies if order == "runs" else 1
    return torch.randn(copies, *shape, device="cuda", dtype=dtype).unbind()


plain = inputs(1, 4864, 4864, dtype=torch.float)
vectors, small = inputs(128, 3 << 20), inputs(128, 1024, 1024)
large, odd = inputs(4, 4096, 4096), inputs(2, 4095, 4095)
(rows, *_), weights = inputs(1, 8, 4096), inputs(32, 8192, 4096)
medium, scores = inputs(32, 2048, 2048, dtype=torch.half), inputs(8, 32768, 1024, dtype=torch.float)
long = inputs(4, 128 << 20)


def step():
    for x in plain:
        torch.mm(x, x)
    for x in vectors:
        functional.silu(x)
    for x in large:
        torch.mm(x, x)
    for x in weights:
        functional.linear(rows, x)
    for x in medium:
        torch.mm(x, x)
    for x in scores:
        torch.softmax(x, dim=1)
    for x in odd:
        torch.mm(x, x)
    for x in small:
        torch.mm(x, x)
    for x in long:
        torch.mul(x, 2)
    for x in long:
        torch.erfinv(x)


step()
run = step
if launch == "graph":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay
end = time.monotonic() + seconds
while time.monotonic() < end:
    with torch.cuda.nvtx.range("step"):
        run()
        torch.cuda.synchronize()
with torch.cuda.profiler.profile():
    step()
    torch.cuda.synchronize()
