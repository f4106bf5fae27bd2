"""A real CPU build of PyTorch, whose products of doubles launch kernels on the stand-in GPU."""

import _thread
import ctypes
import os
import threading

import cuda

blas = ctypes.CDLL(str(cuda.BUILD / "libsim_blas.so"), ctypes.RTLD_GLOBAL)
product = cuda.prepare("cudaLaunchKernel_v7000", works=[cuda.work("gemm", duration=cuda.US)])
ctypes.c_void_p.in_dll(blas, "sim_product").value = ctypes.addressof(product)

# Only now, so that it finds the product above.
import torch  # noqa: E402

torch.set_default_dtype(torch.float64)
torch.set_num_threads(1)


def backward_on_a_thread(loss):
    """As autograd does for a GPU's tensors: on a thread that has no Python frames."""
    run = torch.autograd.Variable._execution_engine.run_backward
    arguments = ((loss,), (torch.ones(()),), False, False, ())
    tasks = []
    loss.register_hook(lambda _: tasks.append(f"/proc/self/task/{threading.get_native_id()}"))
    _thread.start_new_thread(run, arguments, {"allow_unreachable": True, "accumulate_grad": True})
    cuda.wait_for(lambda: tasks and not os.path.exists(tasks[0]), "the backward pass")


def is_observed():
    return bool(ctypes.CDLL("libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv() & 1)
