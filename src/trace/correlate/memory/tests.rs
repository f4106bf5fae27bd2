use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::trace::activity::memory::{CacheTotals, MemoryProfile};
use crate::trace::activity::{Callsite, Frame, GpuCounter, MILLISECOND};
use crate::trace::correlate::Anchor;

const GPU: DeviceId = DeviceId { api: Api::Cuda, ordinal: 0 };
const LINES: u32 = 6;

/// The live bytes that each line has allocated.
type ByLine = BTreeMap<u32, u64>;

#[derive(Default)]
struct Emitted {
    profiles: Vec<MemoryProfile>,
    allocated: Vec<(Nanos, i64)>,
    is_outside_capture_range: bool,
}

impl Timeline for Emitted {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        match item {
            _ if self.is_outside_capture_range => return None,
            Item::MemoryProfile(profile) => self.profiles.push(profile.clone()),
            Item::Memory { time, counter: MemoryCounter::PyTorchAllocated, bytes, .. } => {
                self.allocated.push((time, bytes));
            }
            _ => {}
        }
        Some(Anchor::default())
    }

    fn is_admitting(&self) -> bool {
        !self.is_outside_capture_range
    }
}

/// A program that uses PyTorch's allocator, and the ledger that follows it.
#[derive(Default)]
struct Program {
    ledger: MemoryLedger,
    out: Emitted,
    stacks: BTreeMap<u32, Stack>,
    /// The address, the size and the line of each live block.
    live: Vec<(u64, u64, u32)>,
    allocated: u64,
    time: Nanos,
}

impl Program {
    fn allocate(&mut self, bytes: u64, line: u32) {
        let frame = || Frame { file: "train.py".into(), function: "step".into(), line };
        let stack = self.stacks.entry(line).or_insert_with(|| Callsite::new(None, frame())).clone();
        let address = self.time + 1;
        self.live.push((address, bytes, line));
        self.report(address, bytes.cast_signed(), Some(stack));
    }

    fn free(&mut self, index: usize) {
        let (address, bytes, _) = self.live.swap_remove(index);
        self.report(address, -bytes.cast_signed(), None);
    }

    fn report(&mut self, address: u64, bytes: i64, stack: Option<Stack>) {
        self.time += 1;
        self.allocated = self.allocated.checked_add_signed(bytes).unwrap();
        let totals = CacheTotals { allocated: self.allocated, reserved: 1 << 40 };
        let change = MemoryChange::Cached { device: GPU, address, bytes, totals };
        let event = MemoryEvent { time: self.time, thread: None, stack: None, change };
        self.ledger.follow(&event, stack, &mut self.out);
    }

    fn by_line(&self) -> ByLine {
        let mut sums = ByLine::new();
        self.live.iter().for_each(|&(_, bytes, line)| *sums.entry(line).or_default() += bytes);
        sums
    }

    /// Ends the recording, and returns the first of its highest profiles.
    fn peak(&mut self) -> MemoryProfile {
        self.ledger.finish(&mut self.out);
        self.out.profiles.iter().rev().max_by_key(|it| it.height()).unwrap().clone()
    }
}

/// Returns the bytes of each line in `profile`. Those with no stack are at line 0.
fn by_line(profile: &MemoryProfile) -> ByLine {
    let holders = profile.holders.iter();
    holders.map(|it| (it.stack.as_ref().map_or(0, |stack| stack.frame.line), it.bytes)).collect()
}

/// Returns a pause, a size and a line for each event, and which block it frees instead, if any.
fn events() -> impl Strategy<Value = Vec<(Nanos, u64, u32, Option<Index>)>> {
    let pause = prop_oneof![20 => 0..10_000_u64, 1 => 0..700 * MILLISECOND];
    prop::collection::vec((pause, 1..5_u64, 1..=LINES, any::<Option<Index>>()), 1..2000)
}

