#!/usr/bin/env python3
"""What one feature adds to a recorded training loop: paired.py FEATURE [SECONDS [LOOP]].

Separate processes differ by more than these costs, so bench.py gives them a wide interval. Here one
process records short bursts with and without one, in turn. Needs PyTorch and the gpufetto module.
"""

import random
import sys
import tempfile
import time
from statistics import mean, median, quantiles

import gpufetto
import training
from figures import RESAMPLES

# The settings without the feature and with it, the steps before a burst and in it, and their
# average. Counters start late and slow only some steps, so they need long bursts and their mean.
FEATURES = {
    "stacks": ("stacks=off pytorch=off", "memory=off", 1, 3, median),
    "counters": ("counters=off", "", 30, 60, mean),
    "host_samples": ("host_samples=off", "", 1, 3, median),
    "memory": ("memory=off", "", 1, 3, median),
}
LOOPS = {"launch-bound": training.make_step, "gpu-bound": training.make_heavy_step}


def main(feature: str, seconds: str = "150", loop: str = "launch-bound") -> None:
    without, with_feature, warm_up, steps, average = FEATURES[feature]
    step = LOOPS[loop]()
    untraced = median(step() for _ in range(100))

    def burst(settings: str, path: str) -> float:
        # CUPTI stays attached, so that a burst starts warm.
        with gpufetto.record(path, f"finalize=off {settings}"):
            return average([step() for _ in range(warm_up + steps)][warm_up:])

    bare, added = [], []
    end = time.monotonic() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            order = random.sample([without, with_feature], 2)
            times = {settings: burst(settings, f"{folder}/trace") for settings in order}
            bare.append(times[without])
            added.append(times[with_feature] - times[without])
    medians = (median(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
    low, *_, high = (100 * nanos / untraced for nanos in quantiles(medians, n=40))
    print(f"a step takes {untraced / 1e6:.2f} ms untraced, and {median(bare) / 1e6:.2f} ms bare")
    points = f"{100 * median(added) / untraced:.1f} points ({low:.1f} to {high:.1f})"
    print(f"{feature} add {median(added) / 1e3:.0f} µs, or {points}, over {len(added)} pairs")


if __name__ == "__main__":
    main(*sys.argv[1:])
