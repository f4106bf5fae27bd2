//! The samples in Nsight Systems' exports. The tests put a stall into the export of
//! tests/data/nsys/scene.cu, and add rows of the form that real exports have.

use serde_json::{Value, json};

use crate::support::*;

const LAUNCHER: i64 = 281_487_794_504_444;
const HELPER: i64 = LAUNCHER + 50;
/// The launcher launches nothing for 40 ms from here, between two of its steps.
const STALL: i64 = 535_828_000;
const MODULE: &str = "/work/scene";

/// Returns a lab whose `scene.sqlite` has the stall, and then these changes.
fn stalled_scene(changes: &str) -> Lab {
    let tables = ["RUNTIME", "KERNEL", "MEMCPY", "MEMSET", "SYNCHRONIZATION"]
        .map(|kind| format!("CUPTI_ACTIVITY_KIND_{kind}"));
    let delay = |table: &str| {
        let later = format!("start = start + {0}, end = end + {0}", 40 * MS);
        format!("UPDATE {table} SET {later} WHERE start > {STALL};")
    };
    let delays = String::from_iter(tables.iter().map(|table| delay(table))) + &delay("NVTX_EVENTS");
    let strings = format!(
        "INSERT INTO StringIds VALUES (900, 'main'), (901, 'std::pair<int, int> parse<int, 2>(void (*)(int)) const'), (902, '{MODULE}'),
         (903, '0x7f00'), (904, '0x7f80'), (905, '/usr/lib64/libc.so.6'),
         (906, '[Broken backtraces]'), (910, 'train.py'), (911, 'step'), (912, 'tokenize'),
         (913, 'log');"
    );
    let lab = Lab::new();
    lab.database("scene.sqlite", "nsys/nodes.sql", &format!("{delays} {strings} {changes}"));
    lab
}

/// Returns SQL for a CPU sample in each of the stall's first `count` milliseconds. Every
/// `per_backtrace`th has a backtrace, and the others have only their innermost frame.
fn cpu_samples(count: i64, per_backtrace: i64) -> String {
    let mut sql =
        "CREATE TABLE COMPOSITE_EVENTS (id, start, cpu, threadState, globalTid, cpuCycles);
                   CREATE TABLE SAMPLING_CALLCHAINS (id, symbol, module, unresolved, stackDepth);"
            .to_owned();
    for (id, thread) in (0..count).flat_map(|at| [(at, LAUNCHER), (at + 1000, HELPER)]) {
        let start = STALL + id % 1000 * MS;
        sql += &format!("INSERT INTO COMPOSITE_EVENTS VALUES ({id}, {start}, 0, 1, {thread}, 1);");
        let frames = ["903, 905, 1", "904, 905, 1", "901, 902, 0", "900, 902, 0", "906, 906, 0"];
        let depth = if id % per_backtrace == 0 { frames.len() } else { 1 };
        for (depth, frame) in frames[..depth].iter().enumerate() {
            sql += &format!("INSERT INTO SAMPLING_CALLCHAINS VALUES ({id}, {frame}, {depth});");
        }
    }
    sql
}

fn nvtx(
    kind: u32,
    thread: i64,
    domain: u32,
    [start, end]: [&str; 2],
    column: &str,
    text: &str,
) -> String {
    format!(
        "INSERT INTO NVTX_EVENTS (eventType, globalTid, domainId, start, end, {column})
         VALUES ({kind}, {thread}, {domain}, {STALL} + {MS} * {start}, {STALL} + {MS} * {end}, {text});"
    )
}

/// Returns SQL for a Python sample of both threads in each millisecond of the stall.
fn python_samples() -> String {
    let mut sql = nvtx(75, LAUNCHER, 8, ["-1", "NULL"], "text", "'Python Periodic Sampling'");
    for (thread, function) in [(LAUNCHER, 912), (HELPER, 913)] {
        let frames = json!([
            {"File": 910, "Function": function, "Line": 14},
            {"File": 910, "Function": 911, "Line": 3},
        ]);
        let sample = json!({"Thread state": "Running", "Frames count": 2, "Frames": frames});
        let payload = format!("'{}'", json!({"Python Periodic Sampling": sample}));
        for at in 0..40 {
            sql += &nvtx(34, thread, 8, [&at.to_string(), "NULL"], "jsonText", &payload);
        }
    }
    sql
}

/// Returns SQL in which the helper keeps the GIL from the launcher for 10 ms of the stall.
fn gil_ranges() -> String {
    nvtx(75, LAUNCHER, 9, ["-1", "NULL"], "text", "'GIL Trace'")
        + &nvtx(59, HELPER, 9, ["4.4", "14.5"], "text", "'Holding GIL'")
        + &nvtx(59, LAUNCHER, 9, ["4.5", "14.5"], "text", "'Waiting for GIL'")
}

/// Returns the function, the obstacle and the whole milliseconds of each row that has samples.
fn sampled(lab: &Lab, input: &str) -> Value {
    let report = lab.report(input);
    let rows = report["idle_stacks"].rows().iter().filter(|row| row["is_sampled"] == true);
    let milliseconds = |row: &Value| (row["ns"].int() + MS / 2) / MS;
    rows.map(|row| json!([row["source"]["function"], row["obstacle"], milliseconds(row)])).collect()
}

