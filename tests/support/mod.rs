//! What the allocation test and the benchmarks share: real records.

use gpufetto::command_line::model::{Activity, HostEvent, Interval, Nanos, Process};
use gpufetto::test_support::records::{Call, SECOND, Slice, Work};
use gpufetto::test_support::stages::Horizon;

pub const CAPTURE: &[u8] = include_bytes!("../../src/bin/gpufetto/demo/h200.capture");
/// Lets the correlator hold nothing back.
pub const ALL_ARRIVED: Horizon = Horizon::new(Nanos::MAX / 2, Some(Nanos::MAX));

pub fn process() -> Process {
    Process { pid: 1, name: "bench".to_owned(), ..Process::default() }
}

/// The capture's records, later each time, so that they do not pile up on one moment.
pub fn next_round(records: &mut [Activity]) -> impl Iterator<Item = Activity> {
    records.iter_mut().map(|record| {
        if let Activity::Work(Work { time, .. })
        | Activity::Host(HostEvent::Call(Call { time, .. }))
        | Activity::Host(HostEvent::Slice(Slice { time, .. })) = record
        {
            *time = Interval::new(time.start + SECOND, time.end + SECOND);
        }
        record.clone()
    })
}
