import fcntl
import os
import subprocess
import textwrap

import pytest
from harness import GPU_PYTHON, ROOT
from harness.lab import Lab

# Copies of libcupti to repeat some tests with, in place of the one that would be found.
CUPTI_COPIES = os.environ.get("GPUFETTO_TEST_CUPTI", "").split(":")


@pytest.fixture
def gpu(current_processor):
    """A lab with no stand-ins."""
    lab = Lab(None, current_processor)
    with lab.cleanup:
        yield lab


def compiled(name, tmp_path_factory, *flags):
    """A program from tests/gpu/programs, compiled once for all of pytest's workers."""
    path = tmp_path_factory.getbasetemp().parent / name
    source = ROOT / f"tests/gpu/programs/{name}.cu"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists() or path.stat().st_mtime < source.stat().st_mtime:
            command = ["nvcc", "-std=c++17", "-arch=native", source, "-lcuda", *flags, "-o", path]
            subprocess.run(command, check=True)
    return path


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return compiled("scenes", tmp_path_factory)


@pytest.fixture(scope="session")
def rounds(tmp_path_factory):
    return compiled("rounds", tmp_path_factory)


@pytest.fixture(scope="session")
def hidden_work(tmp_path_factory):
    return compiled("hidden_work", tmp_path_factory)


@pytest.fixture(scope="session")
def stray_sync(tmp_path_factory):
    return compiled("stray_sync", tmp_path_factory, "-O2", "-g")


@pytest.fixture(scope="session")
def leak(tmp_path_factory):
    return compiled("leak", tmp_path_factory, "-O2", "-g")


@pytest.fixture(scope="session")
def too_large(tmp_path_factory):
    return compiled("too_large", tmp_path_factory, "-O2", "-g")


@pytest.fixture(scope="session")
def waits(tmp_path_factory):
    return compiled("waits", tmp_path_factory, "-O2")


@pytest.fixture(scope="session")
def device_launches(tmp_path_factory):
    return compiled("device_launches", tmp_path_factory, "-rdc=true", "-lcudadevrt")


@pytest.fixture(scope="session")
def ordinary(tmp_path_factory):
    """It takes NCCL from the wheel that PyTorch brings."""
    find = "import nvidia.nccl; print(*nvidia.nccl.__path__)"
    nccl = subprocess.check_output([GPU_PYTHON, "-c", find], text=True).strip()
    flags = [f"-I{nccl}/include", f"-Xlinker=-rpath,{nccl}/lib,{nccl}/lib/libnccl.so.2"]
    return compiled("ordinary", tmp_path_factory, *flags, "-lcupti", "-lnvidia-ml")


@pytest.fixture(params=CUPTI_COPIES)
def cupti(request):
    """The environment that gives a program this copy."""
    return {"LD_PRELOAD": request.param}


@pytest.fixture
def python(gpu):
    """Makes the command for a Python program, which can import the training loop."""

    def command(source):
        path = gpu.folder / f"program{next(gpu.numbers)}.py"
        preamble = f"import sys; sys.path += ['{ROOT}/tools/gpu', '{ROOT}/python']\n"
        path.write_text(preamble + textwrap.dedent(source))
        return [GPU_PYTHON, path]

    return command
