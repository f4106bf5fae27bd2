"""Waits, ranges, graphs and memory: what correlation adds to the plain records."""

import pytest
from harness import MS
from harness.nvidia import AFTER_A_SESSION

LAUNCH = "cudaLaunchKernel"


@pytest.mark.parametrize(
    "setting", ["sync=callbacks", "sync=records", "host_calls=records", "host_calls=all"]
)
def test_a_wait_refers_to_the_latest_record_of_a_reused_event(each, setting):
    source = """
        init()
        launch("a", stream=1, duration=20 * MS); print(record(5, stream=1))
        launch("after the record", stream=1)
        wait(2, 5); launch("b", stream=2, duration=20 * MS); launch("after b", stream=2)
        print(record(5, stream=2))
        wait(1, 5); launch("c", stream=1, duration=20 * MS)
        sync_event(5); sync_stream(1)
        launch("d", stream=2); sync()"""
    trace = each.record(source, "--set", setting)
    assert [arrow for arrow in trace.arrows() if arrow[0] != LAUNCH] == [
        ("a", "b"),
        ("after b", "c"),
        ("after b", "cudaEventSynchronize"),
        ("c", "cudaStreamSynchronize"),
        ("d", "cudaDeviceSynchronize"),
    ]
    first, second = map(int, trace.stdout.split())
    waits = map(
        trace.args, trace.slices("cudaStreamWaitEvent") + trace.slices("cudaEventSynchronize")
    )
    found = [(args["wait_on_stream"], args["wait_on_cuda_event_record_corr_id"]) for args in waits]
    assert found == [(1, first), (2, second), (2, second)]
    assert [trace.args(call)["correlation"] for call in trace.slices("cudaEventRecord")] == [
        first,
        second,
    ]


def test_event_records_go_on_and_off_with_synchronization_records(lab):
    source = """
        init(); record(5, stream=1)
        both = lambda: [state().kinds >> kind & 1 for kind in (36, 38)]
        print(both()); wait_for(lambda: not state().kinds); print(both())"""
    trace = lab.record(
        source, "--set", "sync=records", "--set", "event_timestamps=on", "--duration", "2s"
    )
    assert trace.stdout == "[1, 1]\n[0, 0]\n"
    assert len(trace.slices("Event reached")) == 1


def test_what_cannot_be_resolved_is_left_out_and_counted(lab):
    trace = lab.record("""
        init()
        launch("a", stream=1); wait(2, 99); launch("b", stream=2)
        begin_capture(1); record(5, stream=1); wait(2, 5); end_capture()
        launch("c", stream=2); time.sleep(0.01)""")
    assert trace.arrows() == [(LAUNCH, name) for name in "abc"]
    assert trace.totals()["unresolved_waits"] == 2
    assert not any(
        "wait_on_stream" in trace.args(call) for call in trace.slices("cudaStreamWaitEvent")
    )


@pytest.mark.parametrize("setting", ["host_calls=default", "host_calls=records"])
def test_a_capture_leaves_other_threads_their_arrows_and_waits(lab, setting):
    source = """
        def elsewhere():
            launch("a", stream=1, duration=300 * MS)
            record(5, stream=1); wait(2, 5); launch("b", stream=2); sync_stream(2)
        init(); begin_capture(); launch(); on_a_thread(elsewhere).join(); end_capture()"""
    trace = lab.record(source, "--set", setting)
    waits = [("a", "b"), ("b", "cudaStreamSynchronize")]
    assert trace.arrows() == [*waits, (LAUNCH, "a"), (LAUNCH, "b")]


@pytest.mark.parametrize("began", ["in the session", "before the session"])
def test_a_long_capture_from_two_threads_raises_no_alarm(lab, began):
    lab.start_traced()
    program = lab.dormant(
        "init(); slowly = lambda: [(launch(), time.sleep(0.1)) for _ in range(6)]"
    )
    if began == "before the session":
        program.do("begin_capture()")
    session = lab.session()
    if began == "in the session":
        program.do("begin_capture()")
    program.do("slowly(), on_a_thread(slowly).join(), end_capture()")
    trace = session.stop().load()
    assert (trace.calls().count(LAUNCH), trace.totals()["launches_without_work"]) == (12, 0)
    assert program.finish().stderr == ""


