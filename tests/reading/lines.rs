//! What `report` and `diff` say by line, stack and shape.

use serde_json::json;

use crate::support::kineto::with;
use crate::support::*;

const LLAMA: &str = "transformers/models/llama.py(60): forward";
const LINEAR: &str = "torch/nn/modules/linear.py(124): forward";

/// `shift` moves the user's lines, as an edit above them does.
fn training(shift: u32, reads_the_loss: bool) -> String {
    let job = Job::with_steps(10, |job, step| {
        job.python(&format!("/src/train.py({}): step", 10 + shift), |job| {
            job.python(&format!("/src/model.py({}): block", 20 + shift), |job| {
                job.python(LLAMA, |job| job.python(LINEAR, |job| linear(job, step)));
            });
            if reads_the_loss {
                job.python("/src/log.py(7): log", Job::synchronize);
                job.host(900);
            }
            job.python("torch/autograd/graph.py(816): _engine_run_backward", |job| {
                let name = "autograd::engine::evaluate_function: MmBackward0";
                let node = json!({"Sequence number": step, "Fwd thread id": 1});
                job.operator(name, node, |job| job.launch("gemm_grad", 4000));
            });
            job.launch("update", 1000);
        });
    });
    job.to_json()
}

fn linear(job: &mut Job, step: u32) {
    let node = json!({"Sequence number": step, "Fwd thread id": 0});
    let inputs = json!({
        "Input Dims": [[100, 50.0], [50, "10"], []],
        "Input type": ["c10::Half", "c10::Half", "Scalar"],
    });
    job.python("<built-in function linear>", |job| {
        job.operator("aten::mm", with(node, inputs), |job| {
            job.launch("gemm", 1500);
            job.launch("reduce", 500);
        });
    });
}

#[test]
fn the_users_lines_get_their_libraries_work_and_its_backward_pass() {
    const FIGURES: &str = "file line gpu_ns backward_ns launches syncs";
    let lab = Lab::new();
    lab.convert_bytes(training(0, true));
    let lines = &lab.report("input.json")["stacks"];
    assert_eq!(
        lines.columns(FIGURES),
        json!([
            ["/src/model.py", 20, 60 * MS, 40 * MS, 30, 0],
            ["/src/train.py", 10, 10 * MS, 0, 10, 0],
            ["/src/log.py", 7, 0, 0, 0, 10],
        ])
    );
    assert_eq!(
        lines[0]["inside"].columns(FIGURES),
        json!([["transformers/models/llama.py", 60, 60 * MS, 40 * MS, 30, 0]])
    );
    assert_eq!(lab.report("input.json --top 1")["stacks"].only(), &lines[0]);
    assert_eq!(&lab.report("out.pftrace")["stacks"], lines);
}

#[test]
fn a_finding_names_its_line() {
    let lab = Lab::new();
    lab.write("job.json", training(0, true));
    let report = lab.report("job.json");
    let (first, source) =
        (&report["findings"][0], json!({"file": "/src/log.py", "line": 7, "function": "log"}));
    assert_eq!(fields(first, "kind source"), json!(["synchronization", source]));
    assert_has(first["evidence"].text(), "The line behind 100.0% of it is src/log.py:7 (log).");
    assert_eq!(report["syncs"][0]["sources"][0]["source"], source);
    let text = lab.succeed("report job.json").stdout;
    assert_has(&text, "cudaDeviceSynchronize at src/log.py:7 (log)");
}

#[test]
fn a_product_has_its_rate() {
    let lab = Lab::new();
    lab.write("job.json", training(0, false));
    let report = lab.report("job.json");
    let shape = report["operators"].row("name", "aten::mm")["shapes"].only();
    let expected = json!({
        "input_shapes": [[100, 50], [50, 10]],
        "input_types": ["half", "half"],
        "calls": 10,
        "gpu_ns": 20 * MS,
        "flops_per_s": 2.0 * 100.0 * 50.0 * 10.0 / 2e-3,
        "bytes_per_s": 2.0 * (5000.0 + 500.0 + 1000.0) / 2e-3,
        "share_of_peak_flops": null,
        "share_of_peak_bandwidth": null,
        "is_upper_bound": false,
    });
    assert_eq!(shape, &expected);
    assert_has(&lab.succeed("report --all job.json").stdout, "aten::mm half[100, 50] [50, 10]");
}

#[test]
fn diff_names_a_new_line_and_not_those_that_only_moved() {
    let lab = Lab::new();
    lab.write("a.json", training(0, false));
    lab.write("b.json", training(3, true));
    let changes = &lab.succeed("diff --json a.json b.json").json()["stacks"];
    assert_eq!(
        changes.columns("line status before_syncs after_syncs"),
        json!([[7, "new", 0.0, 1.0]])
    );
    assert_has(&lab.succeed("diff b.json a.json").stdout, "1 → 0  no more src/log.py:7 (log)");
}

#[test]
fn folded_stacks_add_up_and_keep_their_format_whatever_the_names() {
    let (lab, mut job) = (Lab::new(), Job::new(0));
    job.launch("alone", 3);
    job.python("a;b\n.py(1): <script>\x1b[2J", |job| job.launch("k;1", 5));
    lab.write("job.json", job.to_json());
    let output = lab.succeed("report job.json --folded folded --html page.html");
    assert_eq!(
        lab.read_text("folded"),
        "<script>\u{fffd}[2J (a,b\u{fffd}.py:1);k,1 5000\nalone 3000\n"
    );
    assert_lacks(&output.stdout, "\x1b");
    let page = lab.read_text("page.html");
    assert_lacks(&page, "<script>");
    assert_has(&page, r#"class="user" style="--row: 0; left: 0.00%; width: 62.50%""#);
    assert_has(&page, r#"class="work" style="--row: 0; left: 62.50%; width: 37.50%""#);
}

#[test]
fn folding_needs_stacks_and_never_overwrites_an_input() {
    let (lab, mut job) = (Lab::new(), Job::new(0));
    job.launch("gemm", 1000);
    lab.write("job.json", job.to_json());
    assert_has(&lab.fail("report job.json --folded out"), "no Python stacks");
    assert_has(&lab.fail("report job.json --folded job.json"), "both an input");
    assert!(!lab.exists("out"));
    assert_eq!(lab.report("job.json")["stacks"], json!([]));
}
