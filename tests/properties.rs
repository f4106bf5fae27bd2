//! Seeded property tests of every reader of outside bytes.
#![cfg(feature = "cli")]

#[path = "../fuzz/src/readers.rs"]
mod readers;

use gpufetto::command_line::model::{Count, Counts};
use gpufetto::command_line::reading::{ConvertOptions, Scope};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

const KINETO: &[u8] = include_bytes!("data/kineto.json");
const ROCPROF: &[u8] = include_bytes!("data/rocprofv3.json");
const OTHER_JSON: [&[u8]; 5] = [
    include_bytes!("data/faults/jax.trace.json"),
    include_bytes!("data/faults/mtia.json"),
    include_bytes!("data/faults/unitrace.json"),
    include_bytes!("data/faults/merged-labelled-pids.json"),
    include_bytes!("data/faults/empty-value.json"),
];
const XPLANE: &[u8] = include_bytes!("data/jax/vm.xplane.pb");
/// Each with its table of kernels.
const DATABASES: [(&str, &str); 2] = [
    (include_str!("data/nsys/nodes.sql"), "CUPTI_ACTIVITY_KIND_KERNEL"),
    (include_str!("data/rocpd.sql"), "rocpd_kernel_dispatch_run"),
];

/// Picks a table, a column and a row, and gives the SQL of a value for it.
type Edit = ([Index; 3], &'static str);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let values = vec![
        "NULL",
        "0",
        "-1",
        "1",
        "3",
        "1e300",
        "'x'",
        "x'ff'",
        "4294967295",
        "9223372036854775807",
        "-9223372036854775807",
    ];
    vec((any::<[Index; 3]>(), select(values)), 1..12)
}

/// The bytes of a database whose tables `LIKE` a pattern were edited, and its number of rows in
/// them.
fn edited(dump: &str, tables: &str, edits: &[Edit]) -> (Vec<u8>, u64) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let database = rusqlite::Connection::open(&file).unwrap();
    database.execute_batch(&format!("PRAGMA synchronous = 0; BEGIN; {dump} COMMIT")).unwrap();
    let texts = |sql: &str| -> Vec<String> {
        let mut statement = database.prepare(sql).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let tables = texts(&format!(
        "SELECT name FROM sqlite_schema WHERE type = 'table' AND name LIKE '{tables}'"
    ));
    let rows = |table: &str| texts(&format!("SELECT rowid || '' FROM {table}"));
    for ([table, column, row], value) in edits {
        let table = table.get(&tables);
        let columns = texts(&format!("SELECT name FROM pragma_table_info('{table}') WHERE NOT pk"));
        if let rows @ [_, ..] = &rows(table)[..] {
            let (column, row) = (column.get(&columns), row.get(rows));
            database
                .execute(
                    &format!("UPDATE {table} SET `{column}` = {value} WHERE rowid = {row}"),
                    [],
                )
                .unwrap();
        }
    }
    (std::fs::read(&file).unwrap(), tables.iter().map(|table| rows(table).len() as u64).sum())
}

/// Ranks' files with equal ids, joined. Each has a GPU of its own.
fn joined(delays: &[Vec<u64>]) -> String {
    let events = (0..).zip(delays).flat_map(|(rank, delays)| {
        (1..).zip(delays).flat_map(move |(id, delay)| {
            let args = serde_json::json!({"correlation": id, "stream": 7});
            [
                serde_json::json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel",
                    "pid": 100 + rank, "tid": 1, "ts": 1000 * id, "dur": 1, "args": args}),
                serde_json::json!({"ph": "X", "cat": "kernel", "name": "k", "pid": rank, "tid": 7,
                    "ts": 1000 * id + delay, "dur": 1, "args": args}),
            ]
        })
    });
    serde_json::Value::from_iter(events).to_string()
}

