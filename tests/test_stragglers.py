"""Collectives across the ranks of made-up jobs, whose every time is known."""

import json

import pytest
from harness import MS, US, shared
from harness.collectives import kernels
from harness.job import Cluster, compute
from harness.report import DATA, assert_perfetto_agrees, kinds, report


def late(ranks, delay):
    """A step in which these ranks first do `delay`."""

    def body(job, step):
        with job.python("train.py(10): step"):
            if job.rank in ranks:
                delay(job, step)
            compute(job)

    return body


def loading(job, _step):
    with job.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
        job.host(48_000)


def stalling(job, _step):
    job.host(30_000)


def sorting(job, _step):
    """Entering the function takes a microsecond too."""
    with job.python("data.py(77): sort_by_length"):
        job.launch("radix_sort", 19_999)


def reported(lab, cluster, *flags):
    return report(lab, cluster.save(lab.folder / "job"), *flags)


def blamed(result):
    return [(it["rank"], it["cause"]) for it in result["stragglers"]]


@pytest.mark.parametrize("numbered", [True, False])
def test_the_straggler_is_named_whatever_the_clocks_say(lab, numbered):
    cluster = Cluster(8, numbered).steps(
        late([5], lambda job, step: step != 7 and loading(job, step))
    )
    true = reported(lab, cluster)
    for job in cluster.jobs:
        job.clock_error = (job.rank * 7 % 8 - 4) * 3_000_000
    skewed = reported(lab, cluster)
    for result in [true, skewed]:
        first = result["findings"][0]
        assert first["summary"] == (
            "Rank 5 arrives 48.0 ms late at 92% of all-reduces; it was waiting for its DataLoader."
        )
        assert "holds up 7 other ranks" in first["evidence"] and "DataLoader" in first["advice"]
        assert first["cost_ns"] == pytest.approx(48 * MS * 11 / 12, rel=0.001)
    assert [true[key] for key in ["collectives", "ranks"]] == [
        skewed[key] for key in ["collectives", "ranks"]
    ]
    by_step = true["ranks"][5]["late_by_step_ns"]
    assert [round(ns / MS) for ns in by_step] == [48] * 7 + [0] + [48] * 4


def test_time_is_split_and_gives_bandwidths(each):
    def communicate(cluster):
        cluster.collective()
        cluster.collective("_allgather_base", 1_000_000, transfer=200)

    cluster = Cluster(4).steps(late([2], sorting), 10, communicate)
    each.gpufetto(
        "convert", cluster.save(each.folder / "job"), "-o", each.output, "--layout", each.layout
    )
    ours, trace = assert_perfetto_agrees(each, each.output)
    reduce, gather = ours["collectives"]
    assert ours["collectives"] == report(each, "job")["collectives"]
    assert reduce == {
        **{"operation": "all_reduce", "communicator": "4", "bytes": 10**6, "group_size": 4},
        **{"data_type": "float32", "algorithm": None, "ranks": 4, "count": 40, "paired": 40},
        **{
            "total_ns": 604 * MS,
            "wait_ns": 600 * MS,
            "transfer_ns": 4 * MS,
            "exposed_ns": 604 * MS,
        },
        **{"algorithm_gb_per_s": 10, "bus_gb_per_s": 15},
    }
    assert (gather["wait_ns"], gather["algorithm_gb_per_s"], gather["bus_gb_per_s"]) == (0, 20, 15)
    told = [(it["last_rank"], it["wait_ns"]) for it in kernels(trace, "operation = 'all_reduce'")]
    assert sorted(told) == [(2, 0)] * 10 + [(2, 20 * MS)] * 30
    (straggler,) = ours["stragglers"]
    assert (straggler["cause"], straggler["source"]["line"]) == ("compute", 77)
    assert "due to radix_sort" in ours["findings"][0]["evidence"]


def test_what_compute_hides_is_not_exposed(lab):
    def communicate(cluster):
        for job in cluster.jobs:
            job.sync(), job.launch("beside", 304, stream=9)
        cluster.collective(transfer=1000)

    (total,) = reported(lab, Cluster(2).steps(compute, 5, communicate))["collectives"]
    assert (total["total_ns"], total["exposed_ns"]) == (10 * MS, 7 * MS)


def test_a_stall_lies_between_two_lines_even_after_a_long_wait(lab):
    """The wait at the end of each step is longer than the stall, and must not get its blame."""

    def body(job, _step):
        with job.python("train.py(1): load"):
            job.call("cudaEventRecord")
        job.host(5000 * (job.rank == 1))
        with job.python("train.py(2): upload"):
            job.call("cudaEventRecord")
        with job.python("train.py(3): forward"):
            compute(job)

    result = reported(lab, Cluster(2).steps(body))
    (it,) = result["stragglers"]
    assert (it["cause"], it["after"]["line"], it["source"]["line"]) == ("host_stall", 1, 2)
    (finding,) = [it for it in result["findings"] if it["kind"] == "straggler"]
    assert "between train.py:1 (load) and train.py:2 (upload)" in finding["evidence"]


def test_a_stall_that_looks_like_input_in_a_few_steps_is_one_cause(lab):
    def body(job, step):
        job.host(30_000 * (job.rank == 1))
        job.launch("add", 2)
        if step % 3 == 0:
            job.copy("Memcpy HtoD (Pinned -> Device)", 2, 8)
        compute(job)

    result = reported(lab, Cluster(2).steps(body))
    (it,) = result["stragglers"]
    assert it["cause"] == "host_stall" and it["cause_ns"] == pytest.approx(30 * MS, rel=0.02)
    assert "input_stall" in kinds(result["findings"])


