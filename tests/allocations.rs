//! Once warm, a record costs no allocation on its way from a vendor's buffer to a sink.
#![cfg(feature = "cli")]

mod support;

use gpufetto::internal::activity::Activity;
use gpufetto::internal::backend::cuda::capture::Capture;
use gpufetto::internal::encode::{Layout, Style};
use gpufetto::internal::pipeline::Pipeline;
use gpufetto::internal::sink::{Full, Medium, Sink};
use support::{ALL_ARRIVED, CAPTURE, allocations, next_round, process};

/// Enough for a ring buffer's state to start over many times.
const BYTES: usize = 4 << 20;

struct Discard {
    medium: Medium,
    bytes: usize,
}

impl Sink for Discard {
    fn medium(&self) -> Medium {
        self.medium
    }

    fn write(&mut self, packets: &[u8], _: u64) -> Result<(), Full> {
        self.bytes += packets.len();
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}

fn allocations_when_warm(mut work: impl FnMut()) -> u64 {
    work();
    let before = allocations();
    work();
    allocations() - before
}

#[test]
fn decoding_allocates_nothing() {
    let mut capture = Capture::parse(CAPTURE).unwrap();
    let mut records = Vec::new();
    let mut decode = || {
        records.clear();
        capture.decode(&mut records).unwrap();
    };
    decode();
    assert_eq!(allocations_when_warm(decode), 0);
    assert!(records.len() > 100);
}

#[test]
fn correlating_and_encoding_allocate_nothing() {
    let mut decoded = Vec::new();
    Capture::parse(CAPTURE).unwrap().decode(&mut decoded).unwrap();
    let (facts, mut records): (Vec<_>, Vec<_>) =
        decoded.into_iter().partition(|record| matches!(record, Activity::Fact(_)));
    for layout in [Layout::Gpu, Layout::TrackEvent] {
        for medium in [Medium::File, Medium::Ring] {
            let style = Style { layout, ..Style::default() };
            let mut pipeline = Pipeline::new(Discard { medium, bytes: 0 }, style, process());
            facts.iter().for_each(|fact| pipeline.push(fact.clone()));
            let made = allocations_when_warm(|| {
                pipeline.sink().bytes = 0;
                while pipeline.sink().bytes < BYTES {
                    next_round(&mut records).for_each(|record| pipeline.push(record));
                    pipeline.advance(ALL_ARRIVED);
                }
            });
            assert_eq!(made, 0, "in {layout:?}, to a {medium:?}");
        }
    }
}
