"""What test_conformance.py asks of each vendor, on AMD."""

import ctypes as c
import itertools
import os
import time

import hip

PROFILER = hip.FOLDER / os.environ.get("SIM_KINETO", "libtorch_cpu.so")
kernels = itertools.count(1)
kineto = None


def load_profiler():
    """As in `import torch`, this comes after libraries with GPU code and before any HIP call."""
    global kineto
    kineto = c.CDLL(str(PROFILER))


def start():
    hip.call("hipGetDevice")


def launch(name, nanos):
    hip.load(name, first=(kernel := next(kernels)))
    hip.launch(0, kernel=kernel, duration=nanos)


wait = hip.sync


def start_profiler():
    kineto.start_logging()


def stop_profiler():
    # Kineto does not wait for late records (kineto#1564).
    while hip.sdk().sim_in_flight():
        time.sleep(0.002)
    return kineto.stop_logging()
