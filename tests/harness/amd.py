"""Builds the stand-ins for ROCm, and gives the environment of a machine that has them."""

import pathlib
import platform
import shutil
import tempfile

from .build import SOURCES, built_once, compile_c
from .downloads import fetched

REMEDY = "install rocprofiler-sdk"
TRACING_LIBRARY = "rocprofiler-sdk"
SDK = "librocprofiler-sdk.so"


def old_roctx():
    """Returns the older of the two ROCTx libraries, as AMD wrote it."""
    return fetched("debian") / f"root/usr/lib/{platform.machine()}-linux-gnu/libroctx64.so.4"


@built_once
def installation(builds, major):
    """Builds the stand-ins for one major release of ROCm, and returns their folder `lib`."""
    folder = builds.folder / f"rocm-{major}/lib"
    folder.mkdir(parents=True, exist_ok=True)

    def build(source, name, *more):
        flags = [f"-DROCM={major}", "-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed"]
        return compile_c(SOURCES / "rocm" / source, folder / name, *flags, *more)

    register = build("register.c", "librocprofiler-register.so.0")
    build("gpu_code.c", "libgpu_code.so", build("hip.c", f"libamdhip64.so.{major}", register))
    build("roctx.c", "librocprofiler-sdk-roctx.so", register)
    build("rccl.c", "librccl.so.1", register)
    parts = [SOURCES / "rocm" / name for name in ["sdk_buffer.c", "sdk_tracing.c"]]
    sdk = build("sdk_registration.c", f"{SDK}.{major - 6}", *parts, "-Wl,-Bsymbolic")
    (folder / SDK).symlink_to(sdk.name)
    build("kineto.c", "libtorch_cpu.so", sdk)
    build("kineto.c", "libtorch_hidden.so", sdk, "-DHIDDEN")
    return folder


def environment(builds, major=7):
    return using(installation(builds, major))


def using(folder):
    return {"SIM_ROCM": str(folder), "ROCM_PATH": str(folder.parent)}


def copy_without_sdk(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns(f"{SDK}*"))


def without_tracing_library(env):
    source = pathlib.Path(env["SIM_ROCM"])
    root = pathlib.Path(tempfile.mkdtemp(dir=source.parents[1]))
    return using(copy_without_sdk(source, root / "lib"))
