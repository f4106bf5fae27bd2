#!/usr/bin/env python3
"""Measures what a tensor's allocation and free cost before, in and after a recording.

A whole step varies too much to show a few nanoseconds for each allocation. This needs PyTorch and
the gpufetto module.
"""

import tempfile
import time
import timeit

import gpufetto
import torch

ALLOCATIONS = 200
BURSTS = 2000


def nanoseconds(device: str) -> float:
    def allocate() -> None:
        torch.empty(1024, device=device)

    return min(timeit.repeat(allocate, number=ALLOCATIONS, repeat=BURSTS)) / ALLOCATIONS * 1e9


def measure(state: str) -> None:
    """Prints the cost beside that of a tensor with no memory, which shows the machine's drift."""
    print(f"{state}: {nanoseconds('cuda'):.0f} ns, and {nanoseconds('meta'):.0f} ns with no memory")


def main() -> None:
    torch.ones(1, device="cuda")
    for _ in range(3):
        measure("never recorded")
    with tempfile.TemporaryDirectory() as folder:
        for setting in ["memory=off", "memory=on"] * 3:
            with gpufetto.record(f"{folder}/trace", setting):
                measure(f"recording with {setting}")
            time.sleep(0.5)
            measure(f"after {setting}")


if __name__ == "__main__":
    main()
