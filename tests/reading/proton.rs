//! The files of Triton's profiler, Proton.

use serde_json::{Value, json};

use crate::support::*;

const LINE_FOR_EACH_STREAM: &str = "data/proton.chrome_trace";
const ONE_OBJECT: &str = "data/proton-with-scopes.json";

fn names_and_streams(records: &Records) -> Vec<(&str, u64)> {
    records.work.iter().map(|work| (&*work.slice.name, work.stream)).collect()
}

#[test]
fn every_line_is_a_stream() {
    let lab = Lab::new();
    let (records, _) = lab.convert(LINE_FOR_EACH_STREAM);
    assert_eq!(names_and_streams(&records), [("matmul", 7), ("softmax", 13)].repeat(3));
    for input in [LINE_FOR_EACH_STREAM, "out.pftrace"] {
        let report = lab.report(input);
        assert_eq!(report["ranges"].columns("name gpu_ns"), json!([["layer", 240 * US]]));
        assert_eq!(report["warnings"], json!([]));
    }
}

#[test]
fn one_object_has_streams_by_name_and_nested_scopes() {
    let lab = Lab::new();
    let (records, _) = lab.convert(ONE_OBJECT);
    assert_eq!(names_and_streams(&records), [("flash", 7), ("norm", 13)].repeat(4));
    assert_eq!(records.count_slices("attention"), 4);
    // The start of a scope is not a launch.
    assert_eq!(records.gpus_processes_and_launches(), [1, 1, 0]);
    for input in [ONE_OBJECT, "out.pftrace"] {
        assert_eq!(
            lab.report(input)["ranges"].columns("name depth gpu_ns"),
            json!([["block", 0, 3960 * US], ["attention", 1, 2400 * US]])
        );
    }
}

#[test]
fn a_later_line_that_is_cut_short_keeps_its_whole_events() {
    let file = data("proton.chrome_trace");
    let (records, said) = Lab::new().convert_bytes(&file[..file.len() - 30]);
    assert_eq!(records.work.len(), 5);
    assert_has(&said, "cut short");
}

#[test]
fn other_files_that_are_joined_are_still_refused() {
    let lab = Lab::new();
    for name in ["kineto.json", "proton-with-scopes.json"] {
        lab.write("twice.json", data(name).repeat(2));
        assert_has(&lab.fail("report twice.json"), "expected the end of the file");
    }
}

#[test]
fn a_tree_is_named_with_the_way_to_record_a_trace() {
    let node = |name: &str, children: Vec<Value>| {
        let frame = json!({"name": name, "type": "function"});
        json!({"children": children, "frame": frame, "metrics": {"time (ns)": 40}})
    };
    let lab = Lab::new();
    for depth in [0, 1, 3, 20] {
        let scopes = (0..depth).fold(Vec::new(), |inner, _| vec![node("layer", inner)]);
        let tree = json!([node("ROOT", scopes), {"CUDA": {}}]);
        // Proton starts with an empty line, and indents by four.
        lab.write("proton.hatchet", format!("\n{tree:#}\n").replace("  ", "    "));
        let error = lab.fail("report proton.hatchet");
        assert_has(&error, "Proton's .hatchet tree");
        assert_has(&error, r#"data="trace""#);
    }
}
