"""The tracks that `open` and `convert --annotate` add must say what `report --json` says."""

import pytest
from harness import DATA, MS, shared
from harness.report import report
from harness.server import Server
from harness.trace import FTRACE_GAPS

INPUTS = [
    "culprits/item.pftrace",
    "culprits/loader.pftrace",
    "culprits/pageable.pftrace",
    "format-1/generate.pftrace",
    "format-2/decode.pftrace",
    "format-2/killed-in-hang.pftrace",
    "ranks/old-kineto-straggler",
    "ranks/rotating-straggler",
]
SYSTEM_TRACE = DATA / "culprits/loader-system.pftrace"
# These are the words for some kinds of finding in the titles of tracks.
CAUSES = {
    "input_stall": "input",
    "launch_bound": "slow launching",
    "synchronization": "synchronization",
    "pageable_copy": "pageable copy",
    "tracer": "tracer",
}
ARGS = "summary evidence advice source_line kind is_worst number phase step is_slow late_rank"
SLICES = f"""
    SELECT track.name AS track, slice.name, category, ts, dur,
        {", ".join(f"extract_arg(arg_set_id, 'debug.{arg}') AS {arg}" for arg in ARGS.split())}
    FROM slice JOIN track ON track.id = track_id
    WHERE category GLOB 'gpufetto.*' ORDER BY track.name, ts, depth"""
SHARES = """
    SELECT name AS track, ts, lead(ts, 1, ts) OVER (PARTITION BY track_id ORDER BY ts) - ts AS dur,
        value / 100 AS share
    FROM counter JOIN counter_track ON counter_track.id = track_id
    WHERE name GLOB 'Short waits*' ORDER BY name, ts"""


def annotate(lab, *arguments):
    output = lab.folder / f"annotated{next(lab.numbers)}.pftrace"
    lab.gpufetto("convert", *arguments, "--annotate", "-o", output)
    return output


def on_track(rows, title, worker, result):
    suffix = f" (rank {worker['rank']})" if len(result["processes"]) > 1 else ""
    return [row for row in rows if row.track == title + suffix]


def time_waited(slices, shares, stretches):
    """Adds up the long waits and the shares of the short ones, within some steps or phases."""

    def overlap(row):
        ends = ((max(row.ts, it.ts), min(row.ts + row.dur, it.ts + it.dur)) for it in stretches)
        return sum(max(end - start, 0) for start, end in ends)

    return sum(map(overlap, slices)) + sum(row.share * overlap(row) for row in shares if row.share)


def assert_agrees(trace, result):
    slices, shares = trace.rows(SLICES), trace.rows(SHARES)
    for phase in result["phases"]:
        stretches = on_track(slices, "Steps", phase, result)
        assert sum(it.dur for it in stretches if it.phase == phase["phase"]) == phase["total_ns"]
    for worker in result["steps"]:
        steps = [it for it in on_track(slices, "Steps", worker, result) if it.step is not None]
        assert [(it.step, it.dur) for it in steps] == list(enumerate(worker["durations_ns"]))
        slow = {(it.step, it.ts) for it in steps if it.is_slow and it.name.startswith("Slow ")}
        assert slow == {(it["step"], it["ts"]) for it in worker["outliers"]}

    numbered = [*enumerate(result["findings"], 1), *((None, it) for it in result["tracer"])]
    worst = {it.number: it for it in slices if it.category == "gpufetto.finding" and it.is_worst}
    assert len(worst) == len(numbered)
    for number, finding in numbered:
        shown = vars(worst[number]) | {"duration_ns": worst[number].dur}
        for key in ["ts", "duration_ns", "kind", "summary", "evidence", "advice"]:
            assert shown[key] == finding[key], key
        source = finding["source"]
        assert (shown["source_line"] is None) == (source is None)
        assert not source or f":{source['line']} ({source['function']})" in shown["source_line"]
        assert any(it.name == finding["summary"] for it in slices)
        if finding["kind"] in CAUSES:
            assert_cost_agrees(slices, shares, finding, result)
    captions = [it.name for it in slices if it.track == "Findings"]
    assert [it[:12] for it in captions] == ([] if result["findings"] else ["No findings."])
    return slices


def assert_cost_agrees(slices, shares, finding, result):
    stretches = on_track(slices, "Steps", finding, result)
    stretches = [it for it in stretches if it.phase == finding["phase"]]
    long = on_track(slices, "Why the GPU waited", finding, result)
    long = [it for it in long if it.kind == finding["kind"]]
    short = on_track(shares, f"Short waits: {CAUSES[finding['kind']]}", finding, result)
    # A cause whose short waits take under a hundredth of the time has no track for them.
    margin = 2 if short else finding["step_ns"] / 100
    count = len(stretches) if stretches[0].step is not None else 1
    mean = time_waited(long, short, stretches) / count
    assert mean == pytest.approx(finding["cost_ns"], abs=margin)


@pytest.mark.parametrize("name", INPUTS)
def test_an_annotated_trace_agrees_with_its_report(each, name):
    output = annotate(each, DATA / name, *each.layout_flags)
    assert_agrees(each.load(output), report(each, output))


@pytest.mark.parametrize("name", ["culprits/item.pftrace", "ranks/old-kineto-straggler"])
def test_the_served_trace_agrees_with_the_report_on_the_inputs(lab, name):
    assert_agrees(Server(lab, DATA / name).load(), report(lab, DATA / name))


