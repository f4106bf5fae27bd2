"""A training loop that keeps its GPU busy, with one fault planted in it or none.

    culprits.py {healthy,loader,item,pageable}

It prints the mean time of a steady step in nanoseconds. What a fault costs is the difference
from `healthy`. It opens no range of its own.
"""

import sys
import time

import torch

WARM_UP, STEPS, BATCH, WIDTH = 6, 24, 32768, 4096


class SlowBatches:
    def __len__(self) -> int:
        return WARM_UP + STEPS

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.1)
        return torch.full([BATCH], index % WIDTH)


def prepare_on_the_host() -> None:
    """Costs nothing, as long as the GPU has work queued meanwhile."""
    end = time.perf_counter() + 0.010
    while time.perf_counter() < end:
        pass


def main(fault: str) -> None:
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    # Zeros draw little power, so the GPU's clock does not depend on how often it rests.
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    inputs = torch.zeros(BATCH, WIDTH, dtype=torch.bfloat16)
    on_gpu = inputs.cuda()
    if fault == "loader":
        batches = torch.utils.data.DataLoader(SlowBatches(), None, num_workers=1, pin_memory=True)
    else:
        batches = [torch.zeros(BATCH, dtype=torch.long).pin_memory()] * (WARM_UP + STEPS)

    ends = []
    for labels in batches:
        if fault == "pageable":
            on_gpu.copy_(inputs, non_blocking=True)
        loss = torch.nn.functional.cross_entropy(model(on_gpu), labels.cuda(non_blocking=True))
        if fault == "item":
            loss.item()
        prepare_on_the_host()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()
    torch.cuda.synchronize()
    print(round(ends[WARM_UP - 1].elapsed_time(ends[-1]) * 1e6 / STEPS))


if __name__ == "__main__":
    main(sys.argv[1])
