"""What Perfetto sees in the files that `gpufetto convert` writes."""

import gzip

from harness import DATA, ROOT, US
from harness.convert import convert, launches
from harness.job import Job
from harness.upstream import stacks

SAMPLE = (ROOT / "tests/data/kineto.json").read_bytes()
BASE = 1_790_000_000_000_000_000


def test_rocprofv3_calls_copies_and_markers(lab):
    trace = convert(lab, ROOT / "tests/data/rocprofv3.json")
    assert trace.arrows() == [
        ("hipLaunchKernel", "gemm()"),
        ("hipMemcpyAsync", "MEMORY_COPY_DEVICE_TO_HOST"),
    ]
    kernel, copy = trace.work()
    assert (trace.args(kernel)["launch.grid_size.x"], copy.direction, copy.bytes, copy.stream) == (
        4,
        "DtoH",
        64,
        2,
    )
    assert trace.slices("step")[0].dur == 9000


def test_all_that_kineto_writes_is_kept(each):
    trace = convert(each, SAMPLE)
    assert trace.arrows() == [
        ("aten::mm", "MmBackward0"),
        ("cudaLaunchKernel", "gemm"),
        ("cudaLaunchKernel", "ncclDevKernel_AllReduce"),
        ("cudaMemcpyAsync", "Memcpy DtoH (Device -> Pinned)"),
        ("gemm", "ncclDevKernel_AllReduce"),
        ("ncclDevKernel_AllReduce", "cudaDeviceSynchronize"),
    ]
    gemm, collective = trace.work("kind = 'kernel'")
    assert (gemm.ts, gemm.dur) == (BASE + 7_310_765_000_030_001, 50_003)
    assert (
        trace.args(collective).items()
        >= {"Collective name": "allreduce", "Group size": 2, "launch.grid_size.x": 8}.items()
    )
    assert trace.args(trace.slices("aten::mm")[0])["Input Dims"] == "[[2,3],[3,4]]"
    assert (
        trace.args(trace.slices("cudaStreamWaitEvent")[0])["wait_on_cuda_event_record_corr_id"] == 2
    )
    assert [
        len(trace.slices(name)) for name in ["forward", "train.py(3): step", "[memory]", "paired"]
    ] == [2, 1, 1, 1]
    assert trace.tuples(
        "SELECT name, value FROM counter JOIN counter_track t ON t.id = track_id"
    ) == [("power watts", 310.5)]
    assert trace.tuples(
        "SELECT p.name, t.name AS thread FROM thread t JOIN process p USING (upid) WHERE tid = 100"
    ) == [("python (rank 0)", "main (rank 0)")]


def own_arrows(trace):
    return trace.rows("""
        SELECT p.name, count() AS n, min(gpu) AS gpu, min(w.ts) AS ts
        FROM gpufetto_work w JOIN thread ON utid = launch_utid AND thread.upid = w.upid
        JOIN process p ON p.upid = w.upid
        GROUP BY w.upid ORDER BY 4""")


def test_a_folder_of_ranks_with_equal_ids_makes_one_timeline(each):
    (each.folder / "logs").mkdir()
    for rank in range(3):
        moved = SAMPLE.replace(b'"rank": 0', b'"rank": %d' % rank).replace(
            b"%d" % BASE, b"%d" % (BASE + rank * 7)
        )
        (each.folder / f"logs/rank{rank}.json.gz").write_bytes(gzip.compress(moved))
    trace = convert(each, each.folder / "logs")
    ranks = own_arrows(trace)
    assert [(r.name, r.n, r.gpu, r.ts - ranks[0].ts) for r in ranks] == [
        (f"python (rank {n})", 3, n, 7 * n) for n in range(3)
    ]
    assert len(trace.arrows()) == 3 * 6


def test_our_own_files_from_several_hosts_merge_by_wall_clock(each):
    source = """
        init(); print(time.time_ns())
        launch(stream=1); record(5, stream=1); wait(2, 5); launch(stream=2); sync()"""
    began = int(each.run(*each.record_command(source, "--no-compress")).stdout)
    here = each.output.rename(each.folder / "here.pftrace")
    # The same pids and ids, on other GPUs.
    there = each.folder / "there.pftrace"
    there.write_bytes(here.read_bytes().replace(b"\xa0" * 16, b"\xb0" * 16))
    assert "4 kernels" in each.gpufetto("convert", here, there, "-o", each.output).stderr
    trace = each.load()
    first, second = own_arrows(trace)
    assert (first.n, second.n, first.ts) == (2, 2, second.ts) and first.gpu != second.gpu
    assert 0 <= first.ts - began < 5e9 and len(trace.arrows()) == 2 * 4


def test_two_windows_of_one_worker_share_its_process_and_row(each):
    trace = convert(each, DATA / "faults/two-windows")
    assert trace.tuples("""
        SELECT count(DISTINCT upid) AS processes, count(DISTINCT track_id) AS tracks,
            count(launch_id) AS launched
        FROM gpufetto_work JOIN slice USING (id)""") == [(1, 1, 4)]


def test_merged_ranks_get_a_process_each(each):
    trace = convert(each, DATA / "faults/merged-labelled-pids.json")
    assert launches(trace) == [("rank0_kernel", 100, 1000), ("rank1_kernel", 101, 1500)]
    assert len(trace.arrows()) == 2


def test_a_launchs_stack_weighs_as_much_as_its_work(lab):
    job = Job()
    with job.range("train.py(10): step", "python_function"):
        job.launch("gemm", 1500), job.launch("reduce", 500)
    convert(lab, job.save(lab.folder / "job.json"))
    assert [(event.frames, event.weight) for event in stacks(lab.output)] == [
        ((("train.py", "step", 10),), weight * US) for weight in [1500, 500]
    ]
