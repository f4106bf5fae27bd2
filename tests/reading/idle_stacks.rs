//! GPU idle time by host stack.

use gpufetto::test_support::records::ThreadState;
use serde_json::{Value, json};

use crate::support::*;

const TITLE: &str = "GPU idle time by host stack";
const TOKENIZE: &str = "train.py(3): main > train.py(14): tokenize";

#[test]
fn samples_keep_their_place_among_the_launches_of_a_converted_trace() {
    let job = Job::with_steps(1, |job, _| {
        job.sampled(2000, [Sample::running(TOKENIZE).collecting()]);
        let holder = Sample::running("").on_thread(7).in_state(ThreadState::Runnable);
        job.sampled(3000, [Sample::running(TOKENIZE).waiting_for_gil(7), holder]);
        job.launch("embed", 1000);
    });
    let (records, _) = Lab::new().convert_bytes(job.to_trace());
    let launch = records.work[0].launch.unwrap();
    let samples = records.samples.iter().map(|sample| {
        let [start, end] = [sample.time.start, sample.time.end].map(|time| (launch - time) / 1000);
        (sample.thread.0, start, end, sample.title())
    });
    let mut samples = Vec::from_iter(samples);
    samples.sort();
    let expected = [
        (7, 3000, 0, "waiting for a CPU"),
        (100, 3000, 0, "waiting for the GIL"),
        (100, 5000, 3000, "garbage collection"),
    ];
    assert_eq!(samples, expected);
    assert_eq!(job.report("")["kernels"].only()["name"], "embed");
}

/// Each step waits for its kernels, so the GPU waits for all that `stall` does between them.
fn training(steps: u32, stall: impl Fn(&mut Job, u32)) -> Job {
    Job::with_steps(steps, |job, step| {
        job.launch("upload", 1);
        job.host(20);
        stall(job, step);
        compute(job);
        job.synchronize();
    })
}

/// Each of its 10 steps has 8 ms in the tokenizer, 3 ms of reading and 2 ms of a collection.
fn mixed_job() -> Job {
    training(10, |job, _| {
        let regex = |line| format!("{TOKENIZE} > /lib/python3.12/re.py({line}): sub");
        job.sampled(3000, [Sample::running(&regex(186))]);
        job.sampled(
            2000,
            [Sample::running(&format!("{} > /lib/python3.12/re.py(9): _compile", regex(187)))],
        );
        job.sampled(3000, [Sample::running(TOKENIZE)]);
        job.sampled(3000, [Sample::running("train.py(4): main").asleep_in("read")]);
        job.sampled(2000, [Sample::running(TOKENIZE).collecting()]);
        job.host(500);
    })
}

fn lab_with(job: &Job) -> Lab {
    let lab = Lab::new();
    lab.write("job.pftrace", job.to_trace());
    lab
}

fn late_time(totals: &Value) -> i64 {
    totals["gpus"].rows().iter().map(|gpu| gpu["idle"].row("cause", "host late")["ns"].int()).sum()
}

/// Returns the function, the obstacle and the microseconds of each row that has samples.
fn sampled(totals: &Value) -> Value {
    let rows = totals["idle_stacks"].rows().iter().filter(|row| row["is_sampled"] == true);
    rows.map(|row| json!([row["source"]["function"], row["obstacle"], row["ns"].int() / US]))
        .collect()
}

#[test]
fn late_time_goes_to_its_line_and_its_obstacle_and_the_rest_is_one_row() {
    // The short stall after the samples ends in a launch, so the last sample stands for it.
    let report = mixed_job().report("");
    let expected = json!([
        ["tokenize", null, 80_000],
        ["main", null, 30_000],
        ["tokenize", "garbage_collection", 25_000],
    ]);
    assert_eq!(sampled(&report), expected);
    let rows = &report["idle_stacks"];
    let regex = json!({"file": "/lib/python3.12/re.py", "line": 186, "function": "sub"});
    assert_eq!(fields(&rows[0], "mostly_in state system_call"), json!([regex, "running", null]));
    assert_eq!(fields(&rows[1], "mostly_in state system_call"), json!([null, "sleeping", "read"]));
    assert_eq!(fields(&rows[3], "is_sampled source"), json!([false, null]));
    assert_eq!(rows.sum("ns"), late_time(&report));
    assert_eq!(rows[0]["share"], (80 * MS) as f64 / late_time(&report) as f64);

    let shortened = &mixed_job().report("--top 1")["idle_stacks"];
    assert_eq!(shortened, &json!([rows[0], rows[3]]));
}

#[test]
fn the_text_has_the_table_unasked_only_if_it_explains_much() {
    let text = lab_with(&mixed_job()).succeed("report job.pftrace").stdout;
    for row in [
        "running  train.py:14 (tokenize), mostly in python3.12/re.py:186 (sub)\n",
        "sleeping in read  train.py:4 (main)\n",
        "garbage collection  train.py:14 (tokenize)\n",
        "  no sample\n",
    ] {
        assert_has(&text, row);
    }
    let one_stall = training(40, |job, step| {
        if step == 20 {
            job.sampled(1500, [Sample::running(TOKENIZE)]);
        }
    });
    let lab = lab_with(&one_stall);
    assert_lacks(&lab.succeed("report job.pftrace").stdout, TITLE);
    assert_has(&lab.succeed("report job.pftrace --all").stdout, TITLE);
}

#[test]
fn a_trace_with_no_samples_has_no_table_and_nothing_to_fold() {
    let lab = lab_with(&training(10, |job, _| job.host(5000)));
    assert_eq!(lab.report("job.pftrace")["idle_stacks"], json!([]));
    assert_lacks(&lab.succeed("report job.pftrace --all --html /dev/stdout").stdout, TITLE);
    assert_has(&lab.fail("report job.pftrace --folded-idle out"), "no samples of the host");
    assert!(!lab.exists("out"));
}

