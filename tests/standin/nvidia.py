"""What test_conformance.py asks of each vendor, on NVIDIA."""

import os

import cuda


def load_profiler():
    cuda.cupti()


def start():
    cuda.init(load_cupti="SIM_NO_CUPTI" not in os.environ)


def launch(name, nanos):
    cuda.launch(name, duration=nanos)


wait = cuda.sync


def start_profiler():
    cuda.state().other_records = 0
    cuda.cupti().sim_other_tool(0)


def stop_profiler():
    cuda.cupti().cuptiActivityDisable(cuda.KERNEL)
    cuda.cupti().cuptiActivityFlushAll(1)
    return cuda.state().other_records
