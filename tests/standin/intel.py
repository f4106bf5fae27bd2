"""A program's side of Level Zero: the real loader, opened by name, over the stand-in driver."""

import ctypes as c
import functools
import os
import struct
import types

FOREVER = c.c_uint64(2**64 - 1)
GPUS_ONLY = 1

loader = c.CDLL("libze_loader.so.1")
gpu = types.SimpleNamespace()


def call(function, *arguments):
    result = getattr(loader, function)(*arguments)
    assert result == 0, f"{function} gave {result:#x}"


def create(function, *arguments):
    """Calls a function whose last parameter takes a handle."""
    handle = c.c_void_p()
    call(function, *arguments, c.byref(handle))
    return handle


def description(layout="", values=()):
    """A `ze_*_desc_t` with these members after `stype` and `pNext`. The rest is zero."""
    return struct.pack(f"16x{layout}64x", *values)


def start():
    one = c.byref(c.c_uint32(1))
    call("zeInit", GPUS_ONLY)
    driver = create("zeDriverGet", one)
    gpu.device = create("zeDeviceGet", driver, one)
    gpu.context = create("zeContextCreate", driver, description())
    gpu.queue = new_queue()
    gpu.module = c.c_void_p()
    call("zeModuleCreate", gpu.context, gpu.device, description(), c.byref(gpu.module), None)


def new_queue():
    return create("zeCommandListCreateImmediate", gpu.context, gpu.device, description())


def new_event():
    host_visible = description(layout="II", values=[1, 1])
    pool = create("zeEventPoolCreate", gpu.context, host_visible, 0, None)
    return create("zeEventCreate", pool, description())


@functools.cache
def kernel(name):
    text = c.create_string_buffer(name.encode())
    named = description(layout="IP", values=[0, c.addressof(text)])
    return create("zeKernelCreate", gpu.module, named)


def launch(name, nanos, queue=None, signal=None):
    call("zeKernelSetArgumentValue", kernel(name), 0, c.c_size_t(8), struct.pack("Q", nanos))
    groups = struct.pack("III", 1, 1, 1)
    queue = queue or gpu.queue
    call("zeCommandListAppendLaunchKernel", queue, kernel(name), groups, signal, 0, None)


def wait(queue=None):
    call("zeCommandListHostSynchronize", queue or gpu.queue, FOREVER)


def wait_for_event(event):
    call("zeEventHostSynchronize", event, FOREVER)


@functools.cache
def profiler():
    return c.CDLL(os.environ["SIM_PTI_PROFILER"])


load_profiler = profiler


def start_profiler():
    profiler().start_profiler()


def stop_profiler():
    """Returns how many kernels it saw."""
    return profiler().stop_profiler()
