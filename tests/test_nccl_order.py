"""Which kernel of a group belongs to which rank and communicator, on the stand-in for NCCL."""

import pytest
from harness import US
from harness.collectives import record_nccl, seen
from harness.downloads import fetched
from harness.report import assert_perfetto_agrees, report

WAYS_TO_START = {
    "all at once": "ranks = nccl.init_all(0xABC, 8)",
    "in a group": "with nccl.grouped(): ranks = [nccl.init_rank(0xABC, n, 8, n) for n in range(8)]",
}
# The higher a rank is, the longer it waits for rank 0.
ALL_REDUCE_TWICE = """
for _ in range(2):
    with nccl.grouped():
        for it in ranks: it.call("AllReduce", 256, 0, duration=(10 + it.rank) * US)"""


@pytest.mark.parametrize("release", ["2.27", "2.28", "2.30"])
@pytest.mark.parametrize("way", WAYS_TO_START)
def test_eight_ranks_of_one_thread_keep_their_labels(lab, builds, release, way):
    record_nccl(lab, builds, WAYS_TO_START[way] + ALL_REDUCE_TWICE, release, gpus=8)
    ours, trace = assert_perfetto_agrees(lab, lab.output)
    assert seen(trace, "device group_rank bytes sequence algorithm") == [
        (rank, rank, 1024, sequence, "ring") for sequence in [0, 1] for rank in range(7, -1, -1)
    ]
    (total,) = ours["collectives"]
    assert (total["ranks"], total["paired"], total["transfer_ns"]) == (8, 16, 16 * 10 * US)


@pytest.mark.parametrize("way", WAYS_TO_START)
def test_without_the_plugin_each_gpu_gets_its_share_of_the_calls(lab, builds, way):
    """Nothing says which rank is on which GPU, so no kernel may claim a rank."""
    record_nccl(lab, builds, WAYS_TO_START[way] + ALL_REDUCE_TWICE, "2.26", gpus=8)
    ours, trace = assert_perfetto_agrees(lab, lab.output)
    assert seen(trace, "group_rank bytes sequence grouped_calls") == [
        (None, 1024, sequence, None) for sequence in [0, 1] for _ in range(8)
    ]
    assert [(it["bytes"], it["paired"]) for it in ours["collectives"]] == [(1024, 16)]


def test_without_the_plugin_a_kernels_gpu_tells_its_rank(lab, builds):
    source = """
        ranks = [nccl.init_rank(0xABC, rank, 3, device) for rank, device in enumerate([1, 2, 0])]
        with nccl.grouped():
            for it in ranks: it.call("AllGather", 5); it.call("AllGather", 7)
        for it in ranks: it.call("AllReduce", 1, 0)"""
    trace = record_nccl(lab, builds, source, "2.26", gpus=3)
    assert seen(trace, "device group_rank bytes grouped_calls") == [
        *[(0, 2, 144, 2), (2, 1, 144, 2), (1, 0, 144, 2)],
        *[(1, 0, 4, None), (2, 1, 4, None), (0, 2, 4, None)],
    ]


def test_a_kernels_gpu_counts_for_more_than_its_turn(lab, builds):
    """No release launches in the order of the calls, but a later one might."""
    source = """
        reverse = nccl.do_launches
        nccl.do_launches = lambda ranks, tasks: reverse(ranks[::-1], tasks)
        ranks = [nccl.init_rank(0xABC, rank, 2, device) for rank, device in enumerate([1, 0])]
        with nccl.grouped(): ranks[0].call("Send", 5, 1); ranks[1].call("Recv", 5, 0)"""
    labels = seen(record_nccl(lab, builds, source), "device collective group_rank")
    assert labels == [(1, "send", 0), (0, "recv", 1)]


@pytest.mark.parametrize("kernel_ms", [150, 900])
def test_each_helper_thread_keeps_its_call_while_its_kernel_runs(lab, builds, kernel_ms):
    """A helper is known by its kernel's name. The longer one ends after its launch is written."""
    source = f"""
        world = nccl.init_rank(0xABC, 0, 2, blocking=False)
        world.call("AllReduce", 1, 0, duration={kernel_ms} * MS); world.call("AllReduce", 2, 0)"""
    assert seen(record_nccl(lab, builds, source), "bytes sequence") == [(4, 0), (8, 1)]


@pytest.mark.parametrize("release", ["2.26", "2.27", "2.30"])
def test_a_send_and_its_receive_in_one_thread(lab, builds, release):
    source = """
        sender, receiver = nccl.init_all(0xABC, 2, devices=[1, 0])
        with nccl.grouped(): sender.call("Send", 5, 1); receiver.call("Recv", 5, 0)"""
    labels = seen(
        record_nccl(lab, builds, source, release), "device collective group_rank peer bytes"
    )
    paired = sum(it["paired"] for it in report(lab, lab.output)["collectives"])
    if release == "2.26":
        assert labels == [(it, "send_recv", None, None, None) for it in [0, 1]] and paired == 0
    else:
        assert labels == [(0, "recv", 1, 0, 20), (1, "send", 0, 1, 20)] and paired == 2


def test_two_communicators_of_two_ranks_each(lab, builds):
    source = """
        higher, lower = nccl.init_all(0xB, 2), nccl.init_all(0xA, 2)
        with nccl.grouped():
            for rank in [1, 0]: higher[rank].call("AllReduce", 1, 0)
            for rank in [0, 1]: lower[rank].call("AllReduce", 2, 0)"""
    assert seen(record_nccl(lab, builds, source), "communicator device group_rank bytes") == [
        *[("0xa", 1, 1, 8), ("0xa", 0, 0, 8)],
        *[("0xb", 0, 0, 4), ("0xb", 1, 1, 4)],
    ]


@pytest.mark.parametrize(
    ("release", "real_library", "labels"),
    [
        ("2.25", "2.25", [("0xb", 4, 11 * US), ("0xa", 8, 12 * US)]),
        ("2.26", "2.32", [("0xa", 8, 12 * US), ("0xb", 4, 11 * US)]),
        ("2.25", None, [(None, None, 11 * US), (None, None, 12 * US)]),
    ],
)
def test_the_order_of_communicators_depends_on_the_release(
    lab, builds, release, real_library, labels
):
    """A real library is loaded only to give its version. With none, the order is not known."""
    path = real_library and fetched(f"nccl-{real_library}") / "nvidia/nccl/lib/libnccl.so.2"
    source = f"""
        {f"c.CDLL('{path}')" if path else ""}
        higher, lower = nccl.init_rank(0xB, 0, 2), nccl.init_rank(0xA, 0, 2)
        with nccl.grouped():
            higher.call("AllReduce", 1, 0, duration=11 * US)
            lower.call("AllReduce", 2, 0, duration=12 * US)"""
    trace = record_nccl(lab, builds, source, release)
    assert trace.tuples("SELECT communicator, bytes, dur FROM gpufetto_collective ORDER BY ts") == (
        labels
    )


def test_a_communicator_of_one_rank_takes_no_kernel_of_its_group(lab, builds):
    source = """
        alone, world = nccl.init_rank(0xA, 0, 1), nccl.init_rank(0xB, 0, 2)
        with nccl.grouped(): alone.call("AllReduce", 1, 0); world.call("AllReduce", 2, 0)"""
    assert seen(record_nccl(lab, builds, source), "communicator bytes") == [("0xb", 8)]
