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
