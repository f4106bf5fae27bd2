"""What the tests share: where things are, and how a trace is made and read."""

import os
import pathlib
import sys
import time

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"
GPUFETTO = pathlib.Path(os.environ.get("GPUFETTO_TEST_BINARY", ROOT / "target/debug/gpufetto"))
LIBRARY = GPUFETTO.parent / "deps/libgpufetto.so"
CAPTURE = ROOT / "src/bin/gpufetto/demo/h200.capture"
GPU_PYTHON = os.environ.get("GPUFETTO_TEST_PYTHON", sys.executable)
US, MS = 1_000, 1_000_000


def shared(name):
    """A file that is too large for the repository, from the folder beside it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not in a folder `shared` beside the checkout")
    return path


def exhaustive(*values):
    """Returns parameters whose cases only `tools/test --all` runs."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def wait_for(condition, what="a condition", seconds=60):
    """The limit is only there to turn a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result
