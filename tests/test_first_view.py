"""Where `gpufetto open` lands: the time, the pinned rows, and the window of a large trace."""

import re
import shlex

from google.protobuf.unknown_fields import UnknownFieldSet
from harness import DATA, GPUFETTO
from harness.lab import finish
from harness.report import report
from harness.server import Server
from harness.trace import FTRACE_GAPS
from harness.upstream import packets

HEALTHY = DATA / "culprits/healthy.pftrace"
STRAY_READ = DATA / "culprits/item.pftrace"
STRAGGLER = DATA / "ranks/old-kineto-straggler"
# PyPI's copy of the schema lacks this field of `TracePacket`.
HEAP_GRAPH = 56
STEPS = "SELECT ts, ts + dur AS end FROM slice WHERE category = 'gpufetto.step' ORDER BY ts"

# Rank 3 uses twenty streams as it starts, and then only one. Its host stalls in every step.
STALLS = """
    init(); malloc(1 << 20); [launch(stream=n) for n in range(20, 40)]; sync(); time.sleep(0.1)
    for _ in range(8):
        nvtx().push(b"step"); launch(); sync(); time.sleep(0.05); launch(); sync(); nvtx().pop()
    print(os.getpid())"""
SHOWN = """() => {
  const view = app.trace.timeline.visibleWindow.toTimeSpan();
  const workspace = app.trace.workspace;
  return [workspace.pinnedTracks.map((track) => track.name),
          workspace.flatTracks.filter((it) => !it.headless).map((it) => it.fullPath.join(" > ")),
          String(view.start), String(view.end)];
}"""


def steps_in(view, trace):
    return [step for step in trace.rows(STEPS) if view[0] <= step.ts and step.end <= view[1]]


def test_a_real_browser_lands_on_the_first_finding_with_its_rows_pinned(lab, ui):
    lab.layout = "track-event"
    pid = int(lab.record(STALLS, env={"RANK": "3"}).stdout)
    findings = report(lab, lab.output)["findings"]
    number, stall = next(it for it in enumerate(findings, 1) if it[1]["kind"] == "host_stall")
    arguments = [lab.output, "--finding", str(number)]
    server = Server(lab, *arguments, ui=ui.url)
    # The UI's content security policy allows only port 9001, which another program may be using.
    page = ui.page(server.link, bypass_csp=True)
    pinned, paths, start, end = page.evaluate(SHOWN)
    page.close()
    assert pinned[:3] == [f"Finding {number} of {len(findings)}", "Steps", "Why the GPU waited"]
    # This UI is too old to pin by path, so the patterns are tried on its paths here.
    rows = [path.split(" > ")[-1] for path in Server(lab, *arguments).pinned(paths)]
    assert rows[-3:-1] == ["Stream 7", f"Host samples (rank 3) ({pid})"]
    assert rows[-1].endswith(f" (rank 3) {pid}")
    assert int(start) <= stall["ts"] and stall["ts"] + stall["duration_ns"] <= int(end)
    assert int(end) - int(start) < 3 * stall["duration_ns"]
    finish(server.process)


def test_only_the_rows_of_the_steady_steps_are_pinned_in_the_gpu_layout(lab):
    trace = lab.record(STALLS, env={"RANK": "3"})
    rows = trace.column("SELECT DISTINCT name FROM gpu_track WHERE name GLOB 'Stream*'")
    paths = [f"GPU > Hardware Queues > {row}" for row in rows]
    server = Server(lab, lab.output)
    assert len(rows) > 10
    assert server.pinned(paths) == ["GPU > Hardware Queues > Stream    7 (rank 3)"]
    assert not any(re.search(it, "GPU") for it, _ in server.arguments("ExpandTracksByRegex"))


def test_a_trace_with_no_finding_opens_at_three_typical_steps(lab):
    server = Server(lab, HEALTHY)
    titles = ["Findings", "Steps", "Why the GPU waited"]
    paths = [f"Steps and findings > {title}" for title in titles]
    assert server.pinned(paths) == paths
    view, (worker,) = server.view(), report(lab, HEALTHY)["steps"]
    steps = steps_in(view, server.load())
    assert len(steps) == 3 and view == (steps[0].ts, steps[2].end)
    assert steps[1].end - steps[1].ts == worker["median_ns"]


def test_an_instance_is_shown_with_its_whole_step(lab):
    server, finding = Server(lab, STRAY_READ), report(lab, STRAY_READ)["findings"][0]
    (step,) = steps_in(server.view(), server.load())
    assert (
        step.ts <= finding["ts"] <= step.end and finding["duration_ns"] < (step.end - step.ts) / 2
    )


