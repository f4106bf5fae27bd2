"""execution_contexts.py LIBCUDART: one execution context waits for another, and the host for it.

Those calls came with CUDA 13.1, which is newer than the runtime that PyTorch brings.
"""

import ctypes as c
import sys

import torch

runtime = c.CDLL(sys.argv[1])
MULTIPROCESSORS = 1


def call(name, *arguments):
    status = getattr(runtime, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def made_by(name, *arguments):
    handle = c.c_void_p()
    call(name, c.byref(handle), *arguments)
    return handle


def green_context():
    resource = c.create_string_buffer(4096)
    call("cudaDeviceGetDevResource", 0, resource, MULTIPROCESSORS)
    return made_by("cudaGreenCtxCreate", made_by("cudaDevResourceGenerateDesc", resource, 1), 0, 0)


def on_a_stream_of(context):
    stream = made_by("cudaExecutionCtxStreamCreate", context, 1, 0)
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.value))


values = torch.ones(8, device="cuda").neg_()
torch.cuda._sleep(1), torch.cuda.synchronize()
first, second, event = green_context(), green_context(), made_by("cudaEventCreate")
spinning, negating = on_a_stream_of(first), on_a_stream_of(second)
with spinning:
    torch.cuda._sleep(400_000_000)
call("cudaExecutionCtxRecordEvent", first, event)
call("cudaExecutionCtxWaitEvent", second, event)
with negating:
    values.neg_()
call("cudaExecutionCtxSynchronize", second)
