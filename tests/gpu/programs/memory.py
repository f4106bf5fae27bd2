"""Jobs that use memory in different ways: memory.py SCENE. Each prints PyTorch's own statistics."""

import collections
import json
import sys
import threading

import torch
from torch import nn


def make_step(rows=4096):
    model = nn.Sequential(nn.Linear(1024, 8192), nn.GELU(), nn.Linear(8192, 1024)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.randn(rows, 1024, device="cuda")

    def step():
        output = model(batch)  # forward
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.detach()

    return step


def healthy():
    step = make_step()
    for _ in range(60):
        step().sum().item()


def cache():
    step, recent = make_step(), collections.deque(maxlen=70)
    for _ in range(100):
        recent.append(step())
        torch.cuda.synchronize()


def graphs():
    step, graph, side = make_step(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    for _ in range(40):
        graph.replay()
        torch.zeros(200 << 20, device="cuda").sum().item()


def threads():
    def train(rows):
        with torch.cuda.stream(torch.cuda.Stream()):
            step = make_step(rows)
            for _ in range(40):
                step()

    workers = [threading.Thread(target=train, args=[1024 * count]) for count in range(1, 5)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def libraries():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    torch.distributed.all_reduce(torch.ones(8, device="cuda"))
    healthy()
    torch.distributed.destroy_process_group()


def retries():
    """Each step needs a larger block than any in the cache, and there is room for only one."""
    step = make_step(256)
    step()
    torch.cuda.set_per_process_memory_fraction((8 << 30) / torch.cuda.mem_get_info()[1])
    for number in range(40):
        torch.ones((5 << 30) + (number << 25), dtype=torch.uint8, device="cuda")  # grows
        step().sum().item()


def fragments():
    free, _ = torch.cuda.mem_get_info()
    torch.empty(free - (1 << 30), dtype=torch.uint8, device="cuda")
    blocks = [torch.ones(1 << 28, device="cuda") for _ in range((free >> 30) - 2)]
    del blocks[::2]
    try:
        torch.empty(1 << 30, device="cuda")  # too large
    except torch.OutOfMemoryError as error:
        print(error, file=sys.stderr)


globals()[sys.argv[1]]()
torch.cuda.synchronize()
print(json.dumps(torch.cuda.memory_stats()))
