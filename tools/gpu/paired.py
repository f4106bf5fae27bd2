#!/usr/bin/env python3
"""What one feature adds to a recorded training loop: paired.py FEATURE [SECONDS [LOOP [WIDTH]]].

Separate processes differ by more than these costs, so bench.py gives them a wide interval. Here one
process records short bursts with and without one, in turn. The features `bare` and `defaults` are
whole recordings, which are compared with the floor. The run ends early once the interval is
narrower than WIDTH points. Needs PyTorch and the gpufetto module, and for the floor, nvcc.
"""

import contextlib
import ctypes
import functools
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median, quantiles
from typing import NamedTuple

import gpufetto
import training
from figures import BARE_SETTINGS, RESAMPLES
from processes import compile_floor

FLOOR = "the floor"


class Feature(NamedTuple):
    settings_without: str
    settings_with: str
    warm_up_steps: int = 1
    timed_steps: int = 3


FEATURES = {
    "bare": Feature(FLOOR, BARE_SETTINGS, 3, 6),
    "defaults": Feature(FLOOR, "", 3, 6),
    "stacks": Feature("stacks=off pytorch=off", "memory=off"),
    # Counters start late and slow only some steps, so they need long bursts.
    "counters": Feature("counters=off", "", 30, 60),
    "host_samples": Feature("host_samples=off", ""),
    "memory": Feature("memory=off", ""),
}
LOOPS = {"launch-bound": training.make_step, "gpu-bound": training.make_heavy_step}
ROUNDS_BETWEEN_CHECKS = 100


@functools.cache
def load_floor() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(compile_floor(Path(folder))))


@contextlib.contextmanager
def recording_with_floor() -> Iterator[None]:
    floor = load_floor()
    floor.StartFloor()
    yield
    assert floor.StopFloor(), "the floor got no records"


def interquartile_mean(values: list[float]) -> float:
    """Leaves out the rounds that a shared host has disturbed, and varies less than a median."""
    quarter = len(values) // 4
    return fmean(sorted(values)[quarter : len(values) - quarter])


def interval(added: list[float]) -> tuple[float, float]:
    """Returns a 95% interval for the interquartile mean of `added`."""
    resamples = (random.choices(added, k=len(added)) for _ in range(RESAMPLES))
    low, *_, high = quantiles(map(interquartile_mean, resamples), n=40)
    return low, high


def main(name: str, seconds: str = "150", loop: str = "launch-bound", width: str = "0") -> None:
    feature = FEATURES[name]
    step = LOOPS[loop]()
    untraced = median(step() for _ in range(100))

    def burst(settings: str, path: str) -> float:
        # gpufetto's worker takes a moment to let CUPTI's callbacks go after the previous burst.
        time.sleep(0.02)
        # CUPTI stays attached, so that a burst starts warm.
        all_settings = f"finalize=off {settings}"
        with recording_with_floor() if settings == FLOOR else gpufetto.record(path, all_settings):
            for _ in range(feature.warm_up_steps):
                step()
            return fmean(step() for _ in range(feature.timed_steps))

    def points_in_one_round(path: str) -> float:
        shuffled = random.sample([feature.settings_without, feature.settings_with], 2)
        times = {settings: burst(settings, path) for settings in shuffled}
        return 100 * (times[feature.settings_with] - times[feature.settings_without]) / untraced

    added: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            added.append(points_in_one_round(f"{folder}/trace"))
            if len(added) % ROUNDS_BETWEEN_CHECKS == 0:
                low, high = interval(added)
                if high - low < float(width):
                    break
    low, high = interval(added)
    points = f"{interquartile_mean(added):.1f} points ({low:.1f} to {high:.1f})"
    print(f"A step takes {untraced / 1e6:.2f} ms untraced.")
    print(f"The feature `{name}` adds {points}, over {len(added)} rounds.")


if __name__ == "__main__":
    main(*sys.argv[1:])