def test_a_straggler_is_shown_beside_the_rank_that_waits(lab):
    (late,) = report(lab, STRAGGLER)["stragglers"]
    titles = [f"Why the GPU waited (rank {rank})" for rank in [late["rank"], 1 - late["rank"]]]
    paths = [f"Steps and findings > {title}" for title in titles]
    assert Server(lab, STRAGGLER).pinned(paths[::-1]) == paths


def test_a_time_of_the_report_is_in_the_middle_of_the_view(lab):
    finding = report(lab, STRAY_READ)["findings"][0]
    start, end = Server(lab, STRAY_READ, "--at", f"{finding['at_ns']}ns").view()
    assert finding["ts"] - start == end - finding["ts"] > 0


def test_each_finding_gives_a_command_that_goes_to_it(lab):
    path = lab.folder / "it's a job.pftrace"
    path.write_bytes((DATA / "format-1/train-more-syncs.pftrace").read_bytes())
    scope = ["--from", "20ms", "--communication", "a b"]
    result = report(lab, path, *scope)
    commands = re.findall(r"See: gpufetto (.*)", lab.gpufetto("report", path, *scope).stdout)
    findings = result["findings"] + result["tracer"]
    assert len(commands) == len(findings) > 1
    for command, finding in zip(commands, findings, strict=True):
        start, end = Server(lab, *shlex.split(command), command=[GPUFETTO]).view()
        assert start <= finding["ts"] + finding["duration_ns"] <= end
    with path.open("rb") as trace:
        piped = lab.spawn(GPUFETTO, "report", "-", stdin=trace).communicate()[0]
    assert "Findings" in piped and "See:" not in piped


def test_report_prints_and_then_opens(lab):
    server = Server(lab, STRAY_READ, "--open", "--finding", "1", command=[GPUFETTO, "report"])
    assert server.view() == Server(lab, STRAY_READ).view()
    assert server.fetch() and "Findings" in finish(server.process).stdout
    assert "--open" in lab.gpufetto("report", STRAY_READ, "--finding", "1", status=2).stderr


def test_a_large_trace_opens_as_a_window_around_the_place(lab):
    finding, whole = report(lab, STRAY_READ)["findings"][0], lab.load(STRAY_READ).count()
    server = Server(lab, STRAY_READ, "--max-events", "2000")
    assert re.search(r"too many for a browser, so only [\d.]+s to [\d.]+s is shown", server.said[0])
    (start, end), trace = server.view(), server.load()
    assert start <= finding["ts"] <= end and steps_in((start, end), trace)
    assert 500 < trace.count() < whole / 2
    assert trace.value(f"SELECT trace_start() <= {start} AND {end} <= trace_end()")
    overlay = "SELECT max(ts + dur) - min(ts) FROM slice WHERE category GLOB 'gpufetto.*'"
    assert trace.value(overlay) < report(lab, STRAY_READ)["gpus"][0]["span_ns"] / 2


def test_a_window_of_a_system_trace_says_what_it_lacks(lab):
    server = Server(lab, DATA / "culprits/loader-system.pftrace", "--max-events", "2000")
    assert "without those of the system" in server.said[1]
    assert server.load(tolerating=FTRACE_GAPS).count() > 0


def test_what_keeps_the_flame_graphs_closed_moves_no_time_and_belongs_to_no_process(lab):
    original = lab.record(STALLS)
    bounds = "SELECT trace_start() AS a, trace_end() AS b"
    served = Server(lab, lab.output).load()
    assert served.tuples(bounds) == original.tuples(bounds)
    # The UI opens a flame graph for the first dump and for the last sample. The trace processor
    # that CI has is too old for either, so this reads the packets.
    unknown = [field for it in packets(served.data) for field in UnknownFieldSet(it)]
    (dump,) = [field.data for field in unknown if field.field_number == HEAP_GRAPH]
    assert dump == b"\x08\xff\xff\xff\xff\x07" + b"\x3a\x00"  # The largest pid, and one root.
    (added,) = [it for it in packets(served.data) if it.HasField("stack_sample")][:1]
    # Only a sample with a stack is in the flame graph, and those of Python's exit have none.
    last = original.value("SELECT max(ts) FROM slice WHERE name = '<module>'")
    assert added.timestamp > last and not added.stack_sample.HasField("task_context")
