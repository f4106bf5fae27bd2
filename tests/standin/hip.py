"""The HIP program's side of the stand-ins for ROCm. SIM_ROCM names the folder that they are in.

Importing this loads a library with GPU code, as `import torch` does, and uses no GPU.
"""

import ctypes as c
import functools
import os
import pathlib
import time

FOLDER = pathlib.Path(os.environ["SIM_ROCM"])
u64 = c.c_uint64
runtime = c.CDLL(str(FOLDER / "libgpu_code.so"))
free_at = u64.in_dll(runtime, "sim_free_at")


def now():
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


@functools.cache
def sdk():
    """The copy that is loaded."""
    words = pathlib.Path("/proc/self/maps").read_text().split()
    (path,) = {word for word in words if "librocprofiler-sdk.so" in word}
    return c.CDLL(path)


def tools():
    return c.string_at(c.addressof(u64.in_dll(sdk(), "sim_clients"))).decode().split()


def has_sdk():
    return "librocprofiler-sdk.so" in pathlib.Path("/proc/self/maps").read_text()


def counted(name):
    return u64.in_dll(sdk(), f"sim_{name}").value


def roctx(library="librocprofiler-sdk-roctx.so"):
    return c.CDLL(str(FOLDER / library))


def work(kernel=1, queue=1, gpu=0, at=None, duration=10_000, threads=1024, workgroup=256):
    """A dispatch, or with a kernel of 0 a copy. It follows all earlier work.

    With `at` it completes at once, and its record has that start and end.
    """
    timing = (*at, 0) if at else (0, 0, duration)
    return (kernel, queue, gpu, *timing, threads, workgroup)


def call(name, *arguments, works=()):
    if name.endswith("Synchronize"):
        time.sleep(max(0, free_at.value - now()) / 1e9)
    flat = [value for item in works for value in item]
    runtime.sim_hip(name.encode(), (u64 * 8)(*arguments), (u64 * len(flat))(*flat), u64(len(works)))


def load(*names, first=1):
    call("hipGetDevice")
    for number, name in enumerate(names, first):
        runtime.sim_load_kernel(u64(number), f"{name}.kd".encode())


def launch(stream, **details):
    call("hipLaunchKernel", *[0] * 5, stream, works=[work(**details)])


def copy(stream, **details):
    call("hipMemcpyAsync", *[0] * 4, stream, works=[work(kernel=0, **details)])


def malloc(size):
    """Returns the block's address, or 0 if the GPU has no room."""
    address = u64()
    call("hipMalloc", c.addressof(address), size)
    return address.value


def free(address):
    call("hipFree", address)


def sync():
    call("hipDeviceSynchronize")
