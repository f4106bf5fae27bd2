"""Collectives of several parts: groups that need several kernels, and those on the copy engines."""

import pytest
from harness import MS, US
from harness.collectives import record_nccl, seen
from harness.report import assert_perfetto_agrees, causes, kinds, report

# These kernels keep the stand-in's streams busy while the host launches what follows.
HEAD_START = (
    "for it in ranks: launch('gemm', device=it.device, stream=it.stream, duration=300 * MS)"
)
MEMORY_OPERATION = "waiting for a stream memory operation"


def parts(trace, device=0):
    rows = trace.rows(f"SELECT id FROM gpufetto_work WHERE stream = {20 + device} ORDER BY ts")
    return [args for args in map(trace.args, rows) if "part" in args]


def test_the_kernels_of_a_split_group_share_its_size(each, builds):
    source = f"""
        ranks = nccl.init_all(0xABC, 2, tasks_per_kernel=2)
        {HEAD_START}
        with nccl.grouped():
            for it in ranks:
                for _ in range(6): it.call("AllReduce", 250_000, 0, duration=(1 + it.rank) * MS)
        sync(); launch("after")"""
    record_nccl(each, builds, source)
    ours, trace = assert_perfetto_agrees(each, each.output)
    keys = ["part", "parts", "group_rank", "sequence", "collective_bytes", "collective_gb_per_s"]
    for rank, rate in enumerate([2, 1]):
        kernels = parts(trace, rank)
        assert [[it[key] for key in keys] for it in kernels] == [
            [part, 3, rank, 0, 6_000_000, rate] for part in [1, 2, 3]
        ]
        assert not any("bandwidth_gb_per_s" in it for it in kernels)
    columns = "group_rank, bytes, parts, dur, wait_dur"
    assert trace.tuples(f"SELECT {columns} FROM gpufetto_collective ORDER BY 1") == [
        (0, 6_000_000, 3, 3 * MS, 0),
        (1, 6_000_000, 3, 6 * MS, 3 * MS),
    ]
    (total,) = ours["collectives"]
    assert (total["count"], total["transfer_ns"], total["algorithm_gb_per_s"]) == (2, 6 * MS, 2)

    each.gpufetto("convert", each.output, "-o", "again.pftrace")
    converted = each.load(each.folder / "again.pftrace")
    assert sorted(seen(converted, "group_rank last_rank wait_ns")) == [(0, 0, 0), (1, 0, 3 * MS)]


def test_a_split_collective_in_a_graph_is_whole_in_each_replay(lab, builds):
    source = """
        world = nccl.init_rank(0xABC, 0, 2, tasks_per_kernel=2)
        begin_capture(20); world.call("AlltoAll", 1000); end_capture()
        for node in [0, 1]: cupti().sim_graph_node(u64(node + 1), u64((1 << 20) + node))
        for _ in range(2):
            launch_graph([work(graph=1, node=1), work(graph=1, node=2, follows_previous=1)])
            launch("gemm")"""
    trace = record_nccl(lab, builds, source)
    assert trace.tuples("SELECT operation, bytes, replay, dur FROM gpufetto_collective") == [
        ("all_to_all", 8000, replay, 20 * US) for replay in [0, 1]
    ]
    (total,) = report(lab, lab.output)["collectives"]
    assert (total["count"], total["algorithm_gb_per_s"]) == (2, 0.4)


def test_a_split_among_communicators_on_one_stream_gets_no_size(lab, builds):
    """Nothing tells which of the two communicators had the second kernel."""
    source = """
        first, second = [nccl.init_rank(it, 0, 2, tasks_per_kernel=1) for it in [0xA, 0xB]]
        with nccl.grouped():
            for it in [first, first, second]: it.call("AllReduce", 1, 0)"""
    trace = record_nccl(lab, builds, source)
    assert seen(trace, "collective communicator bytes") == [("all_reduce", None, None)] * 3


@pytest.mark.parametrize("blocking", [True, False])
def test_an_all_gather_on_the_copy_engines(each, builds, blocking):
    """Rank 1 waits 5 ms for its peer before the copies, and as long again after them."""
    source = f"""
        ranks = nccl.init_all(0xABC, 2, zero_cta=True, blocking={blocking})
        {HEAD_START}
        with nccl.grouped():
            for it in ranks: it.call("AllGather", 1_001_000, duration=4 * MS, wait=it.rank * 5 * MS)
        for it in ranks: launch("after", device=it.device, stream=it.stream)"""
    record_nccl(each, builds, source)
    ours, trace = assert_perfetto_agrees(each, each.output)
    transfer = 4 * MS + 2 * US
    columns = "operation, group_rank, bytes, dur, wait_dur"
    assert trace.tuples(f"SELECT {columns} FROM gpufetto_collective ORDER BY gpu") == [
        ("all_gather", 0, 8_008_000, transfer, 0),
        ("all_gather", 1, 8_008_000, transfer + 5 * MS, 5 * MS),
    ]
    assert [it["bytes"] for it in parts(trace)] == [4, 4_004_000, 4_004_000, 4]
    (total,) = ours["collectives"]
    assert total["algorithm_gb_per_s"] == pytest.approx(8_008_000 / transfer)
    assert [it["total_ns"] for it in ours["communication"]] == [transfer, transfer + 5 * MS]
    assert causes(ours["gpus"][1]) == {
        "waiting for a collective": transfer + 5 * MS,
        MEMORY_OPERATION: 5 * MS,
    }


