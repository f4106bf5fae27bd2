"""What `report` says, and the same figures as Perfetto works them out."""

import json

import pytest

from . import ROOT

DATA = ROOT / "tests/data"


def report(lab, *arguments):
    """With nothing on the PATH, since it must need no other program."""
    bare = {"PATH": "", "TRACE_PROCESSOR": ""}
    return json.loads(lab.gpufetto("report", "--json", *arguments, env=bare).stdout)


def causes(lane):
    times = [row["ns"] for row in lane["idle"]]
    assert sum(times) == lane["idle_ns"] and times == sorted(times, reverse=True)
    return {row["cause"]: row["ns"] for row in lane["idle"]}


def kinds(rows):
    return [row["kind"] for row in rows]


def named(rows, name):
    (row,) = [row for row in rows if row["name"] == name]
    return row


def assert_perfetto_agrees(lab, path):
    """sql/gpufetto.sql shares no code with the analysis, and must give the same nanoseconds."""
    ours, trace = report(lab, path, "--top", "100000"), lab.load(path, clean=False)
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


# The faults of tests/gpu/programs/culprits.py, with the kind and some words of their findings.
CULPRITS = {
    "loader": ("input_stall", "for its input"),
    "loader-system": ("input_stall", "for the thread pt_data_pin (the DataLoader)"),
    "item": ("synchronization", "after synchronizations"),
    "pageable": ("pageable_copy", "pageable host memory"),
}


def assert_culprit_is_named(lab, folder, name):
    """`step_ns.json` has the step times that the program itself measured."""
    step_ns = json.loads((folder / "step_ns.json").read_text())
    result = report(lab, folder / f"{name}.pftrace")
    assert result["warnings"] == []
    assert result["steps"][0]["median_ns"] == pytest.approx(step_ns[name], rel=0.03)
    if name == "healthy":
        # Its matrix products really do run into the power limit.
        assert [it for it in result["findings"] if "its power limit" not in it["summary"]] == []
        return
    first, (kind, words) = result["findings"][0], CULPRITS[name]
    assert first["kind"] == kind and words in first["summary"]
    assert first["cost_ns"] == pytest.approx(step_ns[name] - step_ns["healthy"], rel=0.1)
