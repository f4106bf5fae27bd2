"""The HIP program's side of the stand-in rocprofiler-sdk."""

import ctypes as c
import os
import time

sdk = c.CDLL(os.environ["SIM_SDK"])
u64 = c.c_uint64
clock = 0


def work(kernel=1, queue=1, gpu=0, at=None, threads=1024, workgroup=256):
    """A dispatch, or with a kernel of 0 a copy. Without `at` it follows all earlier work."""
    global clock
    if at is None:
        start = max(clock, time.clock_gettime_ns(time.CLOCK_BOOTTIME) + 1_000_000)
        at = (start, clock := start + 10_000)
    return (kernel, queue, gpu, *at, threads, workgroup)


def call(name, *arguments, works=()):
    if name.endswith("Synchronize"):
        time.sleep(max(0, clock - time.clock_gettime_ns(time.CLOCK_BOOTTIME)) / 1e9)
    flat = [value for item in works for value in item]
    sdk.sim_hip(name.encode(), (u64 * 8)(*arguments), (u64 * len(flat))(*flat), u64(len(works)))


def load(*names):
    for number, name in enumerate(names, 1):
        sdk.sim_load_kernel(u64(number), f"{name}.kd".encode())


def launch(stream, **details):
    call("hipLaunchKernel", *[0] * 6, stream, works=[work(**details)])


def copy(stream, **details):
    call("hipMemcpyAsync", *[0] * 4, stream, works=[work(kernel=0, **details)])


def roctx(operation, argument=0, result=0):
    operations = ["mark", "push", "pop", "start", "stop"]
    argument = argument.encode() if isinstance(argument, str) else u64(argument)
    sdk.sim_roctx(operations.index(operation), argument, u64(result))