def test_copies_that_run_alone_are_exposed_communication(lab, builds):
    source = """
        world = nccl.init_rank(0xABC, 0, 2, zero_cta=True)
        for _ in range(8):
            launch("gemm", stream=20, duration=20 * MS)
            world.call("AllGather", 1 << 20, duration=10 * MS)
        launch("gemm", stream=20, duration=20 * MS)"""
    record_nccl(lab, builds, source)
    found = kinds(report(lab, lab.output)["findings"])
    assert "exposed_communication" in found and "exposed_copy" not in found


def test_before_2_29_only_the_data_is_copied(lab, builds):
    """Nothing marks the start of the first wait, so that is not part of the collective."""
    source = f"""
        ranks = [nccl.init_rank(0xABC, 0, 2, zero_cta=True)]
        {HEAD_START}
        ranks[0].call("AlltoAll", 1000, duration=2 * MS, wait=MS); launch("after", stream=20)"""
    record_nccl(lab, builds, source, "2.28")
    ours, trace = assert_perfetto_agrees(lab, lab.output)
    assert trace.tuples("SELECT operation, bytes, dur FROM gpufetto_collective") == [
        ("all_to_all", 8000, 2 * MS)
    ]
    assert causes(ours["gpus"][0]) == {"waiting for a collective": 2 * MS, MEMORY_OPERATION: 2 * MS}


@pytest.mark.parametrize("communicator", ["copying", "other"])
def test_the_copy_engines_leave_the_next_kernel_its_own_label(lab, builds, communicator):
    source = f"""
        copying, other = nccl.init_rank(0xA, 0, 2, zero_cta=True), nccl.init_rank(0xB, 0, 2)
        with nccl.grouped(): copying.call("AllGather", 5); {communicator}.call("AllReduce", 3, 0)
        copying.call("AllGather", 7); on_a_thread(lambda: launch("ncclDevKernel_Other")).join()"""
    trace = record_nccl(lab, builds, source)
    query = """
        SELECT kind, operation, communicator, collective.bytes
        FROM gpufetto_collective AS collective JOIN gpufetto_work USING (id) ORDER BY launch_ts"""
    assert trace.tuples(query) == [
        ("copy", "all_gather", "0xa", 40),
        ("kernel", "all_reduce", {"copying": "0xa", "other": "0xb"}[communicator], 12),
        ("copy", "all_gather", "0xa", 56),
    ]


def test_a_graphs_copies_are_the_collective_that_was_captured(lab, builds):
    """Nodes 1 and 5 of the capture are the batches of memory operations, which have no records."""
    source = """
        world = nccl.init_rank(0xABC, 0, 2, zero_cta=True)
        begin_capture(20); world.call("AllGather", 1000); end_capture()
        for node in range(6): cupti().sim_graph_node(u64(node + 1), u64((1 << 20) + node))
        copies = [work(kind=PEER_COPY, graph=1, node=it + 1, bytes=4) for it in [0, 2, 3, 4]]
        for later in copies[1:]: later.follows_previous = 1
        launch_graph(copies)"""
    trace = record_nccl(lab, builds, source)
    assert trace.tuples("SELECT operation, bytes, replay, dur FROM gpufetto_collective") == [
        ("all_gather", 8000, 0, 40 * US)
    ]


@pytest.mark.parametrize("host_calls", ["all", "records"])
def test_parts_are_found_however_calls_are_recorded(lab, builds, host_calls):
    source = """
        world = nccl.init_rank(0xABC, 0, 2, zero_cta=True, tasks_per_kernel=1)
        for _ in range(3):
            world.call("AllGather", 5, duration=100 * MS)
            with nccl.grouped(): world.call("AllReduce", 1, 0); world.call("AllReduce", 2, 0)"""
    trace = record_nccl(lab, builds, source, flags=["--set", f"host_calls={host_calls}"])
    rows = trace.tuples("SELECT operation, bytes, parts FROM gpufetto_collective ORDER BY ts")
    assert rows == [("all_gather", 40, 4), ("all_reduce", 12, 2)] * 3


def test_a_collective_that_is_cut_short_has_no_bandwidth(lab, builds):
    """The recording stops while the second kernel runs."""
    program = """
        import nccl; init(); world = nccl.init_rank(0xABC, 0, 2, tasks_per_kernel=1)
        launch("gemm")
        with nccl.grouped():
            world.call("AllReduce", 1, 0); world.call("AllReduce", 2, 0, duration=3600_000 * MS)
        time.sleep(0.1)"""
    first, second = parts(lab.record(program))
    assert (first["collective_bytes"], second["unfinished"]) == (12, 1)
    assert "collective_gb_per_s" not in first and report(lab, lab.output)["collectives"] == []


def test_a_wait_for_a_value_holds_only_its_own_stream(lab, builds):
    source = """
        for stream in [7, 8]: launch(stream=stream, duration=300 * MS)
        call("cuStreamWaitValue32_v2", parameters=(7 << 8, 0))
        for stream in [7, 8]: free_at[stream] += MS; launch(stream=stream)"""
    record_nccl(lab, builds, source)
    ours, _ = assert_perfetto_agrees(lab, lab.output)
    assert {it["stream"]: causes(it) for it in ours["streams"]} == {
        7: {MEMORY_OPERATION: MS},
        8: {"launch latency": MS},
    }
