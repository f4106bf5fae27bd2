"""What the tests share: where things are, and how a trace is made and read."""

import os
import pathlib
import sys
import time

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[2]
DEPS = pathlib.Path(os.environ.get("GPUFETTO_TEST_DEPS", ROOT / "target/test-deps"))
GPUFETTO = pathlib.Path(os.environ.get("GPUFETTO_TEST_BINARY", ROOT / "target/debug/gpufetto"))
LIBRARY = GPUFETTO.parent / "deps/libgpufetto.so"
CAPTURE = ROOT / "src/bin/gpufetto/demo/h200.capture"
GPU_PYTHON = os.environ.get("GPUFETTO_TEST_PYTHON", sys.executable)
US, MS = 1_000, 1_000_000


def shared(name):
    """A file that is too large for the repository, from the folder beside it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not here")
    return path


def wait_for(condition, what="a condition", seconds=60):
    """The limit is only there to turn a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def conda_python(name):
    path = DEPS / name / "env/bin/python"
    if not path.exists():
        pytest.skip(f"{name} was not fetched from conda-forge")
    return path