def test_all_the_ranks_of_a_slow_host_are_late(lab):
    result = reported(lab, Cluster(8).steps(late([4, 5, 6, 7], stalling)))
    assert blamed(result) == [(rank, "host_stall") for rank in [4, 5, 6, 7]]
    assert "Also late: rank 5, rank 6, rank 7." in result["findings"][0]["evidence"]


def test_those_whom_the_straggler_held_up_are_not_blamed(lab):
    def communicate(cluster):
        for first in [0, 4]:
            cluster.collective(ranks=range(first, first + 4))
        for first in range(4):
            cluster.collective(ranks=[first, first + 4])

    result = reported(lab, Cluster(8).steps(late([6], stalling), communicate=communicate))
    assert blamed(result) == [(6, "host_stall")]
    assert result["stragglers"][0]["cost_ns"] == 30 * MS
    assert all(it["paired"] == it["count"] for it in result["collectives"])


def test_where_ranks_take_turns_or_are_even_none_is_blamed(lab):
    def in_turns(job, step):
        job.host(8000 * (job.rank == step % 4)), compute(job)

    for body, is_waiting in [(in_turns, True), (compute, False)]:
        result = reported(lab, Cluster(4).steps(body))
        assert result["stragglers"] == [] and "straggler" not in kinds(result["findings"])
        assert (result["collectives"][0]["wait_ns"] > 0) == is_waiting


def test_one_long_delay_counts_too(lab):
    once = late([1], lambda job, step: job.host(500_000 * (step == 9)))
    (it,) = reported(lab, Cluster(2).steps(once))["stragglers"]
    assert (it["cause"], it["late_ns"], it["share"]) == ("host_stall", 500 * MS, 1 / 12)


def test_a_rank_alone_still_shows_whom_it_waited_for(lab):
    result = reported(lab, Cluster(4).steps(late([2], stalling)), "--rank", "0")
    (total,), (rank,) = result["collectives"], result["ranks"]
    assert (total["count"], total["wait_ns"], rank["last"]) == (12, 12 * 30 * MS, 0)


@pytest.mark.parametrize(("transfer", "is_hang"), [(600_000_000, True), (100, False)])
def test_a_missing_collective_matters_only_if_the_others_hung(lab, transfer, is_hang):
    """Otherwise its recording has only ended a moment earlier."""
    cluster = Cluster(4).steps(compute)
    with cluster.jobs[2].python("train.py(90): evaluate"):
        cluster.jobs[2].launch("accuracy")
    cluster.collective("_allgather_base", transfer=transfer, absent=[2])
    result = reported(lab, cluster)
    assert ("missing_rank" in kinds(result["findings"])) == bool(result["absences"]) == is_hang
    if is_hang:
        first = result["findings"][0]
        assert (
            first["summary"]
            == "Rank 2 never reached all-gather number 12, which 3 other ranks entered."
        )
        assert (first["rank"], first["source"]["line"]) == (2, 90)


def test_the_page_shows_ranks_against_steps(lab, ui):
    reported(
        lab,
        Cluster(70).steps(late([41], lambda job, step: job.host(30_000 * (step > 8))), 12),
        "--html",
        "page.html",
    )
    page = ui.browser.new_page()
    page.goto((lab.folder / "page.html").as_uri())
    cells = page.locator("#ranks .rank div").evaluate_all(
        "cells => cells.map(it => [it.title, getComputedStyle(it).backgroundColor])"
    )
    page.close()
    hot = [title for title, color in cells if color != cells[0][1]]
    assert len(cells) == 35 * 12
    assert hot == [f"rank 41, GPU 41, step {step}: 30.0 ms" for step in (9, 10, 11)]


def test_communication_that_is_not_nccls(lab):
    result = report(lab, shared("traces/nvidia-b200-multimem.json.gz"))
    multimem, gather = result["collectives"]
    assert (multimem["operation"], multimem["count"]) == ("all_reduce", 73)
    assert round(multimem["total_ns"] / US) == 2120
    assert (gather["bytes"], gather["group_size"], gather["data_type"]) == (402_176, 8, "bfloat16")
    assert result["communication"][0]["total_ns"] == multimem["total_ns"] + gather["total_ns"]


def test_kernels_are_known_by_their_names(each):
    names = {
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)": "all_reduce",
        "void c10d::symmetric_memory::barrier_kernel(unsigned int**)": "barrier",
        "void sglang::cross_device_reduce_2stage<half, 8>(RankData*)": "all_reduce",
        "void deep_ep::intranode::combine<8>(int4* recv_x)": "other",
        "nvshmemi_signal_op_kernel": "other",
        "small_gather_kernel": None,
    }
    for name, operation in names.items():
        events = json.loads((DATA / "faults/comm-not-nccl.json").read_text())["traceEvents"][:2]
        (each.folder / "one.json").write_text(json.dumps([events[0], events[1] | {"name": name}]))
        assert [it["operation"] for it in report(each, "one.json")["collectives"]] == [
            operation
        ] * bool(operation)
    job = Cluster(1).jobs[0]
    for name in names:
        job.host(100), job.launch(name, 10)
    each.gpufetto(
        "convert", job.save(each.folder / "all.json"), "-o", each.output, "--layout", each.layout
    )
    assert assert_perfetto_agrees(each, each.output)[0]["communication"][0]["total_ns"] == 50 * US
