"""Launches kernels, and prints for each the stack that Python itself has there."""

import ctypes
import json
import os
import sys

import cuda

made = cuda.prepare("cudaLaunchKernel_v7000", works=[cuda.work(duration=1)])


def own_stack():
    frame, frames = sys._getframe(1), []
    while frame:
        name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        frames.append([frame.f_code.co_filename, name, frame.f_lineno])
        frame = frame.f_back
    return frames[::-1]


# The defaults still work at shutdown, when a module's globals may be gone. ctypes lets go of the
# GIL for the launch, as PyTorch does.
def probe(launch=cuda.driver.sim_call, call=ctypes.byref(made), uses=(own_stack, json.dumps)):  # noqa: B008
    frames = (launch(call), uses[0]())[1]
    say(uses[1](frames))


def say(text, descriptor=os.open("stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND), write=os.write):  # noqa: B008
    write(descriptor, f"{text}\n".encode())
