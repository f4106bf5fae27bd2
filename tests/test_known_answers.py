"""`gpufetto report` on files of earlier releases and other tools, whose answers are known."""

import json

import pytest
from harness import MS, US, shared
from harness.report import DATA, assert_perfetto_agrees, causes, kinds, named, report

FAULTS = DATA / "faults"
RELEASED = [
    "train",
    "train-more-syncs",
    "generate",
    "generate-operators",
    "ddp-two-ranks",
    "jax",
    "compiled-graphs",
    "demo-track-event",
]


def released(lab, name, *flags):
    return report(lab, shared(f"released/{name}.pftrace"), *flags)


def converted(lab, path):
    lab.gpufetto("convert", path, "-o", lab.output, "--layout", lab.layout)
    return assert_perfetto_agrees(lab, lab.output)


@pytest.mark.parametrize("name", RELEASED)
def test_the_first_releases_keys_and_values_stay(lab, name):
    def without_causes(rows):
        return sorted(json.dumps(row | {"idle": None}, sort_keys=True) for row in rows)

    now = released(lab, name)
    for key, rows in json.loads(shared(f"released/{name}.json").read_text()).items():
        assert without_causes(now[key]) == without_causes(rows), key


@pytest.mark.parametrize("name", RELEASED)
def test_perfetto_agrees_on_the_first_releases_traces(lab, name):
    ours, trace = converted(lab, shared(f"released/{name}.pftrace"))
    assert ours["gpus"] == released(lab, name)["gpus"]
    by_range = "SELECT range_name, sum(dur) AS ns FROM gpufetto_work WHERE range_name IS NOT NULL"
    assert dict(trace.tuples(f"{by_range} GROUP BY 1")) == {
        row["name"]: row["gpu_ns"] for row in ours["operators"]
    }


@pytest.mark.parametrize(
    "name", ["nvidia-h100-bert", "nvidia-a100-event-sync", "nvidia-multirank-rank0"]
)
def test_perfetto_agrees_on_real_kineto_files(lab, name):
    path = shared(f"traces/{name}.json.gz")
    assert converted(lab, path)[0] == report(lab, path, "--top", "100000")


def test_backward_owns_the_autograd_threads_work(lab):
    ranges = released(lab, "train")["ranges"]
    assert named(ranges, "backward")["gpu_ns"] == pytest.approx(48 * MS, rel=0.02)
    inside = [named(ranges, name) for name in ["forward", "backward", "optimizer"]]
    step = named(ranges, "step")
    assert step["gpu_ns"] == sum(row["gpu_ns"] for row in inside)
    assert {row["depth"] for row in inside} == {step["depth"] + 1}


def test_start_up_does_not_hide_that_decoding_is_launch_bound(lab):
    result = released(lab, "generate")
    assert kinds(result["findings"])[0] == "launch_bound" and result["steps"][0]["warm_up"] > 0


def test_an_operators_numbered_names_are_one(lab):
    result = released(lab, "generate-operators")
    assert named(result["operators"], "aten::mm")["count"] > 100
    assert not [row for row in result["ranges"] if "op_id" in row["name"]]
    assert named(result["syncs"], "cudaStreamSynchronize")["count"] == 37


def test_a_wait_is_followed_through_a_copy(lab):
    lanes = [lane for lane in released(lab, "ddp-two-ranks")["streams"] if lane["stream"] == 7]
    (lane,) = [lane for lane in lanes if lane["idle_ns"] // MS == 481]
    assert causes(lane)["waiting for another stream"] // MS == 456
    assert causes(lane)["another process had the GPU"] // MS == 24


def test_waits_from_outside_a_capture_range_raise_no_warning(lab):
    assert released(lab, "jax")["warnings"] == []


def test_replayed_nodes_keep_their_operators(lab):
    result = released(lab, "compiled-graphs", "--top", "1000")
    operators = [row for row in result["operators"] if row["name"].startswith(("aten::", "triton"))]
    in_operators, in_kernels = [
        sum(row["count"] for row in rows) for rows in (operators, result["kernels"])
    ]
    assert in_operators >= in_kernels


def test_overlap_is_as_holistic_trace_analysis_gives(lab):
    files = [shared(f"traces/nvidia-multirank-rank{rank}.json.gz") for rank in (0, 1)]
    rows = report(lab, *files)["communication"]
    overlap = [round(100 * row["overlapped_ns"] / row["total_ns"], 2) for row in rows]
    assert overlap == [14.95, 19.93]


def test_a_wait_with_no_known_source_is_still_a_wait(each):
    streams = converted(each, FAULTS / "wait-without-sync-rows.json")[0]["streams"]
    (lane,) = [lane for lane in streams if lane["stream"] == 7]
    assert causes(lane)["waiting for an event, source unknown"] == 997 * US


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


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("gpu-rows-stop", "launches_without_work", "8 of 10 launches have no work"),
        ("impossible-duration", "impossible_duration", "`small` at "),
    ],
)
def test_faults_in_the_data_are_warned_of(lab, name, kind, words):
    source = FAULTS / f"{name}.json"
    lab.gpufetto("convert", source, "-o", lab.output)
    for path in [source, lab.output]:
        (warning,) = report(lab, path)["warnings"]
        assert warning["kind"] == kind and words in warning["message"]
        assert words in lab.gpufetto("report", path).stdout
