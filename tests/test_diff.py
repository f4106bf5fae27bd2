"""`gpufetto diff`."""

import json
import random

import pytest
from harness import MS, shared
from harness.job import Job, compute
from harness.report import DATA


def diff(lab, before, after, *flags, status=0):
    paths = [
        side.save(lab.folder / name) if isinstance(side, Job) else side
        for side, name in [(before, "before.json"), (after, "after.json")]
    ]
    return json.loads(lab.gpufetto("diff", *paths, "--json", *flags, status=status).stdout)


def changes(result):
    return [(row["kind"], row["name"], row["status"]) for row in result["changes"]]


def jittery(seed, scale=1):
    """Steps of about 10 ms that vary by a fifth."""
    numbers = random.Random(seed)
    return Job().steps(lambda job, _: job.launch("gemm", scale * numbers.gauss(10_000, 2000)), 40)


def test_changes_are_for_a_step_and_the_largest_comes_first(lab):
    def changed(job, _):
        job.launch("embed", 1000)
        job.copy("Memcpy HtoD (Pinned -> Device)", 500, 1 << 20)
        for _ in range(4):
            job.launch("gemm", 3000)
        job.launch("fused_update", 800)

    result = diff(lab, Job().steps(compute, 10), Job().steps(changed, 30))
    assert [row for row in changes(result) if row[0] != "range"] == [
        ("kernel", "gemm", "slower"),
        ("kernel", "update", "gone"),
        ("kernel", "fused_update", "new"),
        ("copy", "Memcpy HtoD (Pinned -> Device)", "new"),
        ("idle", "waiting for a copy", "new"),
    ]
    sizes = [abs(row["change_ns"]) for row in result["changes"]]
    assert sizes == sorted(sizes, reverse=True) and 4 * MS in sizes
    assert ("range", "ProfilerStep", "slower") in changes(result)
    assert result["step"]["change_ns"] == pytest.approx(4.3 * MS, rel=0.001)
    text = lab.gpufetto("diff", "before.json", "after.json").stdout
    assert text.startswith("The step is 43") and "new kernel: fused_update" in text


def test_noise_is_no_change_and_fails_nothing(lab):
    result = diff(lab, jittery(5), jittery(1), "--fail-over", "0%")
    assert result["step"]["change_ns"] > 0.02 * result["step"]["before_ns"]
    assert (result["step"]["status"], result["changes"]) == ("same", [])


def test_only_a_step_that_is_slower_than_the_limit_exits_with_3(lab):
    slower = diff(lab, jittery(1), jittery(1, 1.3), "--fail-over", "5%", status=3)
    assert slower["step"]["status"] == "slower"
    diff(lab, jittery(1), jittery(1, 1.3), "--fail-over", "35%")
    diff(lab, jittery(1), jittery(1, 1.3))
    assert diff(lab, jittery(1, 1.3), jittery(1), "--fail-over", "5%")["step"]["status"] == "faster"
    wrong = lab.gpufetto("diff", "before.json", "after.json", "--fail-over", "much", status=2)
    assert "as in 5%" in wrong.stderr
    assert "gone.json" in lab.gpufetto("diff", "before.json", "gone.json", status=1).stderr


def test_traces_without_steps_are_compared_whole(lab):
    before, after = Job(), Job()
    before.launch("gemm", 1000)
    after.launch("gemm", 1500)
    result = diff(lab, before, after)
    assert result["step"]["change_ns"] == MS / 2 and "--step" in result["warnings"][0]["message"]


def test_a_trace_is_the_same_as_the_file_that_it_was_converted_from(lab):
    source = jittery(1).save(lab.folder / "job.json")
    lab.gpufetto("convert", source, "-o", lab.output)
    result = diff(lab, source, lab.output)
    assert (result["step"]["change_ns"], result["changes"]) == (0, [])


def test_a_stray_read_on_a_real_gpu(lab):
    traces = [DATA / f"culprits/{name}.pftrace" for name in ["healthy", "item"]]
    found = changes(diff(lab, *traces, "--fail-over", "5%", status=3))
    assert ("synchronization", "cudaStreamSynchronize", "new") in found[:2]


def test_added_synchronizations_come_first_and_no_kernel_is_slower(lab):
    traces = [shared(f"released/{name}.pftrace") for name in ["train", "train-more-syncs"]]
    result = diff(lab, *traces)
    first = result["changes"][0]
    assert (first["kind"], first["after_count"] - first["before_count"]) == ("synchronization", 48)
    assert not [row for row in changes(result) if row[::2] == ("kernel", "slower")]
