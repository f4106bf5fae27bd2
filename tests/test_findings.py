"""The findings and steps of `gpufetto report`, on jobs with one fault planted in each."""

import pytest
from harness import MS, US
from harness.job import Job, compute
from harness.report import CULPRITS, DATA, assert_culprit_is_named, kinds, named, report

UPLOAD = "Memcpy HtoD (Pinned -> Device)"


def on(lab, job, *flags):
    return report(lab, job.save(lab.folder / "job.json"), *flags)


def slow_loader(job, _):
    with job.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
        job.host(30_000)
    compute(job)


def slow_host(job, _):
    with job.range("logging"):
        job.host(30_000)
    compute(job)


def tiny_kernels(job, _):
    for _ in range(500):
        job.launch("add", 2)
        job.host(16)


def stray_read(job, _):
    compute(job)
    with job.range("aten::item", "cpu_op"):
        job.sync()
    job.host(4000)


def pageable_upload(job, _):
    job.copy("Memcpy HtoD (Pageable -> Device)", 5000, 50 << 20)
    compute(job)


def exposed_upload(job, _):
    job.copy(UPLOAD, 5000, 250 << 20)
    compute(job)


def slow_call(name):
    return lambda job, _: (job.call(name, 16_000), compute(job))


def exposed_all_reduce(job, _):
    compute(job)
    job.launch("ncclDevKernel_AllReduce", 3000)


@pytest.mark.parametrize(
    ("body", "kind", "cost_ms", "evidence"),
    [
        (slow_loader, "input_stall", 20, "DataLoader"),
        (slow_host, "host_stall", 20, "logging"),
        (tiny_kernels, "launch_bound", 9, "500 kernels a step"),
        (stray_read, "synchronization", 4, "aten::item"),
        (pageable_upload, "pageable_copy", 5, "Pageable"),
        (exposed_upload, "exposed_copy", 5, "GB/s"),
        (slow_call("cudaMalloc"), "allocation", 6, "cudaMalloc"),
        (slow_call("cuModuleLoadData"), "module_load", 6, "cuModuleLoadData"),
        (exposed_all_reduce, "exposed_communication", 3, "ncclDevKernel_AllReduce"),
    ],
)
def test_a_planted_fault_is_the_only_finding(lab, body, kind, cost_ms, evidence):
    (finding,) = on(lab, Job().steps(body))["findings"]
    assert finding["kind"] == kind and evidence in finding["evidence"]
    assert finding["cost_ns"] == pytest.approx(cost_ms * MS, rel=0.02)
    assert finding["advice"] and finding["duration_ns"] > 0


@pytest.mark.parametrize(("has_batch", "kind"), [(False, "input_stall"), (True, "host_stall")])
def test_a_stall_before_an_upload_is_for_input_unless_more_just_came(lab, has_batch, kind):
    def body(job, _):
        if has_batch:
            job.host(11_000)
            job.copy(UPLOAD, 2, 4096)
        job.host(60_000)
        compute(job)
        job.host(500)
        job.copy(UPLOAD, 2, 8)

    assert kinds(on(lab, Job().steps(body))["findings"]) == [kind]


def test_an_operators_upload_is_not_input_although_the_gpu_was_slow_to_resume(lab):
    """These are the times of FSDP on a GPU that two ranks share in slices of 2.4 ms."""

    def body(job, _):
        job.copy(UPLOAD, 2, 32_768)
        job.launch("multiply", 2)
        job.host(50_000)
        job.free_at[7] = job.now + 2400
        compute(job)
        job.host(1600)
        job.copy(UPLOAD, 2, 2128)
        job.host(12_000)

    assert kinds(on(lab, Job().steps(body))["findings"])[0] == "host_stall"


def test_findings_are_ranked_by_their_cost(lab):
    def body(job, step):
        exposed_all_reduce(job, step)
        job.copy(UPLOAD, 8000, 1 << 28)

    assert kinds(on(lab, Job().steps(body))["findings"]) == [
        "exposed_copy",
        "exposed_communication",
    ]


def test_what_hides_behind_compute_or_in_warm_up_is_no_finding(lab):
    def body(job, step):
        if step < 2:
            job.call("cudaMalloc", 300_000)
        job.copy(UPLOAD, 4000, 1 << 27, stream=8)
        compute(job)
        job.launch("ncclDevKernel_AllReduce", 3000, stream=9)
        job.host(9900)

    result = on(lab, Job().steps(body))
    assert (result["findings"], result["warnings"], result["steps"][0]["warm_up"]) == ([], [], 2)
    assert "No findings" in lab.gpufetto("report", lab.folder / "job.json").stdout


def test_a_slow_step_is_an_outlier_with_its_place(lab):
    def body(job, step):
        job.host(200_000 * (step == 14))
        compute(job)
        job.sync()

    result = on(lab, Job().steps(body, 20))
    ((finding,), (steps,)) = result["findings"], result["steps"]
    assert finding["kind"] == "slow_steps"
    assert finding["cost_ns"] == pytest.approx(200 * MS / 20, rel=0.01)
    (outlier,) = steps["outliers"]
    assert (outlier["step"], outlier["duration_ns"]) == (14, steps["median_ns"] + 200 * MS)
    assert outlier["at_ns"] == finding["at_ns"] == sum(steps["durations_ns"][:14])


@pytest.mark.parametrize(
    ("name", "flags", "found"),
    [
        ("ProfilerStep#{}", [], "ProfilerStep"),
        ("Optimizer.step#Adam.step", [], "Optimizer.step#Adam.step"),
        ("round", ["--step", "round"], "round"),
        (None, [], None),
    ],
)
def test_steps_are_the_gpus_however_far_the_host_runs_ahead(lab, name, flags, found):
    (steps,) = on(lab, Job().steps(compute, 12, name), *flags)["steps"]
    assert (steps["range"], steps["median_ns"]) == (found, 10 * MS) and steps["count"] >= 11


def test_the_critical_path_leaves_out_what_ran_beside_it(lab):
    def body(job, _):
        job.host(2000)
        job.copy(UPLOAD, 1500, 1 << 26)
        job.launch("ncclDevKernel_Hidden", 5000, stream=9)
        exposed_all_reduce(job, None)
        job.sync()

    (path,) = on(lab, Job().steps(body))["critical_path"]
    parts = [path[f"{part}_ns"] for part in ["compute", "communication", "copies", "host"]]
    assert parts[:3] == [10 * MS, 3 * MS, 1500 * US] and sum(parts) == path["duration_ns"]
    assert parts[3] == pytest.approx(2 * MS, rel=0.01)


def test_synchronizations_say_where_they_came_from(lab):
    sync = named(on(lab, Job().steps(stray_read))["syncs"], "cudaDeviceSynchronize")
    (source,) = sync["sources"]
    assert (source["range"], source["count"]) == ("ProfilerStep > aten::item", 12)
    assert sync["blocked_ns"] == pytest.approx(12 * 10 * MS, rel=0.01)
    assert sync["idle_after_ns"] == pytest.approx(11 * 4 * MS, rel=0.01)


@pytest.mark.parametrize("name", ["healthy", *CULPRITS])
def test_in_traces_from_an_h100_the_first_finding_is_the_planted_fault(lab, name):
    assert_culprit_is_named(lab, DATA / "culprits", name)
