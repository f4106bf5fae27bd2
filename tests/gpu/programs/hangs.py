"""hangs.py kernel|host|rank|mismatch COUNT: trains, and hangs COUNT times on the way.

It prints "here" and its pid as it hangs. A kernel ends by itself, and the host goes on at SIGUSR1.
Each round starts from the same weights, so its loss must be the first round's, bit for bit.
"""

import copy
import os
import signal
import sys
import threading

MODE, COUNT = sys.argv[1], int(sys.argv[2])
RANK = int(os.environ.get("RANK", 0))
# NCCL puts two ranks on one GPU only if it takes them for different hosts.
os.environ |= {"NCCL_HOSTID": str(RANK), "NCCL_SOCKET_IFNAME": "lo"}

import torch  # noqa: E402
from torch import distributed, nn  # noqa: E402

KERNEL_CYCLES = 1_200_000_000
released = threading.Semaphore(0)
signal.signal(signal.SIGUSR1, lambda *_: released.release())


def upload_checkpoint():
    print("here", os.getpid(), flush=True)
    # The limit keeps another rank's kernel from spinning for long.
    released.acquire(timeout=5)  # the stuck upload


model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).cuda()
if MODE in ("rank", "mismatch"):
    distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))
    model = nn.parallel.DistributedDataParallel(model)
start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.1)
batch, losses = torch.randn(32, 64, device="cuda"), set()
for number in range(COUNT + 1):
    model.load_state_dict(start)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
    if MODE == "kernel" and number < COUNT:
        torch.cuda._sleep(KERNEL_CYCLES)
        print("here", os.getpid(), flush=True)
    losses.add(loss.item())  # the wait for the GPU
    if number < COUNT and (MODE == "host" or MODE == "rank" and RANK == 1):
        upload_checkpoint()
if MODE == "mismatch":
    # NCCL does not check the sizes, and may well hang. The alarm keeps that short.
    values = torch.ones(1024 - RANK, device="cuda")
    distributed.all_reduce(values)
    if RANK == 1:
        print("here", os.getpid(), flush=True)
    signal.alarm(5)
    values.sum().item()
    signal.pause()
print("losses", len(losses))
if MODE == "rank":
    distributed.destroy_process_group()