def test_every_idle_nanosecond_of_the_steps_is_a_slice_or_a_share(each):
    each.record("""
        init()
        for step in range(12):
            nvtx().push(b"step")
            storm(200); sync(); time.sleep(0.2 if step == 7 else 0.01); launch(); sync()
            nvtx().pop()""")
    result, trace = report(each, each.output), Server(each, each.output).load()
    slices, shares = assert_agrees(trace, result), trace.rows(SHARES)
    waits = [it for it in slices if it.category == "gpufetto.wait"]
    for phase in [it for it in result["phases"] if it["phase"] in ["steps", "slow_steps"]]:
        steps = [it for it in slices if it.track == "Steps" and it.phase == phase["phase"]]
        assert time_waited(waits, shares, steps) == pytest.approx(phase["idle_ns"], abs=10)
    stall = max(waits, key=lambda it: it.dur)
    assert (stall.name, stall.phase) == ("Host code", "slow_steps") and stall.dur > 150 * MS


def test_a_busy_gpu_gets_no_slice_for_each_tiny_gap(lab):
    trace = lab.load(annotate(lab, DATA / "culprits/healthy.pftrace"))
    waits = [it for it in trace.rows(SLICES) if it.category == "gpufetto.wait"]
    assert len([it for it in waits if it.phase == "steps"]) < trace.count() / 100
    assert trace.rows(SHARES)


def test_the_wait_for_a_late_rank_names_that_rank(each):
    output = annotate(each, DATA / "ranks/old-kineto-straggler", *each.layout_flags)
    result, slices = report(each, output), each.load(output).rows(SLICES)
    (late,) = result["stragglers"]
    (waiter,) = [it for it in result["ranks"] if it["rank"] != late["rank"]]
    waits = on_track(slices, "Why the GPU waited", waiter, result)
    waits = [it for it in waits if it.late_rank is not None]
    assert {(it.name, it.late_rank) for it in waits} == {
        (f"Waiting for rank {late['rank']}", late["rank"])
    }
    assert sum(it.dur for it in waits) == waiter["wait_ns"]


def test_a_real_late_rank_is_not_a_blank_on_the_timeline(lab):
    path = shared("jobs/late-rank.pftrace")
    slices = assert_agrees(Server(lab, path).load(), report(lab, path))
    assert {(it.track, it.name) for it in slices if it.late_rank or it.kind == "host_stall"} >= {
        ("Why the GPU waited (rank 0)", "Waiting for rank 1"),
        ("Why the GPU waited (rank 1)", "Host code"),
    }


@pytest.mark.parametrize("path", [DATA / "culprits/item.pftrace", SYSTEM_TRACE])
def test_annotating_changes_no_report_and_a_second_time_adds_nothing(lab, path):
    once = annotate(lab, path)
    twice = annotate(lab, once)
    assert report(lab, path) == report(lab, once) == report(lab, twice)
    counts = "SELECT (SELECT count() FROM slice) AS a, (SELECT count() FROM counter) AS b"
    traces = [lab.load(it, tolerating=FTRACE_GAPS) for it in [once, twice]]
    traces.append(Server(lab, twice).load(tolerating=FTRACE_GAPS))
    first, *others = [(it.tuples(SLICES), it.tuples(SHARES), it.tuples(counts)) for it in traces]
    assert first[0] and others == [first, first]

    plain = lab.folder / "plain.pftrace"
    lab.gpufetto("convert", once, "-o", plain)
    assert lab.load(plain, tolerating=FTRACE_GAPS).rows(SLICES) == []


def test_a_system_trace_keeps_its_scheduling(lab):
    switches = "SELECT count() FROM sched"
    expected = lab.load(SYSTEM_TRACE, tolerating=FTRACE_GAPS).value(switches)
    annotated = lab.load(annotate(lab, SYSTEM_TRACE), tolerating=FTRACE_GAPS)
    for trace in [annotated, Server(lab, SYSTEM_TRACE).load(tolerating=FTRACE_GAPS)]:
        assert trace.value(switches) == expected > 0
        assert_agrees(trace, report(lab, SYSTEM_TRACE))


def test_perfetto_discards_none_of_the_overlay_of_a_long_trace(lab):
    lab.start_traced()
    program = lab.dormant("init()")
    lab.wait_for_producers()
    often = "write_into_file: true file_write_period_ms: 100 flush_period_ms: 100"
    session = lab.session(lab.config(more=often))
    for _ in range(6):
        program.do("nvtx().push(b'step'), launch(), sync(), time.sleep(0.25), nvtx().pop()")
    path = session.stop().path
    # The steps' own ranges are written late, so the original may lose some of those as well.
    late = {"sorter_push_event_out_of_order", "misplaced_end_event"}
    for trace in [lab.load(annotate(lab, path)), Server(lab, path).load(tolerating=late)]:
        assert_agrees(trace, report(lab, path))


def test_a_folder_with_an_annotated_copy_gives_the_same_report(lab):
    folder = lab.folder / "traces"
    folder.mkdir()
    original = folder / "job.pftrace"
    original.write_bytes((DATA / "culprits/item.pftrace").read_bytes())
    for _ in range(2):
        lab.gpufetto("convert", original, "--annotate", "-o", folder / "shared.pftrace")
    assert report(lab, folder)["findings"] == report(lab, original)["findings"]
