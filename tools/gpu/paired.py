#!/usr/bin/env python3
"""What one feature adds to a recorded training loop: paired.py FEATURE [SECONDS [LOOP]].

Separate processes differ by more than these costs, so bench.py gives them a wide interval. Here one
process records short bursts with and without one, in turn. The feature `floor` compares a bare
recording and a default one with the floor. Needs PyTorch, nvcc and the gpufetto module.
"""

import contextlib
import ctypes
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median, quantiles

import gpufetto
import training
from figures import BARE_SETTINGS, RESAMPLES
from processes import compile_floor

FLOOR = "the floor"
# The settings to compare, with the base first; the steps before a burst and in it; and their
# average. Counters start late and slow only some steps, so they need long bursts and their mean.
FEATURES = {
    "floor": ([FLOOR, BARE_SETTINGS, ""], 2, 10, median),
    "stacks": (["stacks=off pytorch=off", "memory=off"], 1, 3, median),
    "counters": (["counters=off", ""], 30, 60, mean),
    "host_samples": (["host_samples=off", ""], 1, 3, median),
    "memory": (["memory=off", ""], 1, 3, median),
}
LOOPS = {"launch-bound": training.make_step, "gpu-bound": training.make_heavy_step}


@contextlib.contextmanager
def recording_with(floor: ctypes.CDLL) -> Iterator[None]:
    # gpufetto's worker takes a moment to let CUPTI's callbacks go.
    time.sleep(0.02)
    floor.StartFloor()
    yield
    assert floor.StopFloor(), "the floor got no records"


def main(feature: str, seconds: str = "150", loop: str = "launch-bound") -> None:
    choices, warm_up, steps, average = FEATURES[feature]
    step = LOOPS[loop]()
    untraced = median(step() for _ in range(100))
    with tempfile.TemporaryDirectory() as folder:
        floor = ctypes.CDLL(str(compile_floor(Path(folder))))

        def burst(settings: str) -> float:
            # CUPTI stays attached, so that a burst starts warm.
            path, all_settings = f"{folder}/trace", f"finalize=off {settings}"
            with (
                recording_with(floor) if settings == FLOOR else gpufetto.record(path, all_settings)
            ):
                return average([step() for _ in range(warm_up + steps)][warm_up:])

        rounds = []
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            rounds.append({it: burst(it) for it in random.sample(choices, len(choices))})
    base, *others = choices
    with_base = median(times[base] for times in rounds)
    print(f"a step takes {untraced / 1e6:.2f} ms untraced, and {with_base / 1e6:.2f} with {base}")
    for settings in others:
        added = [times[settings] - times[base] for times in rounds]
        medians = (median(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
        low, *_, high = (100 * nanos / untraced for nanos in quantiles(medians, n=40))
        points = f"{100 * median(added) / untraced:.1f} points ({low:.1f} to {high:.1f})"
        name = settings or "the defaults"
        print(f"{name}: {median(added) / 1e3:.0f} µs more, or {points}, over {len(added)} rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
