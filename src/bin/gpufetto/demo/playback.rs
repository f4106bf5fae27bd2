//! Replaces the demo's workload on a machine without a GPU. It submits CUPTI records that were
//! captured from the real workload, with their times shifted to now.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use gpufetto::command_line::model::{Activity, HostEvent, Interval, Nanos};
use gpufetto::command_line::os;
use gpufetto::command_line::vendors::{Runtime, SavedRecords};

static CAPTURE: &[u8] = include_bytes!("h200.capture");

pub fn run() -> Result<()> {
    let damaged = |_| anyhow!("the built-in capture is damaged");
    let mut capture = SavedRecords::parse(CAPTURE).map_err(damaged)?;
    let mut records = Vec::from_iter(capture.devices());
    capture.decode(&mut records).map_err(damaged)?;

    let intake = Runtime::injected().intake;
    intake.inform(
        "No GPU ran here: these records were captured on an H200 and played back".to_owned(),
    );
    let (mut first, mut last) = (Nanos::MAX, 0);
    for time in records.iter_mut().flat_map(times) {
        first = first.min(*time);
        last = last.max(*time);
    }
    let start = os::now();
    for record in &mut records {
        times(record).for_each(|time| *time = *time - first + start);
        if let Activity::Host(HostEvent::Call(call)) = record {
            call.thread = os::current_thread();
        }
    }
    // Wait until the last record's time has passed, so that none lies in the future.
    thread::sleep(Duration::from_nanos(last - first));
    intake.submit_all(&mut records);
    Ok(())
}

/// Returns the timestamps in `record`.
fn times(record: &mut Activity) -> impl Iterator<Item = &mut Nanos> {
    fn ends(time: &mut Interval) -> Vec<&mut Nanos> {
        vec![&mut time.start, &mut time.end]
    }
    match record {
        Activity::Work(work) => ends(&mut work.time),
        Activity::Host(HostEvent::Call(call)) => ends(&mut call.time),
        Activity::Host(HostEvent::Slice(slice)) => ends(&mut slice.time),
        Activity::Host(HostEvent::Memory(event)) => vec![&mut event.time],
        _ => Vec::new(),
    }
    .into_iter()
}
