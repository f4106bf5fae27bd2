"""Two real NCCL ranks. They take turns on one GPU, so their short times mean little."""

import collections
import json

import pytest
from harness import GPU_PYTHON, GPUFETTO, MS, ROOT
from harness.collectives import by_rank
from harness.lab import Puppet
from harness.report import report

PROGRAM = ROOT / "tests/gpu/programs/collectives.py"
TORCHRUN = [GPU_PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
JOB = [*TORCHRUN, "--nproc-per-node=2", PROGRAM]
PYTORCHS_NAMES = {"_allgather_base": "all_gather", "_reduce_scatter_base": "reduce_scatter"}
PYTORCHS_NAMES |= {"allreduce": "all_reduce", "all_gather": "all_gather", "broadcast": "broadcast"}
SIZES = {"Float": 4, "Long": 8, "Int": 4, "Byte": 1}


def line_of(comment):
    lines = PROGRAM.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return number


def by_pytorch(path):
    """Each collective's operation and bytes, in order."""
    events = json.loads(path.read_text())["traceEvents"]
    kernels = [it["args"] for it in events if it.get("cat") == "kernel" and "nccl" in it["name"]]
    return [
        (
            PYTORCHS_NAMES[it["Collective name"]],
            max(it["In msg nelems"], it["Out msg nelems"]) * SIZES[it["dtype"]],
        )
        for it in sorted(kernels, key=lambda it: it["correlation"])
    ]


def sizes(kernels):
    return [(it["collective"], it["bytes"]) for it in kernels]


@pytest.mark.parametrize("scene", ["ddp", "fsdp"])
def test_operations_and_bytes_equal_pytorchs_also_in_a_late_session(gpu, scene):
    gpu.run(*JOB, scene, "profile")
    expected = [by_pytorch(gpu.folder / f"rank{rank}.json") for rank in (0, 1)]
    ranks = by_rank(gpu.record([*JOB, scene]))
    assert [sizes(kernels) for kernels in ranks] == expected and len(expected[0]) >= 72
    for rank, kernels in enumerate(ranks):
        assert [it["sequence"] for it in kernels] == list(range(len(kernels)))
        assert {(it["group_rank"], it["group_size"]) for it in kernels} == {(rank, 2)}
        assert all(it["algorithm"] and it["protocol"] and "data_type" in it for it in kernels[-6:])
    totals = [
        collections.Counter(
            {(it["operation"], it["bytes"]): it["paired"] for it in result["collectives"]}
        )
        for result in [report(gpu, gpu.output), report(gpu, "rank0.json", "rank1.json")]
    ]
    assert totals[0] == totals[1] == collections.Counter(expected[0] + expected[1])

    job = Puppet(gpu.spawn(GPUFETTO, "run", "--", *JOB, scene, "for-ever"))
    gpu.gpufetto("record", "-o", gpu.output, "--pid", job.pid, "--duration", "2s")
    (gpu.folder / "stop").touch()
    job.finish()
    # Every step ends with the vote, and from the third on they are all alike.
    votes = [index for index, it in enumerate(expected[0]) if it == ("all_reduce", 8)]
    period, start = votes[-1] - votes[-2], votes[-2] + 1
    for kernels in by_rank(gpu.load()):
        assert len(kernels) > 4 * period and kernels[0]["sequence"] > 200 * period
        in_step = [start + (it["sequence"] - start) % period for it in kernels]
        assert sizes(kernels) == [expected[0][index] for index in in_step]


def test_every_kind_of_call(gpu):
    ranks = by_rank(gpu.record([*JOB, "calls"]))
    for rank, kernels in enumerate(ranks):
        assert sizes(kernels) == [
            ("all_reduce", 4),
            ("all_reduce", 2000),
            ("broadcast", 1200),
            ("all_gather", 4000),
            ("reduce_scatter", 4800),
            ("all_reduce", 120),
            ("all_to_all", 1600),
            ("all_to_allv", 560),
            ("recv" if rank else "send", 200),
            ("send_recv", 360),
            *[("all_reduce", 3108)] * 3,
            ("all_reduce", 20),
        ]
        assert {(it["group_rank"], it["group_size"]) for it in kernels} == {(rank, 2)}
        _, most, broadcast, gather, _, grouped, _, _, message, *_ = kernels
        assert (most["data_type"], most["reduction"], broadcast["root"]) == ("bfloat16", "max", 1)
        assert gather["communicator"] == kernels[0]["communicator"] != most["communicator"]
        assert (grouped["grouped_calls"], message["peer"]) == (2, 1 - rank)
        assert [it["replay"] for it in kernels[-4:-1]] == [0, 1, 2]
    assert all(it["paired"] == it["count"] for it in report(gpu, gpu.output)["collectives"])


def test_the_kernels_of_a_split_group_share_its_size(gpu):
    trace = gpu.record([*JOB, "split"], env={"NCCL_WORK_FIFO_BYTES": "8192"})
    parts = trace.count("name GLOB 'nccl*'") // 2
    rows = trace.tuples("SELECT group_rank, bytes, parts FROM gpufetto_collective ORDER BY 1")
    assert parts > 1 and rows == [(0, 4000, parts), (1, 4000, parts)]
    (total,) = report(gpu, gpu.output)["collectives"]
    assert (total["bytes"], total["paired"]) == (4000, 2)


def test_spawned_workers_that_inherit_a_rank_get_their_own(gpu, python):
    program = python("""
        import os, time, torch
        def worker(index):
            os.environ |= {"NCCL_HOSTID": str(index), "NCCL_SOCKET_IFNAME": "lo"}
            store = f"file://{os.getcwd()}/store"
            torch.distributed.init_process_group("nccl", store, rank=index, world_size=2)
            values = torch.ones(1000, device="cuda")
            for _ in range(24):
                with torch.profiler.record_function("step"):
                    time.sleep(0.05 * index)
                    torch.distributed.all_reduce(values.neg_()); values[0].item()
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(worker, nprocs=2)""")
    gpu.run(*gpu.record_command(program), env={"SLURM_PROCID": "0"})
    result = report(gpu, gpu.output)
    assert [it["rank"] for it in result["ranks"]] == [0, 1]
    assert [it["rank"] for it in result["stragglers"]] == [1]


def test_communicators_that_do_not_block(gpu):
    blocking, other = [
        by_rank(gpu.record([*JOB, "ddp"], env={"TORCH_NCCL_USE_COMM_NONBLOCKING": it}))
        for it in "01"
    ]
    assert [sizes(it) for it in blocking] == [sizes(it) for it in other]
    launchers = "SELECT count(DISTINCT launch_utid) AS n FROM gpufetto_work WHERE name GLOB 'nccl*'"
    assert gpu.load().value(launchers) > 4


def test_a_sites_plugin_stays_and_sizes_are_still_known(gpu):
    ranks = by_rank(gpu.record([*JOB, "ddp"], env={"NCCL_PROFILER_PLUGIN": "none"}))
    for rank, kernels in enumerate(ranks):
        assert {(it["group_rank"], "algorithm" in it) for it in kernels} == {(rank, False)}
    assert sizes(ranks[0]) == sizes(ranks[1])


@pytest.mark.parametrize(
    ("scene", "delay", "cause", "comment"),
    [
        ("ddp", "sleep", "host_stall", "the sleep"),
        ("fsdp", "sleep", "host_stall", "the sleep"),
        ("ddp", "spin", "compute", "the spin"),
        ("ddp", "loader", "input_stall", None),
    ],
)
def test_a_planted_delay_is_blamed_on_its_rank_and_line(gpu, scene, delay, cause, comment):
    gpu.run(*gpu.record_command([*JOB, scene, delay]))
    result = report(gpu, gpu.output)
    print(gpu.gpufetto("report", gpu.output).stdout[:2500])
    (straggler,) = result["stragglers"]
    assert (straggler["rank"], straggler["cause"]) == (1, cause)
    assert straggler["cause_ns"] == pytest.approx(50 * MS, rel=0.1)
    # On a shared GPU, a kernel that spins makes the other rank some milliseconds later too.
    assert delay == "spin" or straggler["late_ns"] == pytest.approx(50 * MS, rel=0.1)
    if comment:
        assert straggler["source"]["line"] == line_of(comment)
    assert result["findings"][0]["kind"] == "straggler"
    assert ("DataLoader" in result["findings"][0]["summary"]) == (delay == "loader")


def test_a_rank_that_never_arrives_is_named(gpu):
    gpu.run(*gpu.record_command([*JOB, "hang"]))
    (absence,) = report(gpu, gpu.output)["absences"]
    (absent,) = absence["absent"]
    assert (absent["rank"], absence["sequence"]) == (1, 3)
    assert absence["source"]["line"] == line_of("entered")
