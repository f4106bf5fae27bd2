"""What `report` and `diff` say by line, stack and shape, on jobs whose every time is known."""

import json

import pytest
from harness import MS, US, shared
from harness.job import Job
from harness.report import named, report
from harness.upstream import stacks

LINEAR = "torch/nn/modules/linear.py(124): forward"
LLAMA = "transformers/models/llama.py(60): forward"


def step(job, number, shift=0, item=False):
    """`shift` moves every line, as an edit above them does."""
    sequence = {"Sequence number": number, "Fwd thread id": 0}
    inputs = {
        "Input Dims": [[100, 50.0], [50, "10"], []],
        "Input type": ["c10::Half"] * 2 + ["Scalar"],
    }
    with job.python(f"/src/train.py({10 + shift}): step"):
        with (
            job.python(f"/src/model.py({20 + shift}): block"),
            job.python(LLAMA),
            job.python(LINEAR),
            job.python("<built-in function linear>"),
            job.range("aten::mm", "cpu_op", **sequence, **inputs),
        ):
            job.launch("gemm", 1500)
            job.launch("reduce", 500)
        if item:
            with job.python("/src/log.py(7): log"):
                job.sync()
            job.host(900)
        with job.python("torch/autograd/graph.py(816): _engine_run_backward"):
            name = "autograd::engine::evaluate_function: MmBackward0"
            with job.range(name, "cpu_op", **sequence | {"Fwd thread id": 1}):
                job.launch("gemm_grad", 4000)
        job.launch("update", 1000)


def saved(lab, name="job.json", **changes):
    return Job().steps(lambda job, number: step(job, number, **changes), 10).save(lab.folder / name)


def brief(rows):
    keys = ["file", "line", "gpu_ns", "backward_ns", "launches", "syncs"]
    return [tuple(row[key] for key in keys) for row in rows]


def test_the_users_lines_get_their_libraries_work_and_its_backward_pass(lab):
    path = saved(lab, item=True)
    lines = report(lab, path)["stacks"]
    assert brief(lines) == [
        ("/src/model.py", 20, 60 * MS, 40 * MS, 30, 0),
        ("/src/train.py", 10, 10 * MS, 0, 10, 0),
        ("/src/log.py", 7, 0, 0, 0, 10),
    ]
    assert brief(lines[0]["inside"]) == [
        ("transformers/models/llama.py", 60, 60 * MS, 40 * MS, 30, 0)
    ]
    assert report(lab, path, "--top", "1")["stacks"] == lines[:1]
    lab.gpufetto("convert", path, "-o", lab.output)
    assert report(lab, lab.output)["stacks"] == lines
    assert sum(event.weight for event in stacks(lab.output)) == 70 * MS


def test_a_finding_names_its_line(lab):
    result = report(lab, saved(lab, item=True))
    first, source = result["findings"][0], {"file": "/src/log.py", "line": 7, "function": "log"}
    assert (first["kind"], first["source"]) == ("synchronization", source)
    assert first["evidence"].endswith("The line behind 100.0% of it is src/log.py:7 (log).")
    assert result["syncs"][0]["sources"][0]["source"] == source
    assert (
        "cudaDeviceSynchronize at src/log.py:7 (log)" in lab.gpufetto("report", "job.json").stdout
    )


def test_a_product_has_its_rate(lab):
    (shape,) = named(report(lab, saved(lab))["operators"], "aten::mm")["shapes"]
    assert shape == {
        "input_shapes": [[100, 50], [50, 10]],
        "input_types": ["half", "half"],
        "calls": 10,
        "gpu_ns": 20 * MS,
        "flops_per_s": pytest.approx(2 * 100 * 50 * 10 / 2e-3),
    }
    assert "aten::mm half[100, 50] [50, 10]" in lab.gpufetto("report", "job.json").stdout


def test_diff_names_a_new_line_and_not_those_that_only_moved(lab):
    paths = saved(lab, "a.json"), saved(lab, "b.json", shift=3, item=True)
    (change,) = json.loads(lab.gpufetto("diff", "--json", *paths).stdout)["stacks"]
    assert (
        change.items() >= {"line": 7, "status": "new", "before_syncs": 0, "after_syncs": 1}.items()
    )
    assert "1 → 0  no more src/log.py:7 (log)" in lab.gpufetto("diff", *paths[::-1]).stdout


def test_folded_stacks_add_up_and_keep_their_format_whatever_the_names(lab):
    job = Job()
    job.launch("alone", 3)
    with job.python("a;b\n.py(1): <script>\x1b[2J"):
        job.launch("k;1", 5)
    path = job.save(lab.folder / "job.json")
    run = lab.gpufetto("report", path, "--folded", "folded", "--html", "page.html")
    assert (lab.folder / "folded").read_text().splitlines() == [
        f"<script>\ufffd[2J (a,b\ufffd.py:1);k,1 {5 * US}",
        f"alone {3 * US}",
    ]
    page = (lab.folder / "page.html").read_text()
    assert "\x1b" not in run.stdout and "<script>" not in page
    assert 'class="user" style="--row: 0; left: 0.00%; width: 62.50%"' in page
    assert 'class="work" style="--row: 0; left: 62.50%; width: 37.50%"' in page


def test_folding_needs_stacks_and_never_overwrites_an_input(lab):
    job = Job()
    job.launch()
    path = job.save(lab.folder / "job.json")
    assert "no Python stacks" in lab.gpufetto("report", path, "--folded", "out", status=1).stderr
    assert "both an input" in lab.gpufetto("report", path, "--folded", path, status=1).stderr
    assert not (lab.folder / "out").exists() and report(lab, path)["stacks"] == []


def test_a_real_kineto_files_lines_hold_all_its_work(lab):
    result = report(lab, shared("traces/nvidia-b200-multimem.json.gz"), "--top", "1000")
    work = sum(row["count"] for row in result["kernels"] + result["copies"])
    assert sum(line["launches"] for line in result["stacks"]) >= work > 900
    assert result["stacks"][0]["function"] == "trtllm_fp4_block_scale_moe_op"


def test_xlas_scopes_lose_their_wrapping(lab):
    names = {row["name"] for row in report(lab, shared("released/jax.pftrace"))["ranges"]}
    assert {"jit_train_step", "jit(train_step)/jvp(layer1)/dot_general"} <= names
    assert not [name for name in names if "#" in name]
