"""For torchrun, with all ranks on one GPU: collectives.py SCENE [OPTION...]

`ddp` and `fsdp` train. With `profile` PyTorch's profiler records them, with `for-ever` they go on
until a file named `stop` appears, and with `sleep`, `spin` or `loader` rank 1 loses 50 ms a step.
`calls` makes each kind of call once, `split` makes one large group, and in `hang` rank 1 leaves a
call out.
"""

import contextlib
import itertools
import os
import pathlib
import signal
import sys
import time

# NCCL puts two ranks on one GPU only if it takes them for different hosts.
os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

SCENE, *OPTIONS = sys.argv[1:]
STEPS, DELAY = 24, 0.05
distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))
RANK = distributed.get_rank()


def is_late_by(option):
    return RANK == 1 and option in OPTIONS


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(DELAY * is_late_by("loader"))
            yield torch.ones(32, 256)


def augment(batch):
    batch = batch * 2
    time.sleep(DELAY * is_late_by("sleep"))  # the sleep
    return batch + 1


def cycles_of_delay():
    start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for _ in range(2):
        start.record(), torch.cuda._sleep(10**8), end.record(), end.synchronize()
    return int(10**8 * DELAY * 1000 / start.elapsed_time(end))


def train():
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).cuda()
    if SCENE == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        for module in [model[0], model[2], model]:
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    cycles = cycles_of_delay() if is_late_by("spin") else 0
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None))
    for step in itertools.count() if "for-ever" in OPTIONS else range(STEPS):
        with torch.profiler.record_function("step"):
            optimizer.zero_grad()
            loss = model(augment(next(batches).cuda())).square().mean()
            if cycles:
                torch.cuda._sleep(cycles)  # the spin
            loss.backward()
            optimizer.step()
            votes = torch.tensor(int(pathlib.Path("stop").exists()), device="cuda")
            distributed.all_reduce(votes)
            if votes:
                break
        if step == 200 and RANK == 0:
            print("ready")


def calls():
    def ones(count, dtype=torch.float32):
        return torch.ones(count, dtype=dtype, device="cuda")

    peer, split = 1 - RANK, distributed.new_group([0, 1])
    distributed.all_reduce(ones(1), group=split)
    distributed.all_reduce(ones(1000, torch.bfloat16), distributed.ReduceOp.MAX)
    distributed.broadcast(ones(300), 1)
    distributed.all_gather_into_tensor(ones(1000), ones(500), group=split)
    distributed.reduce_scatter_tensor(ones(600), ones(1200))
    with distributed._coalescing_manager():
        distributed.all_reduce(ones(10)), distributed.all_reduce(ones(20))
    distributed.all_to_all_single(ones(400), ones(400))
    distributed.all_to_all([ones(70), ones(70)], [ones(70), ones(70)])
    (distributed.recv if RANK else distributed.send)(ones(50), peer)
    exchange = [
        distributed.P2POp(it, ones(90), peer) for it in [distributed.isend, distributed.irecv]
    ]
    for request in distributed.batch_isend_irecv(exchange):
        request.wait()
    captured, graph = ones(777), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        distributed.all_reduce(captured)
    for _ in range(3):
        graph.replay()
    assert captured[0] == 8
    distributed.all_reduce(ones(5))


def split():
    tensors = [torch.ones(10, device="cuda") for _ in range(100)]
    with distributed._coalescing_manager():
        for tensor in tensors:
            distributed.all_reduce(tensor)


def hang():
    for step in range(4):
        counts = torch.ones(64, device="cuda")
        if RANK == 0 or step < 3:
            distributed.all_reduce(counts)  # entered
        else:
            counts.add_(1)  # astray
    # The kernel spins, so it gets only a few seconds.
    signal.alarm(8)
    time.sleep(3)
    distributed.distributed_c10d._abort_process_group()
    signal.alarm(0)
    sys.exit()


activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
profiler = torch.profiler.profile(activities=activities) if "profile" in OPTIONS else None
with profiler or contextlib.nullcontext():
    {"calls": calls, "split": split, "hang": hang}.get(SCENE, train)()
    torch.cuda.synchronize()
if profiler:
    profiler.export_chrome_trace(f"rank{RANK}.json")
distributed.destroy_process_group()
