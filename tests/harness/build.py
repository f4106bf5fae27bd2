"""Compiles the stand-ins for the hardware that the test machine lacks."""

import fcntl
import functools
import json
import os
import pathlib
import re
import subprocess

from . import ROOT
from .downloads import fetched

SOURCES = ROOT / "tests/standin"
# This maps each download of CUPTI to the folder of its headers.
CUPTI_HEADERS = {
    "cuda-13": "nvidia/cu13/include",
    "cuda-13.5": "nvidia/cu13/include",
    "cuda-12": "nvidia/cuda_cupti/include",
}
# Calls that no release has yet.
FUTURE_CALLS = {1000: "cudaLaunchTomorrow_v15000", 1001: "cudaMystery_v15000"}
# Calls that are newer than the headers, with their ids in CUPTI 13.5.
RECENT_CALLS = {
    534: "cudaExecutionCtxSynchronize_v13010",
    543: "cudaExecutionCtxRecordEvent_v13010",
    544: "cudaExecutionCtxWaitEvent_v13010",
    562: "cudaStreamBeginRecaptureToGraph_v13030",
}


def compile_c(source, output, *flags):
    output.parent.mkdir(exist_ok=True)
    if ".so" in output.suffixes:
        flags = ("-shared", "-fPIC", f"-Wl,-soname,{output.name}", *flags)
    command = ["cc", "-O1", "-g", "-Wall", "-Wextra", "-Werror", source, "-o", output, *flags]
    subprocess.run(command, check=True)
    return output


def cuda_headers(part="cuda-13"):
    return fetched(part) / CUPTI_HEADERS[part]


def built_once(build):
    """Decorates a function that builds a path in a `Builds`, so that pytest's workers share it."""

    @functools.wraps(build)
    def shared(builds, *arguments):
        name = "-".join([build.__name__, *map(str, arguments)])
        with open(builds.folder / f"{name}.built", "a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            if note.seek(0, os.SEEK_END) == 0:
                note.write(str(build(builds, *arguments)))
            note.seek(0)
            return pathlib.Path(note.read())

    return shared


class Builds:
    def __init__(self, folder):
        self.folder = folder

    def cupti(self, release):
        """The environment that gives a program the stand-in of CUPTI 13.0 to 13.5."""
        minor = int(release.removeprefix("13."))
        path = self.cuda / ("cuda-13.5" if minor >= 3 else "cuda-13") / "libcupti.so.13"
        return {"SIM_CUPTI": str(path), "SIM_VERSION": f"13{minor:02}01"}

    @property
    @built_once
    def cuda(self):
        cuda_13 = cuda_headers()
        names = {}
        for domain, api in [(1, "driver"), (2, "runtime")]:
            header = (cuda_13 / f"cupti_{api}_cbid.h").read_text()
            found = re.findall(r"_TRACE_CBID_(\w*cu\w+)\s*= (\d+)", header)
            names |= {(domain, int(number)): name for name, number in found}
        names |= {(2, number): name for number, name in (RECENT_CALLS | FUTURE_CALLS).items()}
        table = "".join(f'[{domain}][{id}] = "{name}",\n' for (domain, id), name in names.items())
        (self.folder / "callback_names.inc").write_text(table)
        ids = {name: number for (_, number), name in names.items()}
        (self.folder / "callback_ids.json").write_text(json.dumps(ids))

        devices = self.folder / "dev"
        (devices / "nvidia-caps").mkdir(parents=True, exist_ok=True)
        for name in [*(f"nvidia{minor}" for minor in range(8)), "nvidia-uvm"]:
            (devices / name).touch()
        driver = self.folder / "driver/libcuda.so.1"
        compile_c(SOURCES / "cuda_driver.c", driver, f'-DSIM_DEVICES="{devices}"')
        nvml = fetched("nvml") / "nvidia/cu13/include"
        compile_c(SOURCES / "nvml.c", self.folder / "nvml/libnvidia-ml.so.1", "-isystem", nvml)
        # cupti_profiler_host.h is C, except that it includes this header and uses nothing of it.
        (self.folder / "string").touch()
        for part in CUPTI_HEADERS:
            includes = ["-isystem", cuda_headers(part), "-isystem", cuda_13, "-I", self.folder]
            output = self.folder / part / f"libcupti.so.{part.removeprefix('cuda-')[:2]}"
            # As in the real one, its calls of its own functions do not go through the loader.
            linking = f"-Wl,-Bsymbolic-functions,-rpath,{driver.parent}"
            (real,) = cuda_headers(part).parent.glob("lib/libcupti.so.*")
            sampling = [SOURCES / "cupti_pm_sampling.c", f'-DSIM_REAL_CUPTI="{real}"']
            compile_c(SOURCES / "cupti.c", output, *sampling, *includes, driver, linking)
            for library in real.parent.glob("libnvperf_*.so"):
                output.with_name(library.name).symlink_to(library)
        compile_c(SOURCES / "nvtx_user.c", self.folder / "libnvtx_user.so", "-isystem", cuda_13)
        compile_c(SOURCES / "payloads.c", self.folder / "libpayloads.so", "-isystem", cuda_13)
        compile_c(SOURCES / "blas.c", self.folder / "libsim_blas.so", driver)
        return self.folder
