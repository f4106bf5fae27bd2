//! The whole report of every trace in `tests/data`, as text and as JSON.
//!
//! A snapshot shows what a change does. It does not prove that the report is right, so a known
//! answer also belongs in an assertion. CONTRIBUTING.md says how to update the snapshots.

use std::fmt::Write;

use crate::support::{Json, Lab};

/// Returns what `report --all` prints, followed by its JSON with one row on each line.
fn whole_report(lab: &Lab, input: &str) -> String {
    let output = lab.run(&format!("report --all {input}"));
    let mut text = output.stdout + &output.stderr;
    if output.status == 0 {
        // The text shows the totals under `steady`.
        for (key, rows) in
            lab.report(input).as_object().unwrap().iter().filter(|(key, _)| *key != "steady")
        {
            write!(text, "\n--json {key}").unwrap();
            rows.rows().iter().for_each(|row| write!(text, "\n  {row}").unwrap());
        }
    }
    text
}

/// These are one test, since `glob!` would also take the failures of tests that run beside it.
#[test]
fn every_report_is_as_in_its_snapshot() {
    file();
    folder();
    diff();
}

fn file() {
    let lab = Lab::new();
    insta::glob!("../data", "**/*.{csv,gz,json,pb,pftrace,sql}", |path| {
        let (_, name) = path.to_str().unwrap().rsplit_once("/tests/data/").unwrap();
        let input = if name.ends_with(".sql") {
            lab.database("dump.sqlite", name, "");
            "dump.sqlite".to_owned()
        } else {
            format!("data/{name}")
        };
        insta::assert_snapshot!(whole_report(&lab, &input));
    });
}

fn folder() {
    for name in ["faults/folder-with-sidecar", "faults/two-windows", "jax"] {
        let report = whole_report(&Lab::new(), &format!("data/{name}"));
        insta::assert_snapshot!(format!("folder@{name}"), report);
    }
}

fn diff() {
    for [name, before, after] in [
        ["stray_read", "culprits/healthy", "culprits/item"],
        ["more_syncs", "format-1/train", "format-1/train-more-syncs"],
    ] {
        let output =
            Lab::new().succeed(&format!("diff data/{before}.pftrace data/{after}.pftrace"));
        insta::assert_snapshot!(format!("diff@{name}"), output.stdout);
    }
}