/// Its operation, five numbers for its args, and its length.
type Kernel = (&'static str, [u64; 5], u64);

/// Three ranks' files, whose collectives have any args and times and may or may not go together.
fn ranks() -> impl Strategy<Value = Vec<String>> {
    let number = || prop_oneof![8 => 0..4u64, 1 => Just(u64::MAX >> 11), 1 => any::<u64>()];
    let operation =
        select(vec!["allreduce", "allreduce", "broadcast", "send", "recv", "all_to_allv"]);
    let kernel = (operation, [number(), number(), number(), number(), number()], 0..3_000_000u64);
    let file = |(rank, kernels): (usize, Vec<Kernel>)| {
        let events = (1..).zip(kernels).map(|(place, (name, [group, size, own, sequence, count], length))| {
            serde_json::json!({"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7,
                "ts": place * 1_000_000, "dur": length * (count % 1000),
                "args": {"Collective name": name, "Process Group Name": group % 2, "Group size": size,
                    "Rank": own, "Dst Rank": count, "Seq": sequence, "In msg nelems": count, "dtype": "Long"}})
        });
        serde_json::json!({"distributedInfo": {"rank": rank}, "traceEvents": Vec::from_iter(events)}).to_string()
    };
    vec(vec(kernel, 1..12), 3)
        .prop_map(move |ranks| ranks.into_iter().enumerate().map(file).collect())
}

/// Records of real kinds, whose fields are mostly small so that they refer to each other.
fn records() -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![8 => 0..4u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    let kind = select(vec![1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 17, 22, 36, 38, 49]);
    let record = (kind, vec(word, readers::RECORD_BYTES / 4 - 1))
        .prop_map(|(kind, words)| [vec![kind], words].concat());
    (vec(record, 1..24), 0..readers::RECORD_BYTES).prop_map(|(records, cut)| {
        let bytes = Vec::from_iter(records.concat().into_iter().flat_map(u32::to_ne_bytes));
        bytes[..bytes.len() - cut].to_vec()
    })
}

fn read_as_file(bytes: &[u8]) {
    let of_files = readers::ALL.iter().filter(|(name, _)| matches!(*name, "convert" | "analyse"));
    of_files.for_each(|(_, read)| read(bytes));
}

/// All the counts are zero for a file that is refused.
fn counts(input: &[u8]) -> Counts {
    readers::rewrite(input, &ConvertOptions::default()).unwrap_or_default()
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_reader_takes_any_records(bytes in records()) {
        readers::ALL.iter().for_each(|(_, read)| read(&bytes));
    }

    #[test]
    fn every_reader_takes_damaged_json(
        sample in select([&[KINETO, ROCPROF][..], &OTHER_JSON].concat()),
        edits in vec((any::<Index>(), select(b"0199999-.e\"\\{}[],:\xff".to_vec())), 1..4),
    ) {
        let mut bytes = sample.to_vec();
        edits.into_iter().for_each(|(place, byte)| bytes.insert(place.index(sample.len()), byte));
        readers::ALL.iter().for_each(|(_, read)| read(&bytes));
    }

    #[test]
    fn every_reader_takes_a_damaged_xplane(edits in vec((any::<Index>(), 0..128u8), 1..4)) {
        let mut bytes = XPLANE.to_vec();
        edits.into_iter().for_each(|(place, byte)| bytes[place.index(XPLANE.len())] = byte);
        read_as_file(&bytes);
    }

    #[test]
    fn every_reader_takes_any_values_in_a_database(sample in select(&DATABASES), edits in edits()) {
        let (bytes, _) = edited(sample.0, "%", &edits);
        prop_assert!(counts(&bytes)[Count::Written] > 0);
        read_as_file(&bytes);
    }

    #[test]
    fn each_kernel_in_a_database_is_written_or_counted(sample in select(&DATABASES), edits in edits()) {
        let (bytes, rows) = edited(sample.0, sample.1, &edits);
        let counts = counts(&bytes);
        prop_assert_eq!(counts[Count::Kernels] + counts.lost(), rows);
    }

    #[test]
    fn a_name_that_was_not_escaped_costs_at_most_its_event(name in r#"[a"\\,: (){}\[\]]{0,12}"#) {
        let text = str::from_utf8(KINETO).unwrap().replace("train.py(3): step", &name);
        let (clean, damaged) = (counts(KINETO), counts(text.as_bytes()));
        prop_assert_eq!(damaged[Count::Kernels], clean[Count::Kernels]);
        prop_assert_eq!(damaged[Count::Written] + damaged.lost(), clean[Count::Written]);
    }

    #[test]
    fn joined_ranks_keep_their_own_gpus(delays in vec(vec(0..900u64, 1..6), 2..5)) {
        let report = readers::report(&[joined(&delays).as_bytes()], &Scope::default()).unwrap();
        let streams = serde_json::to_value(&report.whole.streams).unwrap();
        let owner = |it: &serde_json::Value| it["pid"].as_u64().unwrap() - it["gpu"].as_u64().unwrap();
        prop_assert_eq!(Vec::from_iter(streams.as_array().unwrap().iter().map(owner)), vec![100; delays.len()]);
    }

    #[test]
    fn any_collectives_of_several_ranks_add_up(files in ranks()) {
        let inputs = Vec::from_iter(files.iter().map(String::as_bytes));
        prop_assert!(!readers::report(&inputs, &Scope::default()).unwrap().collectives.is_empty());
    }

    #[test]
    fn a_file_cut_anywhere_keeps_exactly_its_whole_kernels(cut: Index) {
        let head = &KINETO[..cut.index(KINETO.len())];
        let is_whole_kernel = |line: &&str| line.contains("\"kernel\"") && line.trim_end_matches(',').ends_with("}}");
        prop_assert_eq!(counts(head)[Count::Kernels], str::from_utf8(head).unwrap().lines().filter(is_whole_kernel).count() as u64);
    }
}
