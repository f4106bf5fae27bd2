//! `convert` on Kineto's JSON in all the forms that people have, and what it says is missing.

use std::fs::File;

use serde_json::{Value, json};

use crate::support::kineto::{call, launch, plain_file};
use crate::support::*;

/// Returns every slice and arrow, but not the header of the file.
fn story(records: Records) -> impl PartialEq + std::fmt::Debug {
    let arrows = arrows(&records);
    let mut slices = records.slices;
    slices.retain(|slice| slice.name != "Trace metadata");
    slices.extend(records.work.into_iter().map(|work| work.slice));
    slices.sort_by_key(|slice| (slice.start, slice.end, slice.name.clone()));
    (slices, arrows)
}

/// Returns the work that has an arrow from its launch, and the arrows of waits.
fn arrows(records: &Records) -> Value {
    let launched = records.work.iter().filter(|work| work.launch.is_some());
    json!([Vec::from_iter(launched.map(|work| &work.slice.name)), records.waits])
}

/// Edits the sample as JSON. Its times stay text meanwhile, since a float would round them.
fn rewritten(edit: impl FnOnce(&mut Value)) -> String {
    let sample = String::from_utf8(data("kineto.json")).unwrap();
    let mut parts = sample.split(r#""ts": "#);
    let mut quoted = parts.next().unwrap().to_owned();
    for part in parts {
        let (time, rest) = part.split_at(part.find([',', '}']).unwrap());
        quoted += &format!(r#""ts": "@{time}@"{rest}"#);
    }
    let mut document = quoted.parse().unwrap();
    edit(&mut document);
    document.to_string().replace("\"@", "").replace("@\"", "")
}

fn with_events(edit: impl FnOnce(&mut Vec<Value>)) -> String {
    rewritten(|document| edit(document["traceEvents"].as_array_mut().unwrap()))
}

fn with_ids(spell: fn(u64) -> Value) -> String {
    with_events(|events| {
        for event in events {
            for key in ["pid", "tid"] {
                if let Some(id) = event[key].as_u64() {
                    event[key] = spell(id);
                }
            }
        }
    })
}

fn base_time_last(document: &mut Value) {
    *document = document.as_object().unwrap().clone().into_iter().rev().collect();
}

/// The last two events are the beginning and the end of one slice, and keep their order.
fn reverse(events: &mut [Value]) {
    events.split_last_chunk_mut::<2>().unwrap().0.reverse();
}

#[test]
fn every_form_gives_the_same_trace() {
    let (lab, sample) = (Lab::new(), String::from_utf8(data("kineto.json")).unwrap());
    let clean = story(lab.convert_bytes(&sample).0);
    let old_categories = sample
        .replace(r#""cat": "kernel""#, r#""cat": "Kernel""#)
        .replace(r#""cat": "gpu_memcpy""#, r#""cat": "Memcpy""#);
    for (name, form) in [
        ("a byte-order mark", format!("\u{feff}{sample}")),
        ("CRLF", sample.replace('\n', "\r\n")),
        ("a blank first line", format!("\n{sample}")),
        ("minified", rewritten(|_| {})),
        ("sorted keys", rewritten(Value::sort_all_objects)),
        ("the base time last", rewritten(base_time_last)),
        ("events reversed", with_events(|events| reverse(events))),
        ("pids as strings", with_ids(|id| json!(id.to_string()))),
        ("pids as floats", with_ids(|id| json!(id as f64))),
        ("old categories", old_categories),
        ("no flows", with_events(|events| events.retain(|event| event["cat"] != "ac2g"))),
    ] {
        assert_ne!(form, sample, "{name}");
        assert_eq!(story(lab.convert_bytes(form).0), clean, "{name}");
    }
    assert_eq!(story(lab.convert_bytes(gzip(sample.as_bytes())).0), clean, "gzip");

    let mut piped = lab.command(["convert", "-", "-o", "piped.pftrace"]);
    Output::of(piped.stdin(File::open(lab.path("data/kineto.json")).unwrap())).with_status(0);
    assert_eq!(story(Records::read(&lab.read("piped.pftrace"))), clean, "standard input");
}

#[test]
fn a_bare_array_and_other_names_for_the_runtime_give_the_same_arrows() {
    let (lab, sample) = (Lab::new(), String::from_utf8(data("kineto.json")).unwrap());
    let (reduce, copy) = ("ncclDevKernel_AllReduce", "Memcpy DtoH (Device -> Pinned)");
    let expected =
        json!([["gemm", reduce, copy], [["gemm", reduce], [reduce, "cudaDeviceSynchronize"]]]);
    for form in [
        rewritten(|document| *document = document["traceEvents"].take()),
        sample.replace(r#""cuda_runtime""#, r#""Runtime""#),
        sample.replace(r#""cuda_runtime""#, r#""xpu_runtime""#),
        sample,
    ] {
        assert_eq!(arrows(&lab.convert_bytes(form).0), expected);
    }
}

#[test]
fn from_and_to_count_from_the_first_event() {
    let lab = Lab::new();
    let (records, _) = lab.convert("data/kineto.json --from 85us --to 95us");
    assert_eq!(records.work_names(), ["ncclDevKernel_AllReduce"]);
    assert_has(&lab.fail("convert data/kineto.json --from 1h -o out"), "no event lies between");
}

#[test]
fn launches_with_no_work_are_not_nothing_lost() {
    let lab = Lab::new();
    let said = lab.succeed("convert data/faults/gpu-rows-stop.json -o once").stderr;
    assert_has(&said, "8 of 10 launches have no work");
    assert_lacks(&said, "nothing lost");
    let (_, said) = lab.convert("once");
    assert_has(&said, "8 launches have no work");
    assert_lacks(&said, "nothing lost");
}

#[test]
fn launches_during_a_capture_rightly_have_none() {
    let names = ["cudaStreamBeginCapture", "cudaLaunchKernel", "cudaStreamEndCapture"];
    let calls = (1..).zip(names).map(|(id, name)| call(name, id, 10 * id, 100));
    let (_, said) = Lab::new().convert_bytes(plain_file(calls.chain(launch("k", 9, 100))));
    assert_has(&said, "nothing lost");
    assert_lacks(&said, "warning");
}

#[test]
fn merging_a_killed_recording_counts_what_it_kept() {
    let lab = Lab::new();
    for rank in [0, 1] {
        lab.write(&format!("rank{rank}.json"), kineto::rank_file(rank, 1000, json!({})));
    }
    lab.succeed("convert rank0.json -o whole --no-compress");
    let whole = lab.read("whole");
    lab.write("killed", &whole[..memchr::memmem::rfind(&whole, b"Recording ended").unwrap()]);
    let (records, said) = lab.convert("killed rank1.json");
    assert_has(&said, "2 kernels, 0 copies, 0 fills, 2 host calls; records may be missing");
    assert_eq!(records.work.len(), 2);
}

#[test]
fn tensorflows_operations_and_python_calls_are_read() {
    let mut document: Value = serde_json::from_slice(&data("faults/jax.trace.json")).unwrap();
    let events = document["traceEvents"].as_array_mut().unwrap();
    events[1]["args"]["name"] = json!("a row with another name");
    events[5]["args"] = json!({"correlation_id": "1", "tf_op": "model/dense/MatMul:MatMul"});
    events.push(json!({
        "ph": "X", "name": "$train.py:12 step", "pid": 701, "tid": 4242, "ts": 90, "dur": 30,
    }));
    let lab = Lab::new();
    lab.write("tf.json", document.to_string());
    let report = lab.report("tf.json");
    assert_eq!(report["operators"][0]["name"], "model/dense/MatMul");
    assert_eq!(report["stacks"].columns("file line"), json!([["train.py", 12]]));
}
