"""Our own traces as inputs of `convert` and `report`: whole, cut and damaged."""

import gzip
import re

import pytest
from harness import MS
from harness.job import Job, compute
from harness.report import DATA, kinds, report

FORMAT_1 = DATA / "format-1.pftrace"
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


@pytest.fixture
def long_file(lab):
    """Makes a trace of 30,000 kernels, which takes several compressed packets."""

    def make(*flags):
        source = Job().steps(compute, 5000).save(lab.folder / "job.json")
        lab.gpufetto("convert", source, "-o", lab.output, *flags)
        return lab.output.read_bytes()

    return make


def kernels(result):
    return sum(row["count"] for row in result["kernels"])


def test_a_trace_goes_through_the_other_layout_unchanged(each):
    recorded = each.record(SCENE)
    other = "gpu" if each.layout == "track-event" else "track-event"
    each.gpufetto("convert", each.output, "-o", "other.pftrace", "--layout", other)
    each.gpufetto("convert", "other.pftrace", "-o", "back.pftrace", "--layout", each.layout)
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


def test_format_1_opens_whole(each):
    old = each.load(FORMAT_1)
    each.gpufetto("convert", FORMAT_1, "-o", each.output, "--layout", each.layout)
    new = each.load()
    assert (work(new), new.arrows()) == (work(old), old.arrows())
    for before, after in zip(old.work(), new.work(), strict=True):
        ours = {key for key in old.args(before) if not key.startswith("legacy_event.")}
        assert ours and ours <= new.args(after).keys()
    assert kernels(report(each, FORMAT_1, "--top", "100")) == old.count("kind = 'kernel'")


@pytest.mark.parametrize("flags", [[], ["--no-compress"]])
def test_a_cut_trace_gives_what_is_whole_and_a_warning(lab, long_file, flags):
    whole = long_file(*flags)
    head = whole[: len(whole) * 2 // 3]
    lab.output.write_bytes(head)
    in_perfetto = lab.load(clean=False).count() if lab.layout == "gpu" else None
    for cut in [head, head + bytes(1 << 20), gzip.compress(head)]:
        lab.output.write_bytes(cut)
        result = report(lab, lab.output)
        assert kinds(result["warnings"])[0] == "input"
        assert re.search("cut short", result["warnings"][0]["message"])
        assert 10_000 < kernels(result) < 30_000
        assert in_perfetto is None or abs(kernels(result) - in_perfetto) <= 1
        assert "cut short" in lab.gpufetto("convert", lab.output, "-o", "mended.pftrace").stderr


def test_damage_is_an_error_with_its_place(lab, long_file):
    whole = long_file()
    middle = len(whole) // 2
    for data, cause, place in [
        (whole[:middle] + b"\xff" * 8 + whole[middle + 8 :], "data is corrupt", range(1, middle)),
        (whole + b"junk", "does not start as a packet", [len(whole)]),
        (whole + b"\x0a\xff\xff\xff\x7f!", "over 64 MiB", [len(whole)]),
    ]:
        lab.output.write_bytes(data)
        said = lab.gpufetto("report", lab.output, status=1).stderr
        assert lab.output.name in said and cause in said
        assert int(re.search(r"at byte (\d+)", said)[1]) in place


def test_losses_are_a_warning(lab):
    lab.record("init(); launch(); launch(at=(0, 0)); sync()", clean=False)
    (warning,) = report(lab, lab.output)["warnings"]
    assert warning["kind"] == "losses" and "1 records LOST" in warning["message"]
