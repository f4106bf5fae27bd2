//! Seeded property tests of every reader of outside bytes.
#![cfg(feature = "cli")]

#[path = "../fuzz/src/readers.rs"]
mod readers;

use gpufetto::internal::activity::Count;
use gpufetto::internal::analysis::Scope;
use gpufetto::internal::input::InputOptions;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

const KINETO: &[u8] = include_bytes!("data/kineto.json");
const ROCPROF: &[u8] = include_bytes!("data/rocprofv3.json");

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

fn kernels(input: &[u8]) -> u64 {
    let written = readers::rewrite(input, InputOptions::default(), None, &mut readers::CheckedSink);
    written.map_or(0, |(counts, _)| counts[Count::Kernels])
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_reader_takes_any_records(bytes in records()) {
        readers::ALL.iter().for_each(|(_, read)| read(&bytes));
    }

    #[test]
    fn every_reader_takes_damaged_json(
        sample in select(vec![KINETO, ROCPROF]),
        edits in vec((any::<Index>(), select(b"0199999-.e\"\\{}[],:\xff".to_vec())), 1..4),
    ) {
        let mut bytes = sample.to_vec();
        edits.into_iter().for_each(|(place, byte)| bytes.insert(place.index(sample.len()), byte));
        readers::ALL.iter().for_each(|(_, read)| read(&bytes));
    }

    #[test]
    fn any_collectives_of_several_ranks_add_up(files in ranks()) {
        let inputs = Vec::from_iter(files.iter().map(String::as_bytes));
        prop_assert!(!readers::report(&inputs, &Scope::default()).unwrap().1.collectives.is_empty());
    }

    #[test]
    fn a_file_cut_anywhere_keeps_exactly_its_whole_kernels(cut: Index) {
        let head = &KINETO[..cut.index(KINETO.len())];
        let is_whole_kernel = |line: &&str| line.contains("\"kernel\"") && line.trim_end_matches(',').ends_with("}}");
        prop_assert_eq!(kernels(head), str::from_utf8(head).unwrap().lines().filter(is_whole_kernel).count() as u64);
    }
}
