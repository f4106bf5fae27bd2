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
# ROCm 10.0 is traced only with this.
WITHOUT_INTERPOSITION = {"ROCPROFILER_QUEUE_INTERPOSITION": "0"}
# For each release of ROCm, this has the SDK's version from its changelog, and ROCr's build id.
RELEASES = {
    6: ((0, 4, 0), "1.14.0-rocm-rel-6.2-1-0"),
    7: ((1, 0, 0), "1.18.0-rocm-rel-7.0-1-0"),
    7.2: ((1, 1, 0), "1.18.0-rocm-rel-7.2-43-fc0010cf6a"),
    10: ((1, 3, 5), "1.21.0-local-build-0"),
    10.2: ((1, 4, 2), "1.21.0-local-build-0"),
}


def old_roctx():
    """Returns the older of the two ROCTx libraries, as AMD wrote it."""
    return fetched("debian") / f"root/usr/lib/{platform.machine()}-linux-gnu/libroctx64.so.4"


@built_once
def installation(builds, release):
    """Builds the stand-ins for one of `RELEASES`, and returns their folder `lib`."""
    (major, minor, patch), build_id = RELEASES[release]
    versions = {
        "ROCM": 6 + major,
        "SDK_VERSION": 10000 * major + 100 * minor + patch,
        "ROCR_BUILD_ID": f'"{build_id}"',
    }
    folder = builds.folder / f"rocm-{release}/lib"
    folder.mkdir(parents=True, exist_ok=True)

    def build(source, name, *more):
        flags = [f"-D{macro}={value}" for macro, value in versions.items()]
        flags += ["-Wl,-rpath,$ORIGIN", "-Wl,--no-as-needed"]
        return compile_c(SOURCES / "rocm" / source, folder / name, *flags, *more)

    register = build("register.c", "librocprofiler-register.so.0")
    rocr = build("rocr.c", "libhsa-runtime64.so.1")
    hip = build("hip.c", f"libamdhip64.so.{6 + major}", register, rocr)
    build("gpu_code.c", "libgpu_code.so", hip)
    build("roctx.c", "librocprofiler-sdk-roctx.so", register)
    build("rccl.c", "librccl.so.1", register)
    parts = [SOURCES / "rocm" / name for name in ["sdk_buffer.c", "sdk_tracing.c"]]
    linking = f"-Wl,-Bsymbolic,-soname,{SDK}.{major}"
    sdk = build("sdk_registration.c", f"{SDK}.{major}.{minor}.{patch}", *parts, linking)
    for link in [SDK, f"{SDK}.{major}"]:
        (folder / link).symlink_to(sdk.name)
    build("kineto.c", "libtorch_cpu.so", sdk)
    build("kineto.c", "libtorch_hidden.so", sdk, "-DHIDDEN")
    return folder


def environment(builds, release=7):
    return using(installation(builds, release))


def using(folder):
    return {"SIM_ROCM": str(folder), "ROCM_PATH": str(folder.parent)}


def copy_without_sdk(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns(f"{SDK}*"))


def without_tracing_library(env):
    source = pathlib.Path(env["SIM_ROCM"])
    root = pathlib.Path(tempfile.mkdtemp(dir=source.parents[1]))
    return using(copy_without_sdk(source, root / "lib"))
