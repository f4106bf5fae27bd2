"""Other tools' files, and what `convert` makes of them."""

import json
import sqlite3

from .report import DATA


def convert(lab, *inputs, flags=(), **options):
    """The trace, or the finished process if it failed. Bytes are put in a file first."""
    paths = []
    for data in inputs:
        paths.append(lab.folder / f"input{len(paths)}.json" if isinstance(data, bytes) else data)
        if isinstance(data, bytes):
            paths[-1].write_bytes(data)
    result = lab.gpufetto(
        "convert", *paths, "-o", lab.output, "--layout", lab.layout, *flags, **options
    )
    trace = lab.load() if result.returncode == 0 else result
    trace.stderr = result.stderr
    return trace


def database(lab, dump, *changes, name="input.sqlite"):
    """A file made from SQL in tests/data, and then changed by more."""
    path = lab.folder / name
    path.unlink(missing_ok=True)
    connection = sqlite3.connect(path)
    connection.executescript(
        ";".join(["PRAGMA synchronous = 0", (DATA / dump).read_text(), *changes])
    )
    connection.close()
    return path


def event(category, name, pid, tid, ts, dur=5, **args):
    return dict(ph="X", cat=category, name=name, pid=pid, tid=tid, ts=ts, dur=dur, args=args)


def launch(name, id, ts, pid=100, gpu=0, delay=10):
    """A call and its kernel."""
    return [
        event("cuda_runtime", "cudaLaunchKernel", pid, pid, ts, correlation=id),
        event("kernel", name, gpu, 7, ts + delay, 20, device=gpu, stream=7, correlation=id),
    ]


def arrow(category, id, source, target):
    """The two events of a file's own arrow."""
    return [
        dict(
            ph=phase, cat=category, name=category, id=id, pid=at["pid"], tid=at["tid"], ts=at["ts"]
        )
        for phase, at in [("s", source), ("f", target)]
    ]


def kineto(events, **metadata):
    base = {"baseTimeNanoseconds": 1_700_000_000_000_000_000}
    return json.dumps(base | metadata | {"traceEvents": events}).encode()


def launches(trace):
    """Each work's name, with its process's pid and when it was launched, in µs of the file."""
    return sorted(
        trace.tuples("""
            SELECT w.name, pid, launch_ts % 1000000000000 / 1000 AS us FROM gpufetto_work w
            JOIN process USING (upid) JOIN thread ON utid = launch_utid AND thread.upid = w.upid""")
    )
