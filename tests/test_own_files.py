"""Our own traces as inputs of `convert` and `report`: whole, and cut short."""

import gzip
import re

import pytest
from harness import MS
from harness.job import Job, compute
from harness.report import kinds, report
from harness.trace import LOSSES

SCENE = """
    init(); nvtx().push(b"step")
    launch("first", stream=1, duration=20 * MS); record(5, stream=1); wait(2, 5)
    copy(64, stream=2); launch("second", stream=2); sync(); nvtx().pop()
    time.sleep(0.3); launch("late", stream=1); sync()"""


def work(trace):
    start = trace.work()[0].ts
    return [
        (w.name, w.ts - start, w.dur, w.stream, w.bytes, w.range_name, w.launch_ts - start)
        for w in trace.work()
    ]


def kernels(result):
    return sum(row["count"] for row in result["kernels"])


def test_a_trace_goes_through_the_other_layout_unchanged(each):
    recorded = each.record(SCENE)
    other = "gpu" if each.layout == "track-event" else "track-event"
    each.gpufetto("convert", each.output, "-o", "other.pftrace", "--layout", other)
    each.gpufetto(
        "convert", "other.pftrace", "-o", "back.pftrace", "--layout", each.layout or "gpu"
    )
    back = each.load(each.folder / "back.pftrace")
    assert (work(back), back.arrows()) == (work(recorded), recorded.arrows())
    assert back.totals() == recorded.totals() and len(back.slices("step")) == 3
    assert report(each, "other.pftrace")["streams"] == report(each, each.output)["streams"]


def test_from_and_to_cut_our_own_files(lab):
    lab.record(SCENE)
    for flag, names in [("--from", ["late"]), ("--to", ["first", "second"])]:
        at = report(lab, lab.output)["gaps"][0]["at_ns"] + 100 * MS
        lab.gpufetto("convert", lab.output, "-o", "cut.pftrace", flag, f"{at}ns")
        kept = lab.load(lab.folder / "cut.pftrace").work("kind = 'kernel'")
        assert [item.name for item in kept] == names


@pytest.mark.parametrize("flags", [[], ["--no-compress"]])
def test_a_cut_trace_gives_what_is_whole_and_a_warning(lab, flags):
    # These 30,000 kernels take several compressed packets.
    source = Job().steps(compute, 5000).save(lab.folder / "job.json")
    lab.gpufetto("convert", source, "-o", lab.output, *flags)
    whole = lab.output.read_bytes()
    head = whole[: len(whole) * 2 // 3]
    lab.output.write_bytes(head)
    in_perfetto = lab.load().count()
    for cut in [head, head + bytes(1 << 20), gzip.compress(head)]:
        lab.output.write_bytes(cut)
        result = report(lab, lab.output)
        assert kinds(result["warnings"])[0] == "input"
        assert re.search("cut short", result["warnings"][0]["message"])
        assert 10_000 < kernels(result) < 30_000
        assert abs(kernels(result) - in_perfetto) <= 1
        assert "cut short" in lab.gpufetto("convert", lab.output, "-o", "mended.pftrace").stderr


def test_losses_are_a_warning(lab):
    lab.record("init(); launch(); launch(at=(0, 0)); sync()", tolerating=LOSSES)
    (warning,) = report(lab, lab.output)["warnings"]
    assert warning["kind"] == "losses" and "1 records LOST" in warning["message"]