proptest! {
    #![proptest_config(crate::seeded_cases(50))]

    #[test]
    fn each_profile_is_true_and_one_is_the_peak(events in events()) {
        let (mut program, mut history) = (Program::default(), BTreeMap::new());
        for (pause, bytes, line, freed) in events {
            program.time += pause;
            match freed.filter(|_| !program.live.is_empty()) {
                Some(index) => program.free(index.index(program.live.len())),
                None => program.allocate(bytes, line),
            }
            history.insert(program.time, (program.allocated, program.by_line()));
        }
        let peak = program.peak();
        let (&time, &(bytes, _)) = history.iter().rev().max_by_key(|(_, state)| state.0).unwrap();
        prop_assert_eq!((peak.time, peak.allocated()), (time, bytes));
        for profile in &program.out.profiles {
            prop_assert_eq!(&(profile.allocated(), by_line(profile)), &history[&profile.time]);
            prop_assert!(!profile.is_uncertain);
        }
        let points = &program.out.allocated;
        prop_assert!(points.is_sorted() && points.contains(&(time, bytes.cast_signed())));
        prop_assert!(points.iter().all(|(time, bytes)| history[time].0 == bytes.cast_unsigned()));
        prop_assert_eq!(points.last(), Some(&(program.time, program.allocated.cast_signed())));
    }
}

#[test]
fn blocks_past_the_bound_count_without_a_stack_and_are_uncertain() {
    let mut program = Program::default();
    (0..MAX_BLOCKS + 10).for_each(|_| program.allocate(1, 1));
    let peak = program.peak();
    assert_eq!(by_line(&peak), ByLine::from([(0, 10), (1, MAX_BLOCKS as u64)]));
    assert!(peak.is_uncertain && program.ledger.cached_blocks.len() == MAX_BLOCKS);
}

#[test]
fn a_profile_lists_the_largest_of_many_holders_and_keeps_its_total() {
    let mut program = Program::default();
    (1..=20_000).for_each(|line| program.allocate(if line == 5000 { 100 } else { 1 }, line));
    let peak = program.peak();
    assert_eq!((peak.holders.len(), by_line(&peak)[&5000]), (1025, 100));
    assert_eq!(by_line(&peak).values().sum::<u64>(), program.allocated);
}

#[test]
fn a_gap_in_pytorchs_totals_makes_later_profiles_uncertain() {
    let mut program = Program::default();
    program.allocate(1, 1);
    program.allocated += 8;
    program.allocate(2, 2);
    let peak = program.peak();
    assert_eq!(by_line(&peak), ByLine::from([(0, 8), (1, 1), (2, 2)]));
    assert!(peak.is_uncertain);
}

#[test]
fn blocks_from_before_the_recording_are_one_holder_that_shrinks() {
    let mut program = Program { allocated: 100, live: vec![(u64::MAX, 40, 0)], ..<_>::default() };
    program.allocate(1, 1);
    program.free(0);
    program.allocate(50, 1);
    let peak = program.peak();
    let holders = Vec::from_iter(peak.holders.iter().map(|it| (it.origin.clone(), it.bytes)));
    assert_eq!(holders, [(Origin::EarlierPyTorch, 60), (Origin::PyTorch, 51)]);
    assert!(!peak.is_uncertain);
}

#[test]
fn a_high_before_the_capture_range_does_not_hide_the_peak_inside() {
    let mut program = Program::default();
    program.out.is_outside_capture_range = true;
    program.allocate(5, 1);
    program.allocate(100, 2);
    program.free(1);
    program.out.is_outside_capture_range = false;
    program.allocate(7, 3);
    program.free(1);
    assert_eq!(by_line(&program.peak()), ByLine::from([(1, 5), (3, 7)]));
}

#[test]
fn segments_whose_records_are_late_take_nothing_from_the_context() {
    let mut program = Program::default();
    let used =
        CounterSample { time: 0, device: GPU, counter: GpuCounter::MemoryUsed, value: 600.0 };
    program.ledger.on_counter_sample(used);
    program.allocate(1, 1);
    assert_eq!(program.peak().rest_bytes, Some(600));
}
