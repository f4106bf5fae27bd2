//! Traces that earlier releases wrote must open whole in every later one.

use serde_json::{Value, json};

use crate::support::*;

/// `answers/NAME.json` is what the release of format 1 printed for `report --json`.
#[test]
fn the_first_releases_keys_and_values_stay() {
    // The causes of idle time have been corrected since, and the order of equal rows is free.
    let comparable = |rows: &Value| {
        let without_causes = |row: &Value| {
            let mut row = kineto::with(row.clone(), json!({"idle": null}));
            row.sort_all_objects();
            row.to_string()
        };
        let mut rows = Vec::from_iter(rows.rows().iter().map(without_causes));
        rows.sort();
        rows
    };
    let lab = Lab::new();
    for file in lab.list("data/format-1") {
        let report = lab.report(&format!("data/format-1/{file}"));
        let answer = data(&format!("../reading/answers/{}", file.replace(".pftrace", ".json")));
        for (key, rows) in serde_json::from_slice::<Value>(&answer).unwrap().as_object().unwrap() {
            assert_eq!(comparable(&report[key]), comparable(rows), "{key} of {file}");
        }
    }
}

#[test]
fn converting_a_stored_trace_to_either_layout_changes_no_total() {
    let lab = Lab::new();
    for folder in ["data/format-1", "data/format-2"] {
        for file in lab.list(folder) {
            let totals = |path: &str| {
                let report = lab.report(&format!("{path} --top 100000"));
                assert!(report["kernels"].sum("count") > 0);
                fields(&report, "kernels copies gpus streams ranges operators stacks syncs")
            };
            let stored = totals(&format!("{folder}/{file}"));
            for layout in ["gpu", "track-event"] {
                lab.convert(&format!("{folder}/{file} --layout {layout}"));
                assert_eq!(totals("out.pftrace"), stored, "{folder}/{file} as {layout}");
            }
        }
    }
}

/// A trace starts with a line feed and its first packet's length, which may look like `[` or `{`.
#[test]
fn no_length_of_the_first_packet_makes_a_trace_look_like_json() {
    let (lab, stored) = (Lab::new(), "format-1/demo-track-event.pftrace");
    let kernels = &lab.report(&format!("data/{stored}"))["kernels"];
    for length in *b"[{ \t\r\n" {
        // This packet has one field, with a number that neither Perfetto nor gpufetto uses.
        let mut packet = vec![b'\n', length, 0xfa, 0x7c, length - 3];
        packet.resize(2 + usize::from(length), b' ');
        lab.write("padded.pftrace", [packet, data(stored)].concat());
        assert_eq!(&lab.report("padded.pftrace")["kernels"], kernels, "{length} bytes");
    }
}
