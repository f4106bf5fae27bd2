//! One stage at a time, on a real CUPTI capture. An item is a record.

use std::hint::black_box;

use divan::Bencher;
use gpufetto::command_line::model::{Activity, Layout};
use gpufetto::command_line::recorder::{FileOptions, TraceFile};
use gpufetto::command_line::vendors::SavedRecords;
use gpufetto::test_support::records::{Work, WorkKind};
use gpufetto::test_support::sinks::Bundle;
use gpufetto::test_support::stages::{Anchor, Correlator, Item, Pipeline, Style, Timeline};

use crate::Memory;
use crate::support::{ALL_ARRIVED, CAPTURE, next_round, process};

struct Nowhere;

impl Timeline for Nowhere {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        black_box(item);
        Some(Anchor::default())
    }
}

fn records() -> Vec<Activity> {
    let mut records = Vec::new();
    SavedRecords::parse(CAPTURE).unwrap().decode(&mut records).unwrap();
    records
}

pub fn kernel() -> Work {
    let kernel = |record| match record {
        Activity::Work(work) if work.kind == WorkKind::Kernel => Some(work),
        _ => None,
    };
    records().into_iter().find_map(kernel).unwrap()
}

fn play(records: &mut [Activity], pipeline: &mut Pipeline<Memory>) {
    next_round(records).for_each(|record| pipeline.push(record));
    pipeline.advance(ALL_ARRIVED);
}

fn full_bundle() -> Bundle {
    let mut pipeline = Pipeline::new(Memory::default(), Style::default(), process());
    let mut records = records();
    while pipeline.sink().full.packets.is_empty() {
        play(&mut records, &mut pipeline);
    }
    std::mem::take(&mut pipeline.sink().full)
}

#[divan::bench(sample_count = 2000)]
fn decode(bencher: Bencher) {
    let (mut capture, mut records) = (SavedRecords::parse(CAPTURE).unwrap(), Vec::new());
    bencher.counter(capture.records.len()).bench_local(|| {
        records.clear();
        capture.decode(&mut records)
    });
}

#[divan::bench(sample_count = 2000)]
fn correlate(bencher: Bencher) {
    let (mut correlator, mut records) = (Correlator::default(), records());
    bencher.counter(records.len()).bench_local(|| {
        next_round(&mut records).for_each(|record| drop(correlator.push(record)));
        correlator.advance(ALL_ARRIVED, &mut Nowhere);
    });
}

#[divan::bench(args = [Layout::Gpu, Layout::TrackEvent], sample_count = 2000)]
fn correlate_and_encode(bencher: Bencher, layout: Layout) {
    let style = Style { layout, ..Style::default() };
    let (mut pipeline, mut records) =
        (Pipeline::new(Memory::default(), style, process()), records());
    bencher.counter(records.len()).bench_local(|| play(&mut records, &mut pipeline));
}

/// The lower bound of any sink.
#[divan::bench]
fn copy(bencher: Bencher) {
    let bundle = full_bundle();
    let mut copy = bundle.packets.clone();
    let copy_once = || black_box(&mut copy).copy_from_slice(&bundle.packets);
    bencher.counter(bundle.records).bench_local(copy_once);
}

#[divan::bench(args = ["plain", "compressed"])]
fn write_to_a_file(bencher: Bencher, form: &str) {
    let (folder, bundle) = (tempfile::tempdir().unwrap(), full_bundle());
    let options = FileOptions { compress: form == "compressed", ..Default::default() };
    let mut file = TraceFile::create(&folder.path().join("trace"), options).unwrap();
    let bencher = bencher.counter(bundle.records).with_inputs(|| bundle.clone());
    bencher.bench_local_refs(|bundle| file.append(bundle));
}
