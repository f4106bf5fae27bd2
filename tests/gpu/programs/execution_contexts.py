"""execution_contexts.py LIBCUDART: one execution context waits for another, and the host for it.

Those calls came with CUDA 13.1. This loads the runtime itself, so that nvcc may be older.
"""

import ctypes as c
import sys

runtime = c.CDLL(sys.argv[1])
# These are cudaDevResourceTypeSm, cudaStreamNonBlocking and cudaMemcpyDeviceToDevice.
MULTIPROCESSORS, NON_BLOCKING, ON_THE_GPU = 1, 1, 3
SIZE = c.c_size_t(1 << 30)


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


source, target = made_by("cudaMalloc", SIZE), made_by("cudaMalloc", SIZE)
first, second, event = green_context(), green_context(), made_by("cudaEventCreate")
filling, copying = [
    made_by("cudaExecutionCtxStreamCreate", it, NON_BLOCKING, 0) for it in [first, second]
]
for _ in range(200):
    call("cudaMemsetAsync", source, 1, SIZE, filling)
call("cudaExecutionCtxRecordEvent", first, event)
call("cudaExecutionCtxWaitEvent", second, event)
call("cudaMemcpyAsync", target, source, SIZE, ON_THE_GPU, copying)
call("cudaExecutionCtxSynchronize", second)
