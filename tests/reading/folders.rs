//! Folders as jobs leave them: with other files, copies, and several windows of one process.

use serde_json::{Value, json};

use crate::support::kineto::{launch, plain_file};
use crate::support::*;

fn rank_file(rank: u32) -> String {
    kineto::rank_file(rank, 1000, json!({}))
}

/// Merges files as SGLang does, with each rank's label before its pids.
fn merged(files: &[String]) -> String {
    let events = files.iter().enumerate().flat_map(|(rank, file)| {
        kineto::events(file).into_iter().map(move |mut event| {
            event["pid"] = json!(format!("[TP{rank:02}] {}", event["pid"]));
            event
        })
    });
    kineto::file(events, json!({"distributedInfo": {"rank": 0}}))
}

#[test]
fn a_file_beside_the_trace_is_skipped_and_named() {
    let (lab, folder) = (Lab::new(), "data/faults/folder-with-sidecar");
    let (records, said) = lab.convert(folder);
    assert_has(&said, "run_details.json: not a trace");
    assert_eq!(records.work.len(), 2);
    assert_has(lab.report(folder)["warnings"].only()["message"].text(), "run_details.json");
}

#[test]
fn traces_are_told_by_content_and_nothing_is_skipped_in_silence() {
    let lab = Lab::new();
    let others: [(_, Vec<u8>); 9] = [
        ("config.json", r#"{"model": "x", // a comment"#.into()),
        ("requests.jsonl", "{\"a\": 1}\n{\"a\": 2}\n".into()),
        ("profiler_out_0.txt", "\n2026-01-01 Name  Self CPU %\n".repeat(20).into()),
        ("empty.log", Vec::new()),
        ("weights.pt", [&b"PK\x03\x04"[..], &[0; 600]].concat()),
        ("stats.csv", data("faults/kernel_trace.csv")),
        (".hidden", rank_file(7).into()),
        ("killed.pt.trace.json", r#"{"traceEvents": [{"ph": "X", "na"#.into()),
        ("theirs.pftrace", b"\x0a\x04\x40\x01\x50\x05".into()),
    ];
    others.iter().for_each(|(name, content)| lab.write(&format!("logs/{name}"), content));
    lab.write("logs/a/no-ending", rank_file(0));
    lab.write("logs/b.json.zst", zstd::encode_all(rank_file(1).as_bytes(), 0).unwrap());
    lab.fifo("logs/pipe");
    lab.symlink("logs/gone", "nowhere");
    lab.symlink("logs/a/loop", "..");
    lab.database("logs/cache.db", "nsys/nodes.sql", "DROP TABLE StringIds");

    let (records, said) = lab.convert("logs");
    assert_eq!(records.launches(), [("k0", 100, 1000), ("k1", 101, 1000)]);
    let warnings = lab.report("logs")["warnings"].to_string();
    for name in others.map(|(name, _)| name).iter().chain(&["pipe", "gone", "loop", "cache.db"]) {
        assert_has(&said, &format!("/{name}"));
        assert_has(&warnings, &format!("/{name}"));
    }
    assert_has(&said, "rocprofv3's CSV");
    assert_lacks(&said, "nothing lost");
}

#[test]
fn a_folder_with_no_trace_says_what_it_has() {
    let lab = Lab::new();
    lab.write("logs/r.nsys-rep", "NVIDIA Tegra Profiler Report 36398880.\n");
    let error = lab.fail("convert logs -o out.pftrace");
    assert_has(&error, "has no trace");
    assert_has(&error, "--output logs/r.sqlite logs/r.nsys-rep");
}

#[test]
fn no_trace_is_counted_twice() {
    for ranks in [2, 9] {
        let (lab, files) = (Lab::new(), Vec::from_iter((0..ranks).map(rank_file)));
        for (rank, file) in files.iter().enumerate() {
            lab.write(&format!("logs/rank{rank}.json"), file);
        }
        lab.succeed("convert logs -o logs/earlier.pftrace");
        lab.succeed("convert logs -o logs/earlier.pftrace");
        lab.write("logs/rank0.json.gz", gzip(files[0].as_bytes()));
        lab.write("logs/backup/pretty.json", format!("{:#}", files[1].parse::<Value>().unwrap()));
        lab.write("logs/merged.trace.json", merged(&files));

        let (records, said) = lab.convert("logs logs/rank0.json");
        assert_eq!(records.gpus_processes_and_launches(), [files.len(); 3]);
        assert_eq!(said.matches("skipped").count(), 5, "{said}");
        assert_has(&said, "earlier output");
        assert_eq!(lab.report("logs")["kernels"].sum("count"), i64::from(ranks));
    }
}

#[test]
fn a_copy_that_is_cut_short_gives_way_to_the_whole() {
    let whole = plain_file([launch("a", 1, 0), launch("b", 2, 100)].concat());
    for (cut, other) in [("a.json", "a.json.gz"), ("a.json.gz", "a.json")] {
        let lab = Lab::new();
        lab.write(&format!("logs/{cut}"), &whole[..whole.len() - 30]);
        lab.write(&format!("logs/{other}"), &whole);
        let (records, said) = lab.convert("logs");
        assert_eq!(records.gpus_processes_and_launches(), [1, 1, 2]);
        assert_has(&said, "nothing lost");
        assert_eq!(lab.report("logs")["kernels"].column("count"), [1, 1]);
    }
}

#[test]
fn other_content_under_a_like_name_is_no_copy() {
    let lab = Lab::new();
    lab.write("logs/a.json", plain_file(launch("a", 1, 0)));
    lab.write("logs/a.json.gz", gzip(plain_file(launch("b", 1, 0)).as_bytes()));
    assert_eq!(lab.convert("logs").0.gpus_processes_and_launches(), [2, 2, 2]);
}

#[test]
fn a_copy_of_a_recording_is_skipped() {
    let (lab, trace) = (Lab::new(), data(DEMO_TRACE));
    lab.write("logs/a.pftrace", &trace);
    lab.write("logs/a.pftrace.gz", gzip(&trace));
    let (records, said) = lab.convert("logs");
    assert_eq!(records.work.len(), 78);
    assert_has(&said, "a.pftrace.gz: a copy");
}

#[test]
fn jaxs_folder_is_read_once() {
    let lab = Lab::new();
    for (name, source) in [
        ("vm.xplane.pb", "jax/vm.xplane.pb"),
        ("vm.trace.json.gz", "jax/vm.trace.json.gz"),
        ("perfetto_trace.json.gz", "jax/vm.trace.json.gz"),
    ] {
        lab.write(&format!("plugins/profile/now/{name}"), data(source));
    }
    let (records, said) = lab.convert("plugins");
    assert_eq!(records.work.len(), 24);
    assert_has(&said, "XLA exported it");
}

#[test]
fn two_windows_of_one_worker_are_one_process_on_one_gpu() {
    let lab = Lab::new();
    let [first, second] = [0, 1].map(|n| format!("data/faults/two-windows/w0.{n}.pt.trace.json"));
    assert_eq!(lab.convert("data/faults/two-windows").0.gpus_processes_and_launches(), [1, 1, 4]);
    let report = lab.report(&format!("{first} {second}"));
    assert_eq!(["gpus", "processes"].map(|table| report[table].rows().len()), [1, 1]);
    assert_eq!(lab.report(&format!("{second} {first}")), report);
    assert_eq!(lab.report("out.pftrace")["gpus"], report["gpus"]);
}

#[test]
fn windows_of_many_ranks_and_hosts_are_joined_in_order_of_time() {
    let lab = Lab::new();
    for (host, rank) in [("a", 0), ("a", 1), ("b", 0), ("b", 1)] {
        for window in 1..=3 {
            let file = kineto::rank_file(rank, 1000 * window, json!({"host_name": host}));
            lab.write(&format!("logs/{host}{rank}.{}.json", 9 - window), file);
        }
    }
    assert_eq!(lab.convert("logs").0.gpus_processes_and_launches(), [4, 4, 12]);
    assert_eq!(lab.report("logs")["gpus"].column("span_ns"), [60_000; 4]);
}

#[test]
fn unrelated_files_do_not_change_which_recordings_share_a_gpu() {
    let lab = Lab::new();
    for name in ["healthy", "item"] {
        lab.write(&format!("logs/{name}.pftrace"), data(&format!("culprits/{name}.pftrace")));
    }
    assert_eq!(lab.report("logs")["gpus"].rows().len(), 1);
    for others in 1..=9 {
        lab.write(&format!("logs/other{others}.json"), rank_file(others));
        assert_eq!(lab.report("logs")["gpus"].rows().len(), 1 + others as usize);
    }
}

#[test]
fn a_recording_that_only_begins_as_another_does_is_no_copy() {
    let (lab, first) = (Lab::new(), data("format-1/train.pftrace"));
    lab.write("logs/a.pftrace", &first);
    lab.write("logs/b.pftrace", [first, data(DEMO_TRACE)].concat());
    let count = |inputs| lab.report(&format!("{inputs} --top 1000"))["kernels"].sum("count");
    assert_eq!(count("logs"), count("logs/a.pftrace") + count("logs/b.pftrace"));
}
