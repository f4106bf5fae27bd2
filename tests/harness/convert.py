"""Other tools' files, and what `convert` makes of them."""

import collections
import gzip
import json
import sqlite3
from decimal import Decimal

from . import DATA, US
from .report import assert_perfetto_agrees, report


def convert(lab, *inputs, flags=()):
    """Returns the trace, with the command's `stderr`. Bytes are put in a file first."""
    paths = []
    for data in inputs:
        paths.append(lab.folder / f"input{len(paths)}.json" if isinstance(data, bytes) else data)
        if isinstance(data, bytes):
            paths[-1].write_bytes(data)
    result = lab.gpufetto("convert", *paths, "-o", lab.output, *lab.layout_flags, *flags)
    trace = lab.load()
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


def events_in(path):
    return json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"]


def relative_work(trace):
    return trace.tuples("""
        SELECT name, kind, ts - min(ts) OVER () AS at, dur, gpu, stream, range_name, bytes,
            ts - launch_ts AS delay
        FROM gpufetto_work ORDER BY ts, gpu""")


def assert_jaxs_files_agree(lab, exported, plane, work_count):
    """Both the JSON and the XPlane must give all the work and links that the JSON has."""
    linked = [e for e in events_in(exported) if "correlation_id" in e.get("args", {})]
    calls = {e["args"]["correlation_id"]: e["ts"] for e in linked if e["pid"] == 701}
    expected = collections.Counter(
        (
            e["name"],
            round(e["dur"] * US),
            e["pid"] - 1,
            round((e["ts"] - calls[id]) * US)
            if (id := e["args"]["correlation_id"]) in calls
            else None,
        )
        for e in linked
        if e["pid"] != 701
    )
    work = relative_work(convert(lab, exported))
    assert collections.Counter((it[0], it[3], it[4], it[8]) for it in work) == expected
    assert len(work) == work_count
    assert relative_work(convert(lab, plane)) == work
    assert assert_perfetto_agrees(lab, lab.output)[0] == report(lab, plane, "--top", "100000")
