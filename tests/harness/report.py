"""What `report` says, and the same figures as Perfetto works them out."""

import json
import pathlib


def report(lab, *arguments):
    """With nothing on the PATH, since it must need no other program."""
    return json.loads(lab.gpufetto("report", "--json", *arguments, env={"PATH": ""}).stdout)


def line_at(source):
    """Returns the text of a line that a report points to."""
    return pathlib.Path(source["file"]).read_text().splitlines()[source["line"] - 1]


def comment_at(source, marker="# "):
    return line_at(source).partition(marker)[2]


def causes(lane):
    times = [row["ns"] for row in lane["idle"]]
    assert sum(times) == lane["idle_ns"] and times == sorted(times, reverse=True)
    return {row["cause"]: row["ns"] for row in lane["idle"]}


def kinds(rows):
    return [row["kind"] for row in rows]


def named(rows, name):
    (row,) = [row for row in rows if row["name"] == name]
    return row


def assert_perfetto_agrees(lab, path, tolerating=frozenset()):
    """sql/gpufetto.sql shares no code with the analysis, and must give the same nanoseconds."""
    ours, trace = report(lab, path, "--top", "100000"), lab.load(path, tolerating=tolerating)
    idle = trace.tuples("""
        SELECT gpu, pid, stream, cause, sum(dur) AS ns
        FROM gpufetto_idle LEFT JOIN process USING (upid) GROUP BY 1, 2, 3, 4""")
    assert idle and set(idle) == {
        (lane["gpu"], lane.get("pid"), lane.get("stream"), *cause)
        for lane in ours["gpus"] + ours["streams"]
        for cause in causes(lane).items()
    }
    for key, fields, sql in [
        (
            "kernels",
            "name count total_ns",
            """name, count() AS n, sum(dur) AS ns FROM gpufetto_work
            WHERE kind = 'kernel' GROUP BY 1""",
        ),
        (
            "copies",
            "direction bytes total_ns",
            """direction, sum(bytes) AS size, sum(dur) AS ns FROM gpufetto_work
            WHERE kind = 'copy' GROUP BY 1""",
        ),
        ("communication", "gpu total_ns overlapped_ns", "* FROM gpufetto_communication"),
        (
            "wakers",
            "gpu tid ns",
            """gpu, tid, sum(dur) AS ns FROM gpufetto_idle JOIN thread ON utid = waker_utid
            GROUP BY 1, 2""",
        ),
    ]:
        rows = {tuple(row[field] for field in fields.split()) for row in ours[key]}
        assert rows == set(trace.tuples(f"SELECT {sql}")), key
    waits = trace.tuples("""
        SELECT operation, communicator, bytes, count() AS n, sum(wait_dur) AS ns
        FROM gpufetto_collective WHERE wait_dur IS NOT NULL GROUP BY 1, 2, 3""")
    fields = ["operation", "communicator", "bytes", "paired", "wait_ns"]
    paired = [row for row in ours["collectives"] if row["paired"]]
    assert set(waits) == {tuple(row[field] for field in fields) for row in paired}
    return ours, trace
