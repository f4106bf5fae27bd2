//! Reads Nsight Systems' SQLite exports of tests/data/nsys/scene.cu. The tests change an export to
//! look like one from another release, or like one that was damaged.

use serde_json::{Value, json};

use crate::support::*;

const KERNELS: &str = "CUPTI_ACTIVITY_KIND_KERNEL";
const CALLS: &str = "CUPTI_ACTIVITY_KIND_RUNTIME";

/// Returns a lab whose `scene.sqlite` has had these changes.
fn scene(changes: &str) -> Lab {
    let lab = Lab::new();
    lab.database("scene.sqlite", "nsys/nodes.sql", changes);
    lab
}

/// Returns SQL that drops these columns, whose names are separated by spaces.
fn drop_columns(table: &str, columns: &str) -> String {
    columns.split(' ').map(|name| format!("ALTER TABLE {table} DROP COLUMN {name};")).collect()
}

/// Returns SQL that replaces a table by a selection of its columns, in this order of rows.
fn rebuild(table: &str, columns: &str, order: &str) -> String {
    format!(
        "CREATE TABLE new AS SELECT {columns} FROM {table} ORDER BY {order};
         DROP TABLE {table}; ALTER TABLE new RENAME TO {table};"
    )
}

fn work_and_arrows(records: &Records) -> Value {
    let work = records.work.iter().map(|work| {
        json!([work.slice.name, work.slice.start, work.slice.end, work.stream, work.launch])
    });
    json!([Value::from_iter(work), records.waits])
}

#[test]
fn every_form_gives_the_same_trace() {
    let older_schema = [
        drop_columns(KERNELS, "greenContextId mangledName sharedMemoryLimitConfig"),
        drop_columns("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "eventSyncId"),
        drop_columns("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "eventSyncId"),
        drop_columns("NVTX_EVENTS", "jsonText"),
        "DROP TABLE TARGET_INFO_CUDA_DEVICE".to_owned(),
    ];
    let no_names = "DROP TABLE PROCESSES; DROP TABLE ThreadNames; DROP TABLE TARGET_INFO_GPU";
    let reversed = [KERNELS, CALLS, "NVTX_EVENTS"].map(|table| rebuild(table, "*", "start DESC"));
    let floats = "start * 1.0 AS start, end, globalTid * 1.0 AS globalTid,
                  correlationId * 1.0 AS correlationId, nameId";
    let timed_tables = [
        KERNELS,
        CALLS,
        "CUPTI_ACTIVITY_KIND_MEMCPY",
        "CUPTI_ACTIVITY_KIND_MEMSET",
        "NVTX_EVENTS",
        "CUDA_GRAPH_NODE_EVENTS",
        "OSRT_API",
    ];
    let base = "(SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME)";
    let normalized = timed_tables
        .map(|table| format!("UPDATE {table} SET start = start + {base}, end = end + {base};"));

    let (clean, _) = scene("").convert("scene.sqlite");
    assert!(clean.work.len() == 18 && !clean.waits.is_empty());
    for (name, changes) in [
        ("an older schema", older_schema.concat()),
        ("a newer schema", format!("ALTER TABLE {KERNELS} ADD COLUMN graphId")),
        ("no names", no_names.to_owned()),
        ("rows in any order", reversed.concat()),
        ("floats", rebuild(CALLS, floats, "rowid")),
        ("--ts-normalize", normalized.concat()),
        ("a write-ahead log", "PRAGMA journal_mode = WAL".to_owned()),
    ] {
        let (records, _) = scene(&changes).convert("scene.sqlite");
        assert_eq!(work_and_arrows(&records), work_and_arrows(&clean), "{name}");
    }

    let lab = scene("PRAGMA journal_mode = WAL");
    for content in [lab.read("scene.sqlite"), gzip(&lab.read("scene.sqlite"))] {
        let name = "a ?strange #name%20";
        lab.write(name, content);
        Output::of(&mut lab.command(["convert", name, "-o", "out"])).with_status(0);
        assert_eq!(work_and_arrows(&Records::read(&lab.read("out"))), work_and_arrows(&clean));
    }
}

#[test]
fn kernels_are_read_without_their_calls() {
    let (records, _) = scene(&format!("DROP TABLE {CALLS}")).convert("scene.sqlite");
    assert_eq!((records.work.len(), records.gpus_processes_and_launches()), (18, [1, 1, 0]));
}

#[test]
fn a_stretch_of_time_is_cut_out() {
    let lab = scene("");
    let (whole, _) = lab.convert("scene.sqlite");
    let origin = whole.slices.iter().map(|slice| slice.start).min().unwrap();
    let in_first_kernel = whole.work[1].slice.start - origin + 1000;
    let (head, _) = lab.convert(&format!("scene.sqlite --to {in_first_kernel}ns"));
    assert_eq!(head.work_names(), ["Memcpy HtoD (Pageable -> Device)", "spin(long)"]);
}

#[test]
fn missing_records_get_a_warning() {
    let diagnostic = "DIAGNOSTIC_EVENT (severity, text) VALUES (2, 'Not all CUDA events\x1b')";
    let no_nodes = "WHERE graphNodeId; DROP TABLE CUPTI_ACTIVITY_KIND_MEMSET";
    for (change, warning, kernels) in [
        (
            format!("UPDATE {KERNELS} SET end = 'soon' WHERE rowid = 1"),
            "1 records LOST (1 malformed)",
            11,
        ),
        (
            format!("UPDATE {KERNELS} SET start = 0, end = 0 WHERE rowid = 1"),
            "LOST (1 untimed)",
            11,
        ),
        (format!("INSERT INTO {diagnostic}"), "Systems says: Not all CUDA events\u{fffd}", 12),
        (format!("DELETE FROM {KERNELS} {no_nodes}"), "3 launches of graphs have no work", 6),
    ] {
        let lab = scene(&change);
        let (_, said) = lab.convert("scene.sqlite");
        assert_has(&said, warning);
        assert_lacks(&said, "nothing lost");
        assert_eq!(lab.report("out.pftrace")["kernels"].sum("count"), kernels);
    }
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    const CONVERT: &str = "convert scene.sqlite -o out.pftrace";
    assert_has(&scene(&drop_columns(KERNELS, "end")).fail(CONVERT), "has no column `end`");
    let lab = scene("");
    lab.write("scene.sqlite", &lab.read("scene.sqlite")[..20_000]);
    assert_has(&lab.fail(CONVERT), "scene.sqlite: SQLite cannot read it");
    assert!(!lab.exists("out.pftrace"));
}

#[test]
fn a_view_is_never_run() {
    let lab = scene(
        "DROP TABLE NVTX_EVENTS;
         CREATE VIEW NVTX_EVENTS AS
         WITH RECURSIVE endless(start) AS (SELECT 1 UNION ALL SELECT start + 1 FROM endless)
         SELECT *, 1 AS end FROM endless",
    );
    assert_eq!(lab.report("scene.sqlite")["kernels"].row("name", "spin(long)")["count"], 3);
}
