//! The files that `report` and `convert` write: who can read them, and what they may replace.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::*;

const FLAGS: [&str; 2] = ["--html", "--folded"];

fn lab_with_job() -> Lab {
    let (lab, mut job) = (Lab::new(), Job::new(0));
    job.python("train.py(1): step", |job| job.launch("gemm", 5));
    lab.write("job.json", job.to_json());
    lab
}

fn mode(lab: &Lab, name: &str) -> u32 {
    fs::metadata(lab.path(name)).unwrap().permissions().mode() & 0o777
}

fn set_mode(lab: &Lab, name: &str, mode: u32) {
    fs::set_permissions(lab.path(name), Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_file_is_private_whether_it_is_new_or_replaces_an_earlier_one() {
    for flag in FLAGS {
        let lab = lab_with_job();
        let mut command = Command::new("sh");
        let script = format!(r#"umask 0; exec "$0" report job.json {flag} out"#);
        command.args(["-c", &script, env!("CARGO_BIN_EXE_gpufetto")]).current_dir(lab.path(""));
        Output::of(&mut command).with_status(0);
        let written = lab.read_text("out");
        assert_has(&written, "gemm");
        assert_eq!(mode(&lab, "out"), 0o600);

        lab.write("out", written.repeat(2));
        set_mode(&lab, "out", 0o666);
        Output::of(&mut command).with_status(0);
        assert_eq!((mode(&lab, "out"), lab.read_text("out")), (0o600, written));
    }
}

#[test]
fn standard_output_and_pipes_get_the_text_and_keep_their_mode() {
    const FOLDED: &str = "step (train.py:1);gemm 5000\n";
    const TO_STDOUT: &str = "report job.json --folded /dev/stdout";
    let lab = lab_with_job();
    let printed = lab.succeed(TO_STDOUT).stdout;
    assert_eq!(printed, FOLDED.to_owned() + &lab.succeed("report job.json").stdout);

    lab.write("log", "\nan earlier line\n");
    lab.fifo("pipe");
    ["log", "pipe"].iter().for_each(|name| set_mode(&lab, name, 0o644));
    let log = File::options().append(true).open(lab.path("log")).unwrap();
    Output::of(lab.command(TO_STDOUT.split(' ')).stdout(log)).with_status(0);
    assert_eq!(lab.read_text("log"), format!("\nan earlier line\n{printed}"));

    let pipe = lab.path("pipe");
    let reader = thread::spawn(|| fs::read_to_string(pipe).unwrap());
    lab.succeed("report job.json --folded pipe");
    assert_eq!(reader.join().unwrap(), FOLDED);
    assert_eq!([mode(&lab, "log"), mode(&lab, "pipe")], [0o644; 2]);
}

#[test]
fn no_trace_is_replaced_and_nothing_is_written_before_the_refusal() {
    let lab = lab_with_job();
    lab.convert("job.json");
    let long_header = format!(r#"{{"notes": "{}", "#, "x".repeat(17 << 20));
    for (name, content) in [
        ("a.pftrace", data(DEMO_TRACE)),
        ("packed", gzip(&data(DEMO_TRACE))),
        ("converted", lab.read("out.pftrace")),
        ("kineto", lab.read("job.json")),
        ("events", b" [\n{\"name\": \"a\", \"ph\": \"X\", \"ts\": 1, \"dur\": 1}]".to_vec()),
        ("late-events", [long_header.as_bytes(), &lab.read("job.json")[1..]].concat()),
        ("rocprof", data("rocprofv3.json")),
        ("database", [&b"SQLite format 3\0"[..], &[0; 100]].concat()),
    ] {
        lab.write(name, &content);
        for [flag, other_flag] in [FLAGS, [FLAGS[1], FLAGS[0]]] {
            let error = lab.fail(&format!("report {other_flag} other {flag} {name} job.json"));
            assert_has(&error, &format!("{name} is a trace"));
            assert!(lab.read(name) == content && !lab.exists("other"), "{name}");
        }
    }
}

#[test]
fn a_forgotten_name_for_the_page_costs_no_recording() {
    let lab = Lab::new();
    ["a.pftrace", "b.pftrace"].iter().for_each(|name| lab.write(name, data(DEMO_TRACE)));
    assert_has(&lab.fail("report --html a.pftrace b.pftrace"), "a.pftrace is a trace");
    assert!(lab.read("a.pftrace") == data(DEMO_TRACE));
}

#[test]
fn the_page_and_the_stacks_cannot_share_a_file() {
    let lab = lab_with_job();
    lab.symlink("link", "new");
    lab.write("old", "kept");
    fs::hard_link(lab.path("old"), lab.path("twin")).unwrap();
    let absolute = lab.path("new");
    for (page, stacks) in [("new", absolute.to_str().unwrap()), ("new", "link"), ("old", "twin")] {
        let mut command = lab.command(["report", "job.json", "--html", page, "--folded", stacks]);
        assert_has(&Output::of(&mut command).with_status(1).stderr, "named for two outputs");
    }
    assert!(!lab.exists("new"));
    assert_eq!(lab.read_text("old"), "kept");
    lab.succeed("report job.json --html /dev/null --folded /dev/null");
}

#[test]
fn a_glob_after_the_output_flag_overwrites_nothing() {
    let lab = Lab::new();
    for rank in 0..2 {
        lab.write(&format!("logs/rank{rank}.json"), kineto::rank_file(rank, 1000, json!({})));
        lab.write(&format!("logs/rank{rank}.pftrace"), data(DEMO_TRACE));
    }
    lab.write("logs/x.gz", gzip(kineto::rank_file(2, 1000, json!({})).as_bytes()));
    lab.database("logs/a.db", "rocpd.sql", "");
    fs::hard_link(lab.path("logs/rank1.json"), lab.path("linked")).unwrap();
    let contents =
        || Vec::from_iter(lab.list("logs").iter().map(|name| lab.read(&format!("logs/{name}"))));
    let before = contents();
    for (output, input) in [
        ("rank0.json", "rank1.json"),
        ("x.gz", "rank1.json"),
        ("a.db", "rank1.json"),
        ("rank0.pftrace", "rank1.pftrace"),
        ("rank0.pftrace", "."),
        ("../linked", "rank1.json"),
    ] {
        for [command, flag] in [["convert", "-o"], ["report", "--html"]] {
            let mut command = lab.command([command, flag, output, input]);
            let failure = Output::of(command.current_dir(lab.path("logs"))).with_status(1);
            assert_has(&failure.stderr, "an input");
        }
    }
    assert!(contents() == before);
}

#[test]
fn convert_replaces_only_the_traces_that_it_wrote() {
    let lab = Lab::new();
    lab.write("recorded.pftrace", data(DEMO_TRACE));
    assert_has(
        &lab.fail("convert data/kineto.json -o recorded.pftrace"),
        "recorded.pftrace is a trace",
    );
    for input in [
        "kineto.json",
        "culprits/loader-system.pftrace",
        "culprits/loader-system.pftrace",
        "kineto.json",
    ] {
        lab.succeed(&format!("convert data/{input} -o out.pftrace"));
    }
}

#[test]
fn a_dash_is_standard_output() {
    let lab = Lab::new();
    let mut command = lab.command(["convert", "data/faults/annotation-range.json", "-o", "-"]);
    let piped = command.output().unwrap();
    assert_eq!(Records::read(&piped.stdout).work.len(), 2);
    assert_has(&String::from_utf8_lossy(&piped.stderr), "wrote standard output");

    Output::of(command.stdout(File::create(lab.path("redirected")).unwrap())).with_status(0);
    assert_eq!(Records::read(&lab.read("redirected")).work.len(), 2);
    assert!(!lab.exists("-"));
}

#[test]
fn an_interrupted_conversion_leaves_nothing() {
    let lab = Lab::new();
    lab.database("input.sqlite", "rocpd.sql", "");
    let before = lab.list("");
    for signal in [Signal::TERM, Signal::KILL] {
        let mut command = lab.command(["convert", "-", "-o", "out.pftrace"]);
        let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
        // This is more than a pipe holds, so the write returns once the child is reading.
        let mut stdin = child.stdin.take().unwrap();
        stdin.write_all(&[lab.read("input.sqlite"), vec![0; 1 << 20]].concat()).unwrap();
        let descriptors = fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
        let mut files = Vec::from_iter(descriptors.flat_map(|fd| fs::read_link(fd?.path())));
        files.retain(|file| file.starts_with(lab.path("")));
        files.sort();
        files.dedup();
        assert_eq!(files.len(), 2, "the output, and a copy of the input: {files:?}");

        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(lab.list(""), before);
    }
}
