"""The rows of a trace: which there are, what they are called, and in what order they stand."""

import re
import shutil

import pytest
from harness import ROOT
from harness.lab import need_ftrace
from harness.trace import FTRACE_GAPS
from harness.upstream import packets

SAMPLE = (ROOT / "tests/data/kineto.json").read_text()
# Two ranks on one GPU, beside a parent that starts CUDA and does nothing with it.
RANKS = """
    for rank in [1, 0]:
        if os.fork() == 0:
            os.environ["RANK"] = str(rank)
            init(); time.sleep(0.2); launch(); sync(); time.sleep(0.2); sys.exit()
    init(); os.wait(); os.wait()"""


def gpu_rows(lab, source=None, *flags):
    """Each row's name and count of slices, in the UI's order. No row may hold an overlap."""
    if source:
        lab.run(*lab.record_command(source, *flags))
    trace = lab.load()
    overlaps = """
        SELECT count() AS n FROM (
          SELECT ts, lag(ts + dur) OVER (PARTITION BY name, hw_queue_id ORDER BY ts) AS free
          FROM (SELECT ts, dur, t.name, hw_queue_id FROM gpu_slice JOIN track t ON t.id = track_id)
        ) WHERE ts < free"""
    assert trace.value(overlaps) == 0
    rows = trace.tuples("""
        SELECT t.name, count() AS n FROM gpu_slice JOIN track t ON t.id = track_id
        GROUP BY t.id ORDER BY lower(t.name)""")
    return [(re.sub(r"pid \d+", "pid N", " ".join(name.split())), n) for name, n in rows]


def listing(trace, parent=None):
    """The tracks under the process or under `parent`, in the UI's order."""
    under = "IS NULL" if parent is None else f"IN (SELECT id FROM track WHERE name GLOB '{parent}')"
    return trace.column(f"""
        INCLUDE PERFETTO MODULE viz.summary.track_event;
        SELECT name FROM _track_event_tracks_ordered_groups
        WHERE parent_id {under} AND upid IS NOT NULL AND name IS NOT NULL ORDER BY order_id""")


def test_each_stream_has_a_row_with_its_name_in_numeric_order(lab):
    source = """
        init(); nvtx().name_stream(13, b"nccl")
        for stream in [203, 13, 7, 7, 84]: launch(stream=stream)
        copy(64, stream=7); sync()"""
    assert gpu_rows(lab, source) == [
        ("Stream 7 (pid N)", 3),
        ("Stream 13 nccl (pid N)", 1),
        ("Stream 84 (pid N)", 1),
        ("Stream 203 (pid N)", 1),
    ]


def test_rows_can_be_hardware_queues(lab):
    source = "init(); launch(stream=1); launch(stream=2); launch(stream=2); sync()"
    for flags in [["--rows", "queues"], ["--set", "rows=queues"]]:
        rows = gpu_rows(lab, source, *flags)
        assert rows == [("Compute queue 1", 1), ("Compute queue 2", 2)]


@pytest.mark.parametrize(("rows", "name"), [("streams", "Stream 7"), ("queues", "Compute queue 3")])
def test_ranks_on_one_gpu_share_no_row(lab, rows, name):
    found = gpu_rows(lab, RANKS, "--rows", rows)
    assert found == [(f"{name} (rank 0)", 1), (f"{name} (rank 1)", 1)]


def test_only_work_that_overlaps_takes_a_second_lane(lab):
    source = """
        init(); start = now()
        # The last was launched after the one before it, but ran first.
        for begin, end in [(0, 100), (60, 160), (150, 170), (300, 310), (200, 210)]:
            launch(at=(start + begin * US, start + end * US))
        time.sleep(0.01)"""
    rows = gpu_rows(lab, source)
    assert rows == [("Stream 7 (pid N)", 4), ("Stream 7 (pid N), lane 2", 1)]


def test_a_file_merged_with_itself_keeps_its_rows_apart(lab):
    assert len(gpu_rows(lab, "init(); launch(); sync()")) == 1
    once = lab.output.rename(lab.folder / "once.pftrace")
    lab.gpufetto("convert", once, shutil.copy(once, lab.folder / "twice.pftrace"), "-o", lab.output)
    assert gpu_rows(lab) == [("Stream 7 (pid N)", 1)] * 2


