"""Trains a small network, with one kind of stall on the host, and prints what the stalls took."""

import gc
import json
import sys
import threading
import time

import torch

fault = sys.argv[1]
layers = [module for _ in range(6) for module in (torch.nn.Linear(4096, 4096), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
forward = torch.compile(model, dynamic=False) if fault == "compilation" else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
inputs = torch.zeros(8192, 4096, dtype=torch.bfloat16, device="cuda")
history = [[number] for number in range(2_000_000)] if fault == "garbage_collection" else []
busy = threading.Event()


def count_digits():
    return sum(len(str(number)) for number in range(400_000))  # host_stall


def keep_busy():
    while busy.wait():
        sum(number * number for number in range(1000))  # gil


threading.Thread(target=keep_busy, daemon=True).start()
steps = []
print("ready", flush=True)
for step in range(170):
    start, is_odd_one = time.perf_counter(), step in (120, 153)
    if fault == "gil" and is_odd_one:
        busy.set()
    if fault == "garbage_collection" and is_odd_one:
        gc.collect()  # garbage_collection
    if fault == "host_stall":
        count_digits()
    batch = inputs[: 8192 - step] if fault == "compilation" and is_odd_one else inputs
    loss = forward(batch).float().mean()  # compilation
    loss.backward()
    optimizer.step()
    loss.item()
    busy.clear()
    steps.append(time.perf_counter() - start)
print(json.dumps(steps))
