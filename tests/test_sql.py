"""sql/gpufetto.sql gives the same figures as `report`, on converted files with known answers."""

import pytest
from harness import DATA, MS, US
from harness.collectives import kernels
from harness.convert import convert, kineto, launch
from harness.job import Cluster, Job, compute
from harness.report import assert_perfetto_agrees, causes, report

pytestmark = pytest.mark.no_standins

FAULTS = DATA / "faults"


def converted(lab, path):
    convert(lab, path)
    return assert_perfetto_agrees(lab, lab.output)


def test_a_wait_with_no_known_source_is_still_a_wait(each):
    streams = converted(each, FAULTS / "wait-without-sync-rows.json")[0]["streams"]
    (lane,) = [lane for lane in streams if lane["stream"] == 7]
    assert causes(lane)["waiting for an event, source unknown"] == 997 * US


@pytest.mark.parametrize("pids", [[100], [100, 200]])
@pytest.mark.parametrize("flags", [[], ["--from", "1000010us"]])
def test_a_pause_between_windows_is_not_idle_time(each, pids, flags):
    def window(start):
        launches = enumerate(pids * 3, 1)
        return kineto([it for n, pid in launches for it in launch("k", n, start + 100 * n, pid)])

    convert(each, window(0), window(1_000_000), window(2_000_000), flags=flags)
    (gpu,) = assert_perfetto_agrees(each, each.output)[0]["gpus"]
    windows, gaps_in_a_window = 2 if flags else 3, 3 * len(pids) - 1
    assert gpu["idle_ns"] == windows * gaps_in_a_window * 80 * US


def test_communication_need_not_be_nccl(each):
    (row,) = converted(each, FAULTS / "comm-not-nccl.json")[0]["communication"]
    assert (row["total_ns"], row["overlapped_ns"]) == (200 * US, 50 * US)


def test_annotations_are_ranges(each):
    ours, trace = converted(each, FAULTS / "annotation-range.json")
    assert [work.range_name for work in trace.work()] == ["forward", "optimizer"]
    assert [(row["name"], row["gpu_ns"]) for row in ours["ranges"]] == [
        ("forward", 100 * US),
        ("optimizer", 100 * US),
    ]


def test_each_collective_says_whom_it_waited_for_and_how_long(each):
    def rank_2_sorts(job, _step):
        if job.rank == 2:
            job.launch("radix_sort", 20_000)
        compute(job)

    def communicate(cluster):
        cluster.collective()
        cluster.collective("_allgather_base", 1_000_000, transfer=200)

    folder = Cluster(4).steps(rank_2_sorts, 10, communicate).save(each.folder / "job")
    ours, trace = converted(each, folder)
    assert ours["collectives"] == report(each, folder)["collectives"]
    told = [(it["last_rank"], it["wait_ns"]) for it in kernels(trace, "operation = 'all_reduce'")]
    assert sorted(told) == [(2, 0)] * 10 + [(2, 20 * MS)] * 30


def test_communication_kernels_are_known_by_their_names(each):
    job = Job()
    for name in [
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)",
        "void c10d::symmetric_memory::barrier_kernel(unsigned int**)",
        "void sglang::cross_device_reduce_2stage<half, 8>(RankData*)",
        "void deep_ep::intranode::combine<8>(int4* recv_x)",
        "void dpsk::ep::internode::dispatch<false, 8>(int4*)",
        "nvshmemi_signal_op_kernel",
        "small_gather_kernel",
    ]:
        job.host(100), job.launch(name, 10)
    ours, _ = converted(each, job.save(each.folder / "job.json"))
    assert ours["communication"][0]["total_ns"] == 6 * 10 * US
