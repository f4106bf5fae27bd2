//! Files that are too large or too strange to import get a result or a refusal that names a limit.

use prost::encoding::encode_varint;
use serde_json::{Map, Value, json};

use crate::support::kineto::{call, kernel, launch, plain_file, with};
use crate::support::*;

const MAX_TEXT_BYTES: usize = 30 << 10;
const CUT_WARNING: &str = "over the limit of 30 KiB were cut";

/// Checks that both `report` and `convert` refuse the file `input` with this limit in the error.
#[track_caller]
fn assert_refused(lab: &Lab, limit: &str) {
    assert_has(&lab.fail("report input"), limit);
    assert_has(&lab.fail("convert input -o out.pftrace"), limit);
    assert!(!lab.exists("out.pftrace"));
}

fn lab_with(input: impl AsRef<[u8]>) -> Lab {
    let lab = Lab::new();
    lab.write("input", input);
    lab
}

/// Returns a lab whose `input` is a small export of Nsight Systems that has had these changes.
fn lab_with_export(changes: &str) -> Lab {
    let lab = Lab::new();
    lab.database("input", "nsys/nodes.sql", changes);
    lab
}

/// Returns the start of an SQL statement in which `numbers` has `n` from 1 to `count`.
fn with_numbers(count: u32) -> String {
    format!(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT {count})"
    )
}

fn cut(letter: &str) -> String {
    letter.repeat(MAX_TEXT_BYTES) + "…"
}

/// Returns a protobuf field that holds bytes or a message.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    encode_varint(content.as_ref().len() as u64, &mut bytes);
    [&bytes, content.as_ref()].concat()
}

#[test]
fn too_many_ranks_are_refused_however_they_are_told_apart() {
    let labelled = (0..4097).map(|rank| {
        with(call("cudaLaunchKernel", 1, 1000, 0), json!({"pid": format!("rank{rank}_100")}))
    });
    assert_refused(&lab_with(plain_file(labelled)), "more than 4096 ranks");
    let with_equal_ids = (0..4097).map(|rank| call("cudaLaunchKernel", 1, 1000, 100 + rank));
    assert_refused(&lab_with(plain_file(with_equal_ids)), "more than 4096 ranks");
    let rocprof = json!({"rocprofiler-sdk-tool": vec![json!({}); 4097]});
    assert_refused(&lab_with(rocprof.to_string()), "more than 4096 ranks");
}

#[test]
fn each_of_many_processes_gets_its_own_work() {
    let (mut events, mut expected) = (Vec::new(), Vec::new());
    for id in 1..=500 {
        let (name, pid, ts) = (format!("k{id:03}"), 1000 + id as u32, 100 * id);
        events.extend([call("cudaLaunchKernel", id, ts, pid), kernel(&name, id, ts + 10, pid % 4)]);
        expected.push((name, pid, ts));
    }
    let (records, _) = Lab::new().convert_bytes(plain_file(events));
    assert_eq!(json!(records.launches()), json!(expected));
    assert_eq!(records.gpus_processes_and_launches(), [4, 500, 500]);
}

#[test]
fn too_many_processes_are_refused() {
    let calls = (1..=8193).map(|id| call("cudaLaunchKernel", id, 1000, id as u32));
    assert_refused(&lab_with(plain_file(calls)), "more than 8192 processes");
    let lab = lab_with_export(&format!(
        "{} INSERT INTO OSRT_API (start, end, globalTid) SELECT 1, 2, n << 24 FROM numbers",
        with_numbers(8193)
    ));
    assert_refused(&lab, "more than 8192 processes");
}

#[test]
fn too_many_gpus_are_refused() {
    let kernels = (0..8193).map(|gpu| kernel("k", 1, 1000, gpu));
    assert_refused(&lab_with(plain_file(kernels)), "more than 8192 GPUs");
    let listed = Value::from_iter((0..8193).map(|gpu| json!({"id": gpu})));
    let file = kineto::file(launch("k", 1, 1000), json!({"deviceProperties": listed}));
    assert_refused(&lab_with(file), "more than 8192 GPUs");
    let lab = lab_with_export(&format!(
        "{} INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId) SELECT 1, 2, n FROM numbers",
        with_numbers(8193)
    ));
    assert_refused(&lab, "more than 8192 GPUs");
}

#[test]
fn long_names_and_values_are_cut_with_a_warning() {
    let [call, kernel] = launch(&"k".repeat(1 << 20), 1, 1000);
    let kernel = with(kernel, json!({"note": "v".repeat(1 << 20)}));
    let lab = Lab::new();
    let (records, said) = lab.convert_bytes(plain_file([call, kernel]));
    assert_has(&said, CUT_WARNING);
    assert_eq!(records.work_names(), [cut("k")]);
    assert_eq!(records.work[0].slice.args["note"], cut("v").into());
    assert_eq!(lab.report("out.pftrace")["kernels"].sum("count"), 1);

    let (records, said) = lab.convert_bytes(plain_file(launch(&"k".repeat(MAX_TEXT_BYTES), 1, 1)));
    assert_lacks(&said, CUT_WARNING);
    assert_eq!(records.work_names()[0].len(), MAX_TEXT_BYTES);
}