#[test]
fn cpu_samples_name_the_users_function_in_the_export_and_once_it_is_converted() {
    let lab = stalled_scene(&cpu_samples(40, 4));
    let (records, _) = lab.convert("scene.sqlite");
    for input in ["scene.sqlite", "out.pftrace"] {
        assert_eq!(sampled(&lab, input), json!([["parse<int, 2>", null, 40]]));
    }
    // The helper makes no CUDA call, and three in four samples have no backtrace.
    assert_eq!(records.samples.len(), 10);
    let frames = records.samples[0].stack.as_ref().unwrap().frames();
    let frames = Vec::from_iter(frames.map(|frame| (&*frame.function, &*frame.file)));
    let unnamed = ("unnamed code", "/usr/lib64/libc.so.6");
    assert_eq!(frames, [unnamed, ("parse<int, 2>", MODULE), ("main", MODULE)]);
    assert_eq!(lab.report("scene.sqlite")["idle_stacks"][0]["state"], "running");
}

#[test]
fn a_function_loses_its_signature_and_so_shows_whose_code_it_is() {
    for (symbol, line) in [
        ("void std::_Destroy<int*>(int*, int*)", "main"),
        ("cudaError cudaLaunchKernel<char>(char const*, dim3)", "main"),
        ("void (anonymous namespace)::pad<int>(int)", "(anonymous namespace)::pad<int>"),
        ("main::{lambda()#1}::operator()() const", "main::{lambda()#1}::operator()"),
        ("bool operator< <int>(Key<int>, Key<int>)", "operator< <int>"),
    ] {
        let rename = format!("UPDATE StringIds SET value = '{symbol}' WHERE id = 901");
        assert_eq!(
            sampled(&stalled_scene(&(cpu_samples(8, 1) + &rename)), "scene.sqlite")[0][0],
            line
        );
    }
}

#[test]
fn a_cpu_sample_stands_for_one_period_at_most_and_ends_when_its_thread_leaves_the_cpu() {
    let first_20_ms = cpu_samples(20, 4);
    assert_eq!(sampled(&stalled_scene(&first_20_ms), "scene.sqlite")[0][2], 20);
    let switch = format!(
        "CREATE TABLE SCHED_EVENTS (start, cpu, isSchedIn, globalTid);
         INSERT INTO SCHED_EVENTS VALUES ({STALL} + 17 * {MS}, 0, 0, {LAUNCHER});"
    );
    assert_eq!(sampled(&stalled_scene(&(first_20_ms + &switch)), "scene.sqlite")[0][2], 17);
}

#[test]
fn without_backtraces_the_innermost_frame_is_used() {
    let no_callers = "DELETE FROM SAMPLING_CALLCHAINS WHERE stackDepth > 0";
    let lab = stalled_scene(&(cpu_samples(30, 1) + no_callers));
    assert_eq!(sampled(&lab, "scene.sqlite"), json!([["unnamed code", null, 30]]));
}

#[test]
fn python_samples_are_preferred_and_show_the_waits_for_the_gil() {
    let lab = stalled_scene(&[cpu_samples(40, 1), python_samples(), gil_ranges()].concat());
    let (records, _) = lab.convert("scene.sqlite");
    for input in ["scene.sqlite", "out.pftrace"] {
        assert_eq!(sampled(&lab, input), json!([["tokenize", null, 30], ["tokenize", "gil", 10]]));
    }
    // The helper's samples are kept only while it holds the GIL.
    let of_helper = Vec::from_iter(records.samples.iter().filter(|sample| sample.title() == "log"));
    let waiting = records.samples.iter().find(|sample| sample.status.waits_for_gil).unwrap();
    assert_eq!((of_helper.len(), waiting.status.gil_holder), (10, Some(of_helper[0].thread)));
}

#[test]
fn a_wait_for_the_gil_is_a_sample_where_python_was_not_sampled() {
    assert_eq!(sampled(&stalled_scene(&gil_ranges()), "scene.sqlite"), json!([[null, "gil", 10]]));
}

#[test]
fn an_export_without_the_python_stacks_says_how_to_get_them() {
    let lab = stalled_scene(&(python_samples() + "UPDATE NVTX_EVENTS SET jsonText = NULL"));
    assert_has(&lab.succeed("report scene.sqlite").stdout, "--include-json=true");
    assert_eq!(sampled(&lab, "scene.sqlite"), json!([]));
}

#[test]
fn damaged_samples_are_counted_and_the_others_are_kept() {
    let at_5_ms = format!("WHERE start = {STALL} + 5 * {MS} AND globalTid = {LAUNCHER}");
    for (samples, damage) in [
        (
            python_samples(),
            format!("UPDATE NVTX_EVENTS SET jsonText = substr(jsonText, 1, 60) {at_5_ms}"),
        ),
        (
            python_samples(),
            format!("UPDATE NVTX_EVENTS SET jsonText = replace(jsonText, 910, 7777) {at_5_ms}"),
        ),
        (cpu_samples(40, 1), "UPDATE SAMPLING_CALLCHAINS SET module = 'x' WHERE id = 5".to_owned()),
    ] {
        let lab = stalled_scene(&(samples + &damage));
        assert_has(&lab.convert("scene.sqlite").1, "1 records LOST (1 malformed)");
        assert_eq!(sampled(&lab, "scene.sqlite")[0][2], 39);
    }
    let no_frames = stalled_scene(&(cpu_samples(40, 1) + "DROP TABLE SAMPLING_CALLCHAINS"));
    assert_eq!(sampled(&no_frames, "scene.sqlite"), json!([]));
}
