"""Solves the heat equation with CuPy, and compresses a snapshot on the host every 100 steps."""

import io
import json
import statistics
import time

import cupy
import numpy

field = cupy.random.rand(6144, 6144, dtype=cupy.float32)
steps, snapshots = [], []
for step in range(1, 601):
    start = time.perf_counter()
    neighbours = field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2]
    field[1:-1, 1:-1] += 0.2 * (neighbours - 4 * field[1:-1, 1:-1])
    if float(field.max()) > 2:
        raise SystemExit("The solution has diverged.")
    steps.append(time.perf_counter() - start)
    if step % 100 == 0:
        start = time.perf_counter()
        numpy.savez_compressed(io.BytesIO(), field[::4, ::4].get())
        snapshots.append(time.perf_counter() - start)
print(json.dumps({"steps": step, "step": statistics.median(steps), "snapshots": sum(snapshots)}))