MANY_STREAMS = """
    init(); start = now(); nvtx().name_stream(250, b"named"); nvtx().push(b"step")
    def run(stream, at): launch(stream=stream, at=(start + at, start + at + US))
    for index in range(200): run(index + 1, index * 2 * US)
    run(250, MS); run(100, 150 * MS); run(100, 160 * MS)
    nvtx().pop(); time.sleep(0.2)"""


def test_short_lived_streams_share_a_row_and_those_that_last_get_one(lab):
    rows = gpu_rows(lab, MANY_STREAMS)
    assert rows == [
        *[(f"Stream {number} (pid N)", 1) for number in range(1, 17)],
        ("Stream 100 (pid N)", 2),
        ("Stream 250 named (pid N)", 1),
        ("Streams, other (pid N)", 184),
    ]


def test_the_tracks_of_many_streams_are_folded_away(each):
    trace = each.record(MANY_STREAMS)
    per_stream = 2 if each.layout == "track-event" else 1
    *first, last = listing(trace, "GPU 1 *")
    assert (len(first), last) == (16 * per_stream, "More streams")
    assert len(listing(trace, "More streams")) == 185 * per_stream
    assert trace.count() == 203


def test_tracks_stand_in_the_order_of_reading(each):
    trace = each.record("""
        import gpufetto, struct
        init(); start = now(); gpufetto.counter("Accuracy", 1); gpufetto.counter("loss", 2)
        # CUPTI's records of instrumenting, and of a flush long after the work.
        for kind, began in [(2, start), (1, start + 5000 * MS)]:
            raw(struct.pack("<II16xQQ", 17, kind << 16, stamp(began), stamp(began + US)))
        nvtx().push(b"step")
        for stream, begin in [(100, 0), (20, 0), (20, 5)]:
            launch(stream=stream, at=(start + begin * US, start + (begin + 10) * US))
        nvtx().pop(); time.sleep(0.01)""")
    gpu, *rest = listing(trace)
    assert gpu.startswith("GPU 1 Stand-in") and rest == ["Process counters", "gpufetto"]
    streams = ["Stream 20", "Stream 20, lane 2", "Stream 20 ranges", "Stream 100"]
    expected = [*streams, "Stream 100 ranges"]
    if each.layout != "track-event":
        expected = [name for name in expected if name.endswith("ranges")]
    assert listing(trace, "GPU 1 *") == expected
    assert listing(trace, "Process counters") == ["Accuracy", "loss"]
    assert listing(trace, "gpufetto") == ["CUPTI overhead"]
    assert (len(trace.slices("Instrumentation")), trace.slices("Buffer flush")) == (1, [])


def test_a_file_holds_no_idle_process_and_no_time_of_ours(each):
    trace = each.record(RANKS)
    assert trace.value("SELECT count() AS n FROM process WHERE pid != 0") == 2
    assert "2 processes: 2 kernels" in trace.stderr
    theirs = "SELECT min(ts) AS a, max(ts + dur) AS b FROM slice WHERE category IS NOT 'gpufetto'"
    assert trace.tuples(theirs) == trace.tuples("SELECT trace_start() AS a, trace_end() AS b")
    assert "CUPTI 13" in trace.notices() and trace.totals()["kernels"] == 2


def test_a_warning_outlives_its_idle_process(lab):
    trace = lab.record("""
        if os.fork() == 0:
            os.environ["GPUFETTO_SETTINGS"] = "colour=red"
            init(); sys.exit()
        os.wait(); init(); launch(); sync()""")
    assert trace.value("SELECT count() AS n FROM process WHERE pid != 0") == 1
    (warning,) = trace.rows("SELECT id FROM slice WHERE name GLOB '*bad setting*'")
    assert "program0.py" in trace.args(warning)["process"]