@pytest.mark.parametrize(
    ("prefix", "suffix", "green", "synchronize"),
    [
        ("cudaExecutionCtx", "_v13010", 0, "cudaExecutionCtxSynchronize_v13010"),
        ("cuCtx", "", 0, "cuCtxSynchronize_v2"),
        ("cuGreenCtx", "", 1, "cuCtxSynchronize_v2"),
    ],
)
def test_whole_contexts_wait_and_are_waited_for(each, prefix, suffix, green, synchronize):
    trace = each.record(f"""
        init()
        launch("a", stream=1, context=4, duration=20 * MS); launch("other", stream=3, context=6)
        call("{prefix}RecordEvent{suffix}", parameters=((4 << 8) + {green}, 9))
        call("{prefix}WaitEvent{suffix}", parameters=((5 << 8) + {green}, 9))
        free_at[2] = free_at[1]; launch("b", stream=2, context=5)
        call("{synchronize}", parameters=(5 << 8, 0), until=free_at[2])""")
    waits = [arrow for arrow in trace.arrows() if arrow[0] != LAUNCH]
    assert waits == [("a", "b"), ("b", synchronize.removesuffix("_v13010"))]


def test_a_synchronize_that_straddles_two_kernels_stays_on_its_thread(each):
    trace = each.record(
        "init(); launch('a', duration=50 * MS); launch('b', duration=50 * MS); sync_stream(7)"
    )
    a, b = trace.work()
    (call,) = trace.slices("cudaStreamSynchronize")
    assert (a.dur, b.dur) == (50 * MS, 50 * MS)
    assert call.ts < b.ts and call.ts + call.dur >= b.ts + b.dur
    assert trace.calls()[-1] == "cudaStreamSynchronize"


def test_nvtx_is_on_the_host_and_over_its_work(each):
    trace = each.record("""
        n = nvtx()
        n.push(b"before CUDA"); n.pop(); n.pop()
        init()
        n.name_thread(os.getpid(), b"trainer"); n.name_stream(c.c_size_t(1), b"compute")
        n.push(b"outer"); launch("a", stream=1)
        request = n.start(b"request")
        n.push_wide("inner é"); launch("b", stream=1); launch("c", stream=2); n.pop()
        n.push_registered_in(b"NCCL", b"all-reduce", 42); n.pop()
        launch("d", stream=2); n.pop_in(b"NCCL")
        ender = threading.Thread(target=n.end, args=[request]); ender.start(); ender.join()
        n.mark(b"done"); launch("e", stream=1); sync()""")
    a, b, c, d, e = sorted(trace.work(), key=lambda item: item.name)
    assert [item.range_name for item in (a, b, c, d, e)] == [
        "outer",
        "inner é",
        "inner é",
        "all-reduce",
        None,
    ]

    def over(name, first, last):
        return (name, first.ts, last.ts + last.dur)

    assert sorted(
        trace.tuples("SELECT name, ts, ts + dur AS end FROM slice WHERE category = 'gpu_range'")
    ) == sorted(
        [
            over("outer", a, b),
            over("outer", c, c),
            over("inner é", b, b),
            over("inner é", c, c),
            over("request", b, b),
            over("request", c, d),
            over("all-reduce", d, d),
        ]
    )
    on_host = trace.rows(
        "SELECT id, name, depth FROM slice WHERE category = 'range' AND dur > 0 ORDER BY ts"
    )
    assert [(item.name, item.depth) for item in on_host] == [
        ("before CUDA", 0),
        ("outer", 0),
        ("request", 0),
        ("inner é", 1),
        ("all-reduce", 0),
    ]
    assert trace.args(on_host[-1])["payload"] == 42
    assert trace.value(f"SELECT name FROM thread WHERE utid = {a.launch_utid}") == "trainer"
    assert trace.args(a)["stream_name"] == "compute"
    assert (len(trace.slices("done")), trace.totals()["unmatched_range_ends"]) == (1, 1)


