"""RCCL's calls, on stand-ins for ROCm's libraries. Nothing here runs on AMD hardware."""

from harness import amd
from harness.collectives import by_rank, seen
from harness.report import report

PROGRAM = """
    import hip, rccl
    hip.load("ncclDevKernel_Generic"); rank = int(os.environ["RANK"])
    world = rccl.init_rank(b"job", rank, 2); own = rccl.split(world, rank, 0, 1)
    both = rccl.split(world, 5, 1 - rank, 2)
    rccl.call("AllReduce", None, None, 100, 9, 2, world, None, body=rccl.launch)
    rccl.call("AllGather", None, None, 10, 7, both, None, body=rccl.launch)
    rccl.call("Reduce", None, None, 3, 4, 0, 0, own, None, body=rccl.launch)
    def exchange():
        rccl.call("GroupStart")
        for function in ["Send", "Recv"]: rccl.call(function, None, 6, 0, 1 - rank, world, None)
        rccl.call("GroupEnd", body=rccl.launch)
    exchange()
    # RCCL makes these two of its own public functions.
    rccl.call("AllToAll", None, None, 4, 2, world, None, body=exchange)
    counts = (u64 * 2)(5, 7)
    rccl.call("AllToAllv", None, c.addressof(counts), *[None] * 4, 6, world, None, body=exchange)
    rccl.launch(); hip.sync()"""


def record_both(lab, builds, major):
    both = ["sh", "-c", 'RANK=1 "$@" & RANK=0 "$@"; wait', "sh", *lab.program(PROGRAM)]
    return lab.record(both, env=amd.environment(builds, major))


def test_both_ranks_agree_on_communicators_and_numbers(lab, builds):
    ranks = by_rank(record_both(lab, builds, 7))
    keys = ["collective", "bytes", "data_type", "sequence", "group_rank", "group_size"]
    for rank, kernels in enumerate(ranks):
        assert [tuple(it[key] for key in keys) for it in kernels] == [
            ("all_reduce", 200, "bfloat16", 0, rank, 2),
            ("all_gather", 80, "float32", 0, 1 - rank, 2),
            ("reduce", 24, "int64", 0, 0, 1),
            ("send_recv", 6, "int8", 0, rank, 2),
            ("all_to_all", 32, "int32", 1, rank, 2),
            ("all_to_allv", 24, "float16", 2, rank, 2),
        ]
    first, second = [[it["communicator"] for it in kernels[:3]] for kernels in ranks]
    assert first[:2] == second[:2] and len({*first, *second}) == 4
    assert sum(it["paired"] for it in report(lab, lab.output)["collectives"]) == 10


def test_the_ranks_of_one_thread_are_launched_in_reverse(lab, builds):
    """In RCCL's include/group.h, ncclGroupCommJoin puts each rank in front of its siblings."""
    source = """
        import hip, rccl
        hip.load("ncclDevKernel_Generic"); sender, receiver = rccl.init_all(2)
        rccl.call("GroupStart")
        rccl.call("Send", None, 6, 0, 1, sender, None)
        rccl.call("Recv", None, 6, 0, 0, receiver, None)
        def launch_both():
            for rank in [1, 0]: hip.launch(0x1000 << rank, gpu=rank, queue=1 + rank)
        rccl.call("GroupEnd", body=launch_both); hip.sync()"""
    trace = lab.record(source, env=amd.environment(builds, 7))
    assert seen(trace, "device collective group_rank") == [(1, "recv", 1), (0, "send", 0)]


def test_before_rocm_6_3_kernels_have_only_their_names(lab, builds):
    assert by_rank(record_both(lab, builds, 6)) == [[], []]
    (total,) = report(lab, lab.output)["collectives"]
    assert (total["count"], total["bytes"]) == (14, None)
