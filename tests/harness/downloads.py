"""What the tests need from registries. Each part is fetched when a test first asks for it."""

import functools
import os
import pathlib
import signal
import subprocess

import pytest

from . import ROOT

FOLDER = pathlib.Path(os.environ.get("GPUFETTO_TEST_DEPS", ROOT / "target/test-deps"))
# The script exits with this status if the machine lacks a package manager.
UNAVAILABLE = 69


@functools.cache
def fetched(part):
    """Returns the folder of one of the parts that tools/fetch-test-deps knows."""
    # A download does not count towards the test's time limit.
    time_left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    result = subprocess.run([ROOT / "tools/fetch-test-deps", part], capture_output=True, text=True)
    signal.setitimer(signal.ITIMER_REAL, time_left)
    if result.returncode == UNAVAILABLE:
        pytest.skip(f"{part} cannot be fetched, since {result.stderr.splitlines()[-1]}")
    assert result.returncode == 0, f"{part} could not be fetched:\n{result.stderr}"
    return FOLDER / part


def conda_python(part):
    return fetched(part) / "env/bin/python"
