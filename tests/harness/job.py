"""Kineto files of made-up jobs, for tests that load them in Perfetto or in a browser.

Times are in microseconds. Tests of the analysis alone use the builder in tests/reading/support.
"""

import collections
import contextlib
import itertools
import json

CALL, LATENCY, STREAM = 4, 6, 7


class Job:
    """One process, whose one stream runs its work in order as soon as it is launched."""

    def __init__(self, rank=0):
        self.rank, self.pid = rank, 100 + rank
        self.now, self.clock_error, self.host_name = 1000, 0, None
        self.free_at = 0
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

    def launch(self, name, length, **args):
        start = self.next_start()
        self.free_at = start + length
        args |= {
            "device": self.rank,
            "stream": STREAM,
            "correlation": self.call("cudaLaunchKernel"),
        }
        self.event("kernel", name, start, length, self.rank, STREAM, **args)

    def next_start(self):
        return max(self.now + LATENCY, self.free_at)

    def sync(self):
        done = max(self.now, self.free_at)
        self.call("cudaDeviceSynchronize", done + CALL - self.now)

    @contextlib.contextmanager
    def range(self, name, category="user_annotation", **args):
        start = self.now
        self.host(1)
        yield
        self.host(1)
        self.event(category, name, start, self.now - start, self.pid, self.pid, **args)

    def steps(self, body, count=12):
        """Calls `body` with this job and each step's number."""
        for step in range(count):
            with self.range(f"ProfilerStep#{step}"):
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

    def __init__(self, size):
        self.jobs = [Job(rank) for rank in range(size)]
        self.counts = collections.Counter()

    def collective(self, name="allreduce", floats=250_000, transfer=100, ranks=None):
        ranks = list(ranks or range(len(self.jobs)))
        group = str(len(ranks))
        args = {"Collective name": name, "dtype": "Float", "Group size": len(ranks)}
        args |= {"In msg nelems": floats, "Out msg nelems": floats}
        args |= {"Process Group Name": group, "Process Group Ranks": str(ranks)}
        args |= {"Seq": self.counts[str(ranks)]}
        self.counts[str(ranks)] += 1
        jobs = [self.jobs[rank] for rank in ranks]
        starts = [job.next_start() for job in jobs]
        for job, start in zip(jobs, starts, strict=True):
            length = max(starts) + transfer - start
            job.launch("ncclDevKernel_Generic", length, **args)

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
