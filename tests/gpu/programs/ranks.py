"""For torchrun: DDP with all ranks on one GPU, until a file named `stop` appears.

Each epoch starts from the same weights, so its losses must be the first epoch's, bit for bit.
"""

import copy
import itertools
import os
import pathlib

# NCCL puts two ranks on one GPU only if it takes them for different hosts.
os.environ |= {"NCCL_HOSTID": os.environ["RANK"], "NCCL_SOCKET_IFNAME": "lo"}

import torch
from torch import distributed, nn

distributed.init_process_group("nccl", device_id=torch.device("cuda:0"))
layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).cuda()
model = nn.parallel.DistributedDataParallel(layers)
start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.1)
batches, losses = torch.randn(8, 32, 64, device="cuda"), {}
for epoch in itertools.count():
    model.load_state_dict(start)
    for number, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        assert losses.setdefault(number, loss.item()) == loss.item()
    if epoch == 0 and distributed.get_rank() == 0:
        print("ready")
    votes = torch.tensor(int(pathlib.Path("stop").exists()), device="cuda")
    distributed.all_reduce(votes)
    if votes:
        break
distributed.destroy_process_group()
