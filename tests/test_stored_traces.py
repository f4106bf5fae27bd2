"""What Perfetto sees in the traces of earlier releases, as they are and converted."""

import json

import pytest
from harness import DATA, MS, shared
from harness.report import assert_perfetto_agrees, causes, named, report

pytestmark = pytest.mark.no_standins


def assert_opens_whole(lab, path, has_every_range=True):
    """Perfetto, `report` and `convert` must all find the same work in it."""

    def work_and_arrows(trace):
        start = "min(ts) OVER ()"
        columns = f"name, ts - {start} AS at, dur, stream, bytes, launch_ts - {start} AS launched"
        return trace.tuples(f"SELECT {columns} FROM gpufetto_work ORDER BY 2, 4"), trace.arrows()

    stored = lab.load(path)
    before = work_and_arrows(stored)
    lab.gpufetto("convert", path, "-o", lab.output, "--layout", lab.layout or "gpu")
    ours, trace = assert_perfetto_agrees(lab, lab.output)
    assert work_and_arrows(trace) == before and before[0]
    assert ours["gpus"] == report(lab, path)["gpus"]
    if has_every_range:
        by_range = "SELECT range_name, sum(dur) AS ns FROM gpufetto_work WHERE range_name NOT NULL"
        operators = {row["name"]: row["gpu_ns"] for row in ours["operators"]}
        assert dict(trace.tuples(f"{by_range} GROUP BY 1")) == operators


@pytest.mark.parametrize(
    "name", sorted(str(path.relative_to(DATA)) for path in DATA.glob("format-*/*.pftrace"))
)
def test_a_stored_trace_opens_whole(lab, name):
    assert_opens_whole(lab, DATA / name)


def test_converting_format_1_keeps_ranges_and_args(each):
    def details(trace):
        return [(item.range_name, trace.args(item).keys()) for item in trace.work()]

    path = DATA / "format-1/demo-track-event.pftrace"
    before = details(each.load(path))
    assert_opens_whole(each, path)
    for (old_range, old_keys), (new_range, new_keys) in zip(
        before, details(each.load()), strict=True
    ):
        ours = {key for key in old_keys if not key.startswith("legacy_event.")}
        assert old_range == new_range and ours and ours <= new_keys


def test_the_larger_traces_of_format_1_keep_their_known_answers(lab):
    def without_causes(rows):
        return sorted(json.dumps(row | {"idle": None}, sort_keys=True) for row in rows)

    def checked_report(name):
        assert_opens_whole(lab, shared(f"released/{name}.pftrace"))
        now = report(lab, shared(f"released/{name}.pftrace"))
        for key, rows in json.loads(shared(f"released/{name}.json").read_text()).items():
            assert without_causes(now[key]) == without_causes(rows), key
        return now

    # An operator's numbered names are one.
    result = checked_report("generate-operators")
    assert named(result["operators"], "aten::mm")["count"] > 100
    assert not [row for row in result["ranges"] if "op_id" in row["name"]]
    assert named(result["syncs"], "cudaStreamSynchronize")["count"] == 37

    # A wait is followed through a copy.
    lanes = [lane for lane in checked_report("ddp-two-ranks")["streams"] if lane["stream"] == 7]
    (lane,) = [lane for lane in lanes if lane["idle_ns"] // MS == 481]
    assert causes(lane)["waiting for another stream"] // MS == 456
    assert causes(lane)["another process had the GPU"] // MS == 24


@pytest.mark.exhaustive
def test_the_larger_traces_of_format_2_open_whole(lab):
    paths = sorted(shared("jobs").glob("*.pftrace"))
    assert paths
    for path in paths:
        # That release wrote no `range` arg on work that came over 5 s late, so SQL sees none.
        assert_opens_whole(lab, path, has_every_range=path.stem != "late-rank")
