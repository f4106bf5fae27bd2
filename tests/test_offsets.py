"""The files in tests/offsets are what the real headers of CPython and PyTorch give.

Unit tests in src/tracer/annotate hold our own tables to the same files. To add a release, run
its program as these tests do, and save what it prints.
"""

import platform
import subprocess

import pytest
from harness import ROOT, exhaustive
from harness.downloads import fetched

OFFSETS = ROOT / "tests/offsets"


def printed_by(tmp_path, *compiler_command):
    program = tmp_path / "program"
    subprocess.run([*compiler_command, "-w", "-o", program], check=True)
    return subprocess.check_output(program, text=True)


def cases(prefix, by_default):
    """Returns a case for each file with this prefix. Only those `by_default` run without --all."""
    names = {path.stem.removeprefix(prefix) for path in OFFSETS.glob(f"{prefix}*.txt")}
    return [*by_default, *exhaustive(*sorted(names - set(by_default)))]


@pytest.mark.parametrize("version", cases("python-", by_default=["3.9", "3.15"]))
def test_cpythons_headers(tmp_path, version):
    headers = fetched(f"python-{version}") / f"env/include/python{version}"
    printed = printed_by(tmp_path, "cc", OFFSETS / "python.c", "-I", headers)
    assert printed == (OFFSETS / f"python-{version}.txt").read_text()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="we read PyTorch only on x86-64")
@pytest.mark.parametrize("build", cases("pytorch-", by_default=["2.4-precxx11", "2.13-cxx11"]))
def test_pytorchs_headers(tmp_path, build):
    release, abi = build.split("-")
    headers = fetched("pytorch" if release == "2.13" else f"libtorch-{release}") / "env/include"
    flags = ["-std=c++20", "-DNDEBUG", f"-D_GLIBCXX_USE_CXX11_ABI={int(abi == 'cxx11')}"]
    # Inline functions that the program never calls refer to PyTorch's libraries.
    flags += ["-fno-access-control", "-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
    printed = printed_by(tmp_path, "c++", OFFSETS / "pytorch.cpp", "-I", headers, *flags)
    assert printed == (OFFSETS / f"pytorch-{build}.txt").read_text()