def test_a_converted_file_has_no_placeholder_and_says_no_id_twice(each):
    nameless = re.sub(r'.*("deviceProperties"|"process_name").*\n', "", SAMPLE)
    (each.folder / "in.json").write_text(nameless.replace('"main"', '"thread 100 (python)"'))
    each.gpufetto("convert", "in.json", "-o", each.output, *each.layout_flags)
    trace = each.load()
    assert trace.value("SELECT name FROM process WHERE pid = 100") == "rank 0"
    assert trace.value("SELECT name FROM thread WHERE tid = 100") == "python (rank 0)"
    assert listing(trace)[0] == "GPU 0"
    beside = [
        name for name in listing(trace, "GPU 0") if name != "Stream 7" and name != "Stream 20"
    ]
    assert beside == ["Stream 7 annotations", "Stream 20 waits"]


TWO_RANKS_WITH_THREADS = """
    for rank in [1, 0]:
        if os.fork() == 0:
            os.environ["RANK"] = str(rank)
            init(); time.sleep(0.3)
            on_a_thread(lambda: nvtx().mark(b"loaded")).join()
            on_a_thread(lambda: launch("gemm", duration=3 * MS)).join()
            sync(); sys.exit()
    init(); os.wait(); os.wait()"""


def test_ranks_keep_their_names_and_ask_to_come_first_beside_the_scheduler(each):
    need_ftrace(each)
    trace = each.record(TWO_RANKS_WITH_THREADS, "--system", tolerating=FTRACE_GAPS)
    ranks = trace.rows("SELECT * FROM process WHERE name GLOB '* (rank ?)' ORDER BY name")
    assert [rank.name[-8:] for rank in ranks] == ["(rank 0)", "(rank 1)"]
    assert all(" -S " in rank.cmdline for rank in ranks)
    for said in ["2 processes: 2 kernels", "busy 100.0%", "6.0 ms  2×  gemm"]:
        assert said in trace.stderr
    gaps = trace.problems().get("mismatched_sched_switch_tids", 0)
    assert not gaps or "mismatched_sched_switch_tids" in trace.stderr

    # The UI lists processes and threads by this rank, and gives those without one a rank of 0.
    tracks = [packet.track_descriptor for packet in packets(each.output.read_bytes())]
    by_pid = {it.process.pid: it.sibling_order_rank for it in tracks if it.HasField("process")}
    by_tid = {it.thread.tid: it.sibling_order_rank for it in tracks if it.HasField("thread")}
    assert by_pid[ranks[0].pid] < by_pid[ranks[1].pid] < 0
    threads = trace.tuples("""
        SELECT tid, slice.name FROM thread JOIN thread_track t USING (utid)
        JOIN slice ON track_id = t.id WHERE slice.name IN ('loaded', 'cudaLaunchKernel')
        ORDER BY slice.ts""")
    threads.sort(key=lambda thread: by_tid[thread[0]])
    assert [name for _, name in threads] == ["cudaLaunchKernel"] * 2 + ["loaded"] * 2


def test_perfetto_lists_ranks_and_launching_threads_first(lab):
    if lab.processor.version < 57:
        pytest.skip("TRACE_PROCESSOR does not name a trace processor of v57 or later")
    trace = lab.record(TWO_RANKS_WITH_THREADS)
    ranks = trace.rows("SELECT upid FROM process WHERE name GLOB '* (rank ?)' ORDER BY name")
    hint = "extract_arg(arg_set_id, '{}_sort_index_hint')".format
    first = trace.column(
        f"SELECT upid FROM process WHERE {hint('process')} < 0 ORDER BY {hint('process')}"
    )
    assert first == [rank.upid for rank in ranks]
    threads = trace.column(f"""
        SELECT slice.name FROM (SELECT utid, {hint("thread")} AS hint FROM thread)
        JOIN thread_track t USING (utid) JOIN slice ON track_id = t.id
        WHERE slice.name IN ('loaded', 'cudaLaunchKernel') ORDER BY hint, slice.ts""")
    assert threads == ["cudaLaunchKernel"] * 2 + ["loaded"] * 2


def test_the_summary_of_a_system_trace_adds_up_a_name_that_is_interned_many_times(each):
    need_ftrace(each)
    source = """
        init(); time.sleep(0.3)
        for name in "abcdefghijkl" * 500: launch(name, duration=2000 if name == "a" else 1000)
        sync()"""
    trace = each.record(source, "--system", tolerating=FTRACE_GAPS)
    assert trace.count("name = 'a'") == 500 and re.search("1.0 ms +500× +a", trace.stderr)
