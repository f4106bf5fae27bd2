"""The program's side of cupti_pm_sampling.c: it launches kernels and reports their metrics."""

import collections
import fcntl
import json
import os
import pathlib
import struct

import cuda

# The last three fields are percentages of the GPU's peaks.
Kernel = collections.namedtuple("Kernel", "name duration tensor dram issue")
KERNELS = [
    Kernel(name, micros * cuda.US, *metrics)
    for name, (micros, *metrics) in json.loads(os.environ["KERNELS"]).items()
]
STREAM = 7
# This mirrors `struct kernel_run`.
KERNEL_RUN = struct.Struct("QQddd")
RUNS_PATH = pathlib.Path(os.environ["SIM_PM_WORK"])


def reads():
    """Returns how often `record` has read the samples."""
    path = pathlib.Path(os.environ["SIM_PM_LOG"])
    return len(path.read_text().splitlines()) if path.exists() else 0


def wait_for_reads(count):
    before = reads()
    cuda.wait_for(lambda: reads() >= before + count, "reads of the samples")


def start_sampling(read_count=1):
    """Uses the GPU, which makes `record` sample it, and waits until samples have been read."""
    cuda.launch()
    wait_for_reads(read_count)


def sample_steady_gpu(metrics=(94, 24, 12), read_count=1):
    """Has a GPU sampled whose tensor, DRAM and issue percentages never change."""
    RUNS_PATH.write_bytes(KERNEL_RUN.pack(0, 1 << 63, *metrics))
    start_sampling(read_count)


def write_runs(runs, kernels):
    """Writes the times and metrics of `kernels`, which were just queued with no gap between."""
    start = cuda.free_at[STREAM] - sum(kernel.duration for kernel in kernels)
    for _, duration, *metrics in kernels:
        runs.write(KERNEL_RUN.pack(start, start + duration, *metrics))
        start += duration


def launch_each(runs, kernels):
    for kernel in kernels:
        cuda.launch(kernel.name, stream=STREAM, duration=kernel.duration)
        write_runs(runs, [kernel])


def launch_as_graph(runs, kernels):
    nodes = [
        cuda.work(it.name, STREAM, it.duration, graph=1, node=node, follows_previous=node > 0)
        for node, it in enumerate(kernels)
    ]
    cuda.launch_graph(nodes, STREAM)
    write_runs(runs, kernels)


def launch_beside_another_process(runs, kernels):
    """Launches `kernels`. A kernel that only the counters see then runs after them."""
    launch_each(runs, kernels)
    theirs = Kernel("theirs", 2 * cuda.MS, 50, 50, 50)
    cuda.free_at[STREAM] = max(cuda.free_at[STREAM], cuda.now()) + theirs.duration
    write_runs(runs, [theirs])


def run(launch_step=launch_each, steps=750):
    """Runs steps that each launch `KERNELS` and wait for them."""
    start_sampling()
    for _ in range(steps):
        with RUNS_PATH.open("ab") as runs:
            fcntl.flock(runs, fcntl.LOCK_EX)
            launch_step(runs, KERNELS)
        cuda.sync()
