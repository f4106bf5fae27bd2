#!/usr/bin/env python3
"""What one feature adds to a recorded training loop: paired.py FEATURE [SECONDS [LOOP [WIDTH]]].

Separate processes differ by more than these costs, so bench.py gives them a wide interval. Here one
process records short bursts with and without one, in turn. The feature `floor` compares a bare
recording and a default one with the floor. The run ends early once every interval is narrower than
WIDTH points. Needs PyTorch and the gpufetto module, and for `floor`, nvcc.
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
from statistics import mean, median, quantiles

import gpufetto
import training
from figures import BARE_SETTINGS, RESAMPLES, Round
from processes import compile_floor

FLOOR = "the floor"
# The settings to compare, with the base first; the steps before a burst and in it; and their
# average. Counters start late and slow only some steps, so they need long bursts and their mean.
FEATURES = {
    "floor": ([FLOOR, BARE_SETTINGS, ""], 3, 3, median),
    "stacks": (["stacks=off pytorch=off", "memory=off"], 1, 3, median),
    "counters": (["counters=off", ""], 30, 60, mean),
    "host_samples": (["host_samples=off", ""], 1, 3, median),
    "memory": (["memory=off", ""], 1, 3, median),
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


def interval(added: list[float]) -> tuple[float, float]:
    """Returns a 95% interval for the median of `added`."""
    medians = (median(random.choices(added, k=len(added))) for _ in range(RESAMPLES))
    low, *_, high = quantiles(medians, n=40)
    return low, high


def main(feature: str, seconds: str = "150", loop: str = "launch-bound", width: str = "0") -> None:
    choices, warm_up, steps, average = FEATURES[feature]
    base, *others = choices
    step = LOOPS[loop]()
    untraced = median(step() for _ in range(100))
    rounds: list[Round] = []

    def burst(settings: str, path: str) -> float:
        # gpufetto's worker takes a moment to let CUPTI's callbacks go after the previous burst.
        time.sleep(0.02)
        # CUPTI stays attached, so that a burst starts warm.
        all_settings = f"finalize=off {settings}"
        with recording_with_floor() if settings == FLOOR else gpufetto.record(path, all_settings):
            return average([step() for _ in range(warm_up + steps)][warm_up:])

    def points_over_base(settings: str) -> list[float]:
        return [100 * (times[settings] - times[base]) / untraced for times in rounds]

    def is_exact_enough() -> bool:
        intervals = (interval(points_over_base(settings)) for settings in others)
        return all(high - low < float(width) for low, high in intervals)

    with tempfile.TemporaryDirectory() as folder:
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            shuffled = random.sample(choices, len(choices))
            rounds.append({settings: burst(settings, f"{folder}/trace") for settings in shuffled})
            if len(rounds) % ROUNDS_BETWEEN_CHECKS == 0 and is_exact_enough():
                break
    with_base = median(times[base] for times in rounds)
    print(f"a step takes {untraced / 1e6:.2f} ms untraced, and {with_base / 1e6:.2f} with {base}")
    for settings in others:
        added = points_over_base(settings)
        low, high = interval(added)
        points = f"{median(added):.1f} points ({low:.1f} to {high:.1f})"
        print(f"{settings or 'the defaults'}: {points} more, over {len(rounds)} rounds")


if __name__ == "__main__":
    main(*sys.argv[1:])
