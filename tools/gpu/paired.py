#!/usr/bin/env python3
"""What stacks and PyTorch's ranges add to a recording of the training loop: paired.py [SECONDS].

Separate processes differ by more than this cost, so bench.py gives it a wide interval. Here one
process records short bursts with and without them, in turn. Needs PyTorch and the gpufetto module.
"""

import random
import sys
import tempfile
import time
from statistics import median, quantiles

import gpufetto
import training
from figures import RESAMPLES

# CUPTI stays attached, so that a burst starts warm.
SETTINGS = {"bare": "finalize=off stacks=off pytorch=off", "defaults": "finalize=off"}
STEPS = 3


def main(seconds: float) -> None:
    step = training.make_step()
    untraced = median(step() for _ in range(100))

    def burst(settings: str, path: str) -> float:
        with gpufetto.record(path, settings):
            step()
            return median(step() for _ in range(STEPS))

    bare, added = [], []
    end = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            order = random.sample(list(SETTINGS), len(SETTINGS))
            times = {name: burst(SETTINGS[name], f"{folder}/{name}") for name in order}
            bare.append(times["bare"])
            added.append(times["defaults"] - times["bare"])
    medians = (median(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
    low, *_, high = (100 * nanos / untraced for nanos in quantiles(medians, n=40))
    print(f"a step takes {untraced / 1e6:.2f} ms untraced, and {median(bare) / 1e6:.2f} ms bare")
    points = f"{100 * median(added) / untraced:.1f} points ({low:.1f} to {high:.1f})"
    print(f"the defaults add {median(added) / 1e3:.0f} µs, or {points}, over {len(added)} pairs")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 150)