#[test]
fn samples_count_only_while_the_gpu_waits_for_their_thread() {
    let job = training(10, |job, _| {
        job.launch("long", 6000);
        let bystander = Sample::running("log.py(1): flush").on_thread(7);
        job.sampled(10_000, [Sample::running(TOKENIZE), bystander]);
    });
    assert_eq!(sampled(&job.report("")), json!([["tokenize", null, 39_980]]));
}

#[test]
fn the_steady_part_and_the_flame_graph_leave_start_up_out() {
    let job = training(20, |job, step| {
        if step == 0 {
            job.sampled(900_000, [Sample::running("train.py(2): compile")]);
        }
        job.sampled(4000, [Sample::running(TOKENIZE)]);
    });
    let report = job.report("");
    assert_eq!(sampled(&report), json!([["compile", null, 900_000], ["tokenize", null, 80_000]]));
    assert_eq!(sampled(&report["steady"]), json!([["tokenize", null, 76_000]]));
    assert_eq!(report["steady"]["idle_stacks"].sum("ns"), late_time(&report["steady"]));
    let lab = lab_with(&job);
    lab.succeed("report job.pftrace --folded-idle folded");
    assert_lacks(&lab.read_text("folded"), "compile");
}

#[test]
fn the_flags_of_scope_choose_the_time() {
    let job = training(10, |job, _| {
        job.range("prepare", |job| {
            job.sampled(4000, [Sample::running(TOKENIZE)]);
            job.launch("embed", 1);
        });
        job.host(20);
        job.sampled(6000, [Sample::running("train.py(20): metric")]);
    });
    assert_eq!(sampled(&job.report("--range prepare")), json!([["tokenize", null, 40_000]]));
    let two_steps = json!([["metric", null, 12_000], ["tokenize", null, 8000]]);
    assert_eq!(sampled(&job.report("--to 40ms")), two_steps);
}

#[test]
fn ranks_add_up_and_one_with_no_samples_is_not_guessed_at() {
    let cluster = Cluster::new(3).steps(10, |job, _| {
        job.launch("upload", 1);
        job.host(20);
        match job.rank {
            0 => job.host(5000),
            _ => job.sampled(5000, [Sample::running(TOKENIZE)]),
        }
        compute(job);
    });
    let lab = Lab::new();
    cluster.save(&lab);
    let report = lab.report("job");
    assert_eq!(sampled(&report), json!([["tokenize", null, 100_000]]));
    assert_near(&report["idle_stacks"].row("is_sampled", false)["ns"], 51 * MS, 3.0);
    assert_eq!(sampled(&lab.report("job --rank 2")), json!([["tokenize", null, 50_000]]));
    assert_eq!(lab.report("job --rank 0")["idle_stacks"], json!([]));
}

#[test]
fn the_folded_stacks_and_the_page_have_the_obstacle_as_the_last_frame() {
    let lab = lab_with(&mixed_job());
    lab.succeed("report job.pftrace --folded-idle folded --html page.html");
    let report = lab.report("job.pftrace");
    let unsampled = &report["idle_stacks"].row("is_sampled", false)["ns"];
    let (tokenize, re) = ("main (train.py:3);tokenize (train.py:14)", "/lib/python3.12/re.py");
    let expected = format!(
        "{tokenize} 30000000\n\
         {tokenize};sub ({re}:186) 30000000\n\
         {tokenize};garbage collection 25000000\n\
         {tokenize};sub ({re}:187);_compile ({re}:9) 20000000\n\
         main (train.py:4) 30000000\n\
         no sample {unsampled}\n"
    );
    assert_eq!(lab.read_text("folded"), expected);

    // The collection comes after the 30 ms of the first call and the 30 ms of `tokenize` itself.
    let [left, width] = [60, 25].map(|time| (100 * time * MS) as f64 / late_time(&report) as f64);
    let page = lab.read_text("page.html");
    assert_has(
        &page,
        &format!(r#""obstacle" style="--row: 2; left: {left:.2}%; width: {width:.2}%""#),
    );
    assert_lacks(&page, "GPU work</p>");
}

#[test]
fn python_calls_in_a_kineto_file_stand_in_for_samples() {
    let job = training(10, |job, _| {
        job.python("train.py(1): prepare", |job| {
            job.python("train.py(12): tokenize", |job| {
                job.python("<built-in function sorted>", |job| job.host(4996));
                job.python("Python GC", |job| job.host(1998));
            });
            // These calls are too short to keep, so their time is their caller's.
            (0..30).for_each(|_| job.python("train.py(30): pad", |job| job.host(98)));
        });
    });
    let lab = Lab::new();
    lab.convert_bytes(job.to_json());
    let report = lab.report("input.json");
    let expected = json!([
        ["tokenize", null, 50_000],
        ["prepare", null, 30_020],
        ["tokenize", "garbage_collection", 20_000],
    ]);
    assert_eq!(sampled(&report), expected);
    assert_eq!(report["idle_stacks"][0]["state"], json!(null));
    assert_eq!(lab.report("out.pftrace")["idle_stacks"], report["idle_stacks"]);
}

#[test]
fn the_python_thread_of_an_xla_file_counts_although_it_launches_nothing() {
    let job = training(10, |job, _| job.python("$train.py:12 tokenize", |job| job.host(4998)));
    let mut events = kineto::events(&job.to_json());
    for event in events.iter_mut().filter(|event| event["cat"] == "python_function") {
        event["tid"] = json!(3_832_713);
    }
    let lab = Lab::new();
    lab.write("job.json", kineto::plain_file(events));
    assert_eq!(sampled(&lab.report("job.json")), json!([["tokenize", null, 50_000]]));
}
