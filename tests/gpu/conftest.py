import fcntl
import os
import subprocess
import sys
import textwrap

import pytest
from harness import ROOT


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """tests/gpu/programs/scenes.cu, compiled once for all of pytest's workers."""
    path = tmp_path_factory.getbasetemp().parent / "scenes"
    source = ROOT / "tests/gpu/programs/scenes.cu"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
            subprocess.run(["nvcc", "-std=c++17", "-arch=native", source, "-o", path], check=True)
    return path


@pytest.fixture
def python(gpu):
    """Makes the command for a Python program, which can import the training loop."""

    def command(source):
        path = gpu.folder / f"program{next(gpu.numbers)}.py"
        preamble = f"import sys; sys.path += ['{ROOT}/tools/gpu', '{ROOT}/python']\n"
        path.write_text(preamble + textwrap.dedent(source))
        return [os.environ.get("GPUFETTO_TEST_PYTHON", sys.executable), path]

    return command