#[test]
fn args_past_the_limits_are_left_out_with_a_warning() {
    for (count, value_bytes, kept) in [(2000, 1, 1024), (200, 30_000, 139)] {
        let args = (0..count).map(|key| (format!("arg{key}"), json!("v".repeat(value_bytes))));
        let args = Value::from(Map::from_iter(args));
        let slice = json!({"ph": "X", "name": "op", "pid": 100, "tid": 100, "ts": 1, "args": args});
        let in_event = plain_file(launch("k", 1, 1000).into_iter().chain([slice]));
        let in_metadata = kineto::file(launch("k", 1, 1000), args);
        for (file, name) in [(in_event, "op"), (in_metadata, "Trace metadata")] {
            let (records, said) = Lab::new().convert_bytes(file);
            assert_has(&said, "args over the limit of 1024 or 4 MiB");
            let slice = records.slices.iter().find(|slice| slice.name == name).unwrap();
            // The metadata also has the base time, and may pass the limit on bytes by one value.
            assert!((kept..=kept + 2).contains(&slice.args.len()), "{name}: {}", slice.args.len());
        }
    }
}

#[test]
fn json_whose_broken_events_each_run_over_all_the_others_is_refused() {
    let broken = r#"{"name": "{{"x}, "#.repeat(20_000);
    let file = plain_file(launch("k", 1, 1000)).replace("}]", &format!("}}, {broken}\n]"));
    assert_refused(&lab_with(file), "it is too damaged");
}

#[test]
fn a_field_of_rocprofv3_with_an_endless_path_is_refused() {
    let record = json!({"k".repeat(300): {"a": 1}});
    let file = json!({"rocprofiler-sdk-tool": [{"buffer_records": {"hip_api": [record]}}]});
    assert_refused(&lab_with(file.to_string()), "over the limit of 256 bytes");
}

#[test]
fn an_xplane_of_empty_events_is_refused() {
    let space =
        |events| field(1, [field(2, "/host:CPU"), field(3, field(4, "").repeat(events))].concat());
    assert_has(&Lab::new().convert_bytes(space(1000)).1, "1000 events");
    assert_refused(&lab_with(space(1_000_000)), "more events and args than the limit");
}

#[test]
fn repeated_ids_in_a_database_do_not_multiply_its_events() {
    let repeat = |table: &str, columns: &str| {
        format!(
            "CREATE TABLE new AS SELECT * FROM {table};
             {} INSERT INTO new SELECT {columns} FROM {table}, numbers;
             DROP TABLE {table}; ALTER TABLE new RENAME TO {table};",
            with_numbers(100)
        )
    };
    let rocpd = [
        "DROP VIEW rocpd_kernel_dispatch;".to_owned(),
        repeat("rocpd_string_run", "id, 'other'"),
        repeat("rocpd_event_run", "rocpd_event_run.*"),
        repeat("rocpd_track_run", "rocpd_track_run.*"),
    ];
    for (dump, changes) in
        [("nsys/nodes.sql", repeat("StringIds", "id, 'other'")), ("rocpd.sql", rocpd.concat())]
    {
        let [clean, repeated] = ["", &changes].map(|changes| {
            let lab = Lab::new();
            lab.database("input", dump, changes);
            let (records, _) = lab.convert("input");
            (json!(records.work_names()), records.slices)
        });
        assert_eq!(repeated, clean, "{dump}");
    }
}

#[test]
fn long_names_in_a_database_are_cut_with_a_warning() {
    let long = "printf('%.*c', 1 << 20, 'k')";
    let lab =
        lab_with_export(&format!("UPDATE StringIds SET value = {long} WHERE value = 'spin(long)'"));
    let (records, said) = lab.convert("input");
    assert_has(&said, CUT_WARNING);
    assert!(records.work_names().contains(&&*cut("k")));

    let lab =
        lab_with_export(&format!("UPDATE NVTX_EVENTS SET text = {long} WHERE eventType = 59"));
    let (records, said) = lab.convert("input");
    assert_has(&said, CUT_WARNING);
    assert!(records.count_slices(&cut("k")) > 0);

    let lab = Lab::new();
    let rename = format!("UPDATE rocpd_info_kernel_symbol_run SET display_name = {long}");
    lab.database("input", "rocpd.sql", &rename);
    let (records, said) = lab.convert("input");
    assert_has(&said, CUT_WARNING);
    assert_eq!(records.work_names()[0], cut("k"));
}