def test_ranges_open_across_a_session_or_after_it_are_harmless(lab):
    lab.start_traced()
    program = lab.dormant("init(); n = nvtx(); n.push(b'before')")
    session = lab.session()
    program.do("n.pop(), n.push(b'open at stop'), launch(), sync()")
    trace = session.stop().load()
    program.do("wait_for(lambda: not state().kinds), n.pop(), n.push(b'after'), n.pop()")
    assert trace.tuples(
        "SELECT category, dur < 0 AS open FROM slice WHERE name = 'open at stop' ORDER BY 1"
    ) == [("gpu_range", 0), ("range", 1)]
    assert program.finish().stderr == AFTER_A_SESSION


def test_capture_range_records_only_inside_it(lab):
    source = """
        init()
        for step in range(3):
            launch("outside"); nvtx().push(b"my step"); nvtx().push(b"in")
            launch("inside", duration=5 * MS); nvtx().pop(); nvtx().pop(); sync()"""
    trace = lab.record(source, "--capture-range", "my step")
    assert [item.name for item in trace.work()] == ["inside"] * 3
    assert trace.calls() == [LAUNCH] * 3
    assert trace.value("SELECT count() AS n FROM slice WHERE dur < 0") == 0


def test_a_wait_outside_the_capture_range_is_not_unresolved(lab):
    source = """
        init(); launch(stream=1); wait(2, 5); launch(stream=2); sync()
        nvtx().push(b"my step"); launch(); nvtx().pop(); sync()"""
    assert lab.record(source).totals()["unresolved_waits"] == 1
    assert lab.record(source, "--capture-range", "my step").totals()["unresolved_waits"] == 0


@pytest.mark.parametrize("mode", ["default", "records"])
def test_a_replay_takes_few_lanes_and_keeps_repeated_nodes(each, mode):
    source = """
        init()
        base, works = now() + 50 * MS, []
        for step in range(40):
            for side, stream in enumerate([7, 100 + step]):
                at = (base + step * 1000 + side, base + step * 1000 + 900 + side)
                works.append(work(f"side {side}", stream=stream, at=at, graph=3, node=1 + side))
        launch_graph(works); record(5, stream=7)
        wait(8, 5); launch("next", stream=8, at=(base + MS, base + 2 * MS))"""
    trace = each.record(source, "--set", f"host_calls={mode}")
    replayed = trace.work("name GLOB 'side*'")
    assert {item.stream for item in replayed} == {7} and len(replayed) == 80
    last = trace.args(replayed[-1])
    assert (last["graph_id"], last["graph_node_id"], last["replay_stream"]) == (3, 2, 139)
    assert trace.count("launch_id IN (SELECT id FROM slice WHERE name = 'cudaGraphLaunch')") == 80
    assert trace.column("SELECT source_id FROM gpufetto_wait") == [replayed[-1].id]
    if each.layout == "track-event":
        assert (
            trace.value("SELECT count(DISTINCT track_id) AS n FROM slice WHERE name GLOB 'side*'")
            == 2
        )


def test_a_captured_kernel_keeps_its_range(each):
    trace = each.record("""
        init()
        node = lambda *ids: cupti().sim_graph_node(*map(u64, ids))
        begin_capture()
        for number, name in enumerate([b"a", b"b"], 1):
            nvtx().push(name); call("cudaLaunchKernel_v7000", node=number); nvtx().pop()
        end_capture()
        for number in [1, 2]:
            node(10 + number, 0); node(10 + number, number)
        for _ in range(3):
            launch_graph([work(f"k{n}", graph=2, node=10 + n, duration=n * US) for n in [1, 2]])
            sync()""")
    grouped = (
        "SELECT name, range_name, count(DISTINCT launch_id) AS n FROM gpufetto_work GROUP BY 1, 2"
    )
    assert trace.tuples(grouped) == [("k1", "a", 3), ("k2", "b", 3)]
    assert trace.totals()["launches_without_work"] == 0


@pytest.mark.parametrize(
    ("flags", "name"),
    [([], "Memory allocated"), (["--delay", "1s"], "Memory allocated since the trace began")],
)
def test_memory_is_counted_and_says_when_counting_began_late(lab, flags, name):
    source = """
        init(); wait_for(lambda: state().kinds >> 49 & 1)
        first = malloc(1000); malloc(500); free(first)"""
    trace = lab.record(source, *flags)
    counters = trace.tuples(
        "SELECT name, value FROM counter JOIN counter_track t ON t.id = track_id ORDER BY ts"
    )
    assert counters == [(name, 1000), (name, 1500), (name, 500)]
