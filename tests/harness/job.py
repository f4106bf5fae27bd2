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
        self.now, self.clock_error, self.host_name = 1000, 0, None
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
        header = {
            "distributedInfo": {"rank": self.rank},
            "baseTimeNanoseconds": 10**18 + self.clock_error * 1000,
        }
        header |= {"host_name": self.host_name} if self.host_name else {}
        path.write_text(json.dumps(header | {"traceEvents": self.events}))
        return path


def compute(job, _step=None):
    """10 ms of kernels, launched in no time."""
    job.launch("embed", 1000)
    for _ in range(4):
        job.launch("gemm", 2000)
    job.launch("update", 1000)


class Cluster:
    """Ranks whose collectives, on their one stream, end together."""

    def __init__(self, size, numbered=True):
        self.jobs = [Job(rank) for rank in range(size)]
        self.numbered, self.counts = numbered, collections.Counter()

    def collective(self, name="allreduce", floats=250_000, transfer=100, ranks=None, absent=()):
        ranks = list(ranks or range(len(self.jobs)))
        group = str(len(ranks))
        args = {"Collective name": name, "dtype": "Float", "Group size": len(ranks)}
        args |= {"In msg nelems": floats, "Out msg nelems": floats}
        args |= {"Process Group Name": group, "Process Group Ranks": str(ranks)}
        args |= {"Seq": self.counts[str(ranks)]} if self.numbered else {}
        self.counts[str(ranks)] += 1
        jobs = [self.jobs[rank] for rank in ranks if rank not in absent]
        starts = [max(job.now + LATENCY, job.free_at[7]) for job in jobs]
        for job, start in zip(jobs, starts, strict=True):
            length = max(starts) + transfer - start
            job.work("kernel", "ncclDevKernel_Generic", length, 7, "cudaLaunchKernel", **args)

    def steps(self, body, count=12, communicate=None):
        """In each step, `body` gets each job and the step's number. Then they communicate."""
        for step in range(count):
            with contextlib.ExitStack() as ranges:
                for job in self.jobs:
                    ranges.enter_context(job.range(f"ProfilerStep#{step}"))
                    body(job, step)
                communicate(self) if communicate else self.collective()
                for job in self.jobs:
                    job.sync()
        return self

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        for job in self.jobs:
            job.save(folder / f"rank{job.rank}.json")
        return folder
