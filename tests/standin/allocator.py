"""PyTorch's real caching allocator, on the stand-in GPU. SIM_ALLOCATOR names its build."""

import ctypes as c
import os

import cuda

MIB, GIB = 1 << 20, 1 << 30
torch = c.CDLL(os.environ["SIM_ALLOCATOR"], os.RTLD_LAZY)
torch.allocate.argtypes, torch.allocate.restype = [c.c_size_t], c.c_void_p
torch.release.argtypes, torch.limit_to.argtypes = [c.c_void_p], [c.c_double]
for statistic in [torch.max_memory_allocated, torch.max_memory_reserved, torch.num_alloc_retries]:
    statistic.restype = c.c_int64


def start():
    cuda.cupti()
    torch.start()


def is_hooked():
    """Whether any pointer in the allocator's library leads into gpufetto's."""
    with open("/proc/self/maps") as file:
        maps = [([int(edge, 16) for edge in it.split()[0].split("-")], it) for it in file]
    ours = [range(*edges) for edges, line in maps if "libgpufetto" in line]
    data = [edges for edges, line in maps if "libc10_cuda" in line and " rw-p " in line]
    words = [(c.c_uint64 * ((end - start) // 8)).from_address(start) for start, end in data]
    return any(word in part for each in words for word in each for part in ours)


def steps(count, microseconds=300):
    """Yields the number of each step, inside a range that also launches a kernel."""
    for number in range(count):
        cuda.nvtx().push(b"step")
        yield number
        cuda.launch(duration=microseconds * cuda.US)
        cuda.sync()
        cuda.nvtx().pop()
