"""Builds what PyTorch's real allocator needs to run on the stand-in GPU."""

import subprocess

from .build import SOURCES, built_once, compile_c, cuda_headers
from .downloads import fetched

RELEASE = "2.11.0"


@built_once
def allocator(builds, release):
    """Returns the library through which Python calls that release's allocator."""
    folder = builds.folder / f"allocator-{release}"
    torch = fetched(f"allocator-{release}") / "torch"
    folder.mkdir(exist_ok=True)
    versions = folder / "versions"
    versions.write_text("libcudart.so.13 { global: cuda*; local: *; };")
    cuda = ["-isystem", cuda_headers(), builds.cuda / "driver/libcuda.so.1"]
    runtime = folder / "libcudart.so.13"
    compile_c(SOURCES / "shared_cudart.c", runtime, *cuda, f"-Wl,--version-script={versions}")
    library = folder / "liballocator_user.so"
    command = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", SOURCES / "allocator_user.cpp"]
    command += ["-I", torch / "include", "-Wl,--no-as-needed", runtime, *cuda, "-o", library]
    command += [f"-L{torch}/lib", "-lc10_cuda", "-lc10", f"-Wl,-rpath,{torch}/lib:{folder}"]
    subprocess.run(command, check=True)
    return library
