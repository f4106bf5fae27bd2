"""Kineto files of made-up jobs, whose every time is known. Times are in microseconds."""

import collections
import contextlib
import itertools
import json

CALL, LATENCY = 4, 6


class Job:
    """One process, whose streams run their work in order as soon as it is launched."""

    def __init__(self, rank=0):
        self.rank, self.pid = rank, 100 + rank
        self.now = 1000
        self.free_at = collections.defaultdict(int)
        self.events, self.numbers = [], itertools.count(1)

    def event(self, category, name, start, length, pid, tid, **args):
        times = {"ts": start, "dur": length}
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "args": args} | times
        )

    def host(self, length):
        self.now += length

    def call(self, name, length=CALL):
        number, place = next(self.numbers), (self.pid, self.pid)
        self.event("cuda_runtime", name, self.now, length, *place, correlation=number)
        self.now += length
        return number

    def work(self, category, name, length, stream, call, blocks=False, **args):
        start = max(self.now + LATENCY, self.free_at[stream])
        self.free_at[stream] = start + length
        number = self.call(call, start + length + 1 - self.now if blocks else CALL)
        args |= {"device": self.rank, "stream": stream, "correlation": number}
        self.event(category, name, start, length, self.rank, stream, **args)

    def launch(self, name="gemm", length=1000, stream=7):
        self.work("kernel", name, length, stream, "cudaLaunchKernel")

    def copy(self, name, length, size, stream=7):
        blocks = "Pageable" in name
        self.work("gpu_memcpy", name, length, stream, "cudaMemcpyAsync", blocks, bytes=size)

    def sync(self):
        done = max(self.now, *self.free_at.values())
        self.call("cudaDeviceSynchronize", done + CALL - self.now)

    @contextlib.contextmanager
    def range(self, name, category="user_annotation", **args):
        start = self.now
        self.host(1)
        yield
        self.host(1)
        self.event(category, name, start, self.now - start, self.pid, self.pid, **args)

    def python(self, name):
        return self.range(name, "python_function")

    def steps(self, body, count=12, name="ProfilerStep#{}"):
        """Calls `body` with this job and each step's number."""
        for step in range(count):
            with self.range(name.format(step)) if name else contextlib.nullcontext():
                body(self, step)
        return self

    def save(self, path):
        header = {"distributedInfo": {"rank": self.rank}, "baseTimeNanoseconds": 10**18}
        path.write_text(json.dumps(header | {"traceEvents": self.events}))
        return path


def compute(job, _step=None):
    """10 ms of kernels, launched in no time."""
    job.launch("embed", 1000)
    for _ in range(4):
        job.launch("gemm", 2000)
    job.launch("update", 1000)
