#!/usr/bin/env python3
"""What a call into NCCL takes on the host: run it alone, and under `gpufetto run`.

An all-reduce in place on one rank launches nothing, so all that the two differ by is our counting.
"""

import ctypes
import time

import torch

CALLS, ROUNDS = 20_000, 50
FLOAT32, SUM = 7, 0


def main() -> None:
    buffer = ctypes.c_void_p(torch.ones(1, device="cuda").data_ptr())
    nccl, communicator = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
    assert nccl.ncclCommInitAll(ctypes.byref(communicator), 1, None) == 0
    arguments = (buffer, buffer, ctypes.c_size_t(1), FLOAT32, SUM, communicator, None)

    def one_round() -> float:
        began = time.perf_counter_ns()
        for _ in range(CALLS):
            nccl.ncclAllReduce(*arguments)
        return (time.perf_counter_ns() - began) / CALLS

    assert nccl.ncclAllReduce(*arguments) == 0
    print(f"{min(one_round() for _ in range(ROUNDS)):.0f} ns a call")


if __name__ == "__main__":
    main()
