//! `gpufetto record --last`: a flight recorder, which keeps a ring and saves it when asked to.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use gpufetto::command_line::recorder::{CollectorServer, Ring};

use super::collection::{Collected, Collection, CollectionOptions};
use super::saver::Saver;
use super::targets::Targets;
use super::{RecordOutcome, file_names, nanos, summary};
use crate::cli::{RecordingArgs, SeriesArgs, TargetArgs};
use crate::say;

const DEFAULT_RING_BYTES: u64 = 256 << 20;
const POLL: Duration = Duration::from_millis(100);

pub fn record(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    series: &SeriesArgs,
    length: Duration,
    command: &[OsString],
) -> Result<RecordOutcome> {
    file_names::check_folder(args)?;
    let mut collection = Collection::prepare(args, target_args, command)?;
    let max_bytes = args.max_size.unwrap_or(DEFAULT_RING_BYTES);
    let ring = Arc::new(Ring::new(nanos(length), max_bytes, !args.file.no_compress));
    let collector = CollectorServer::new(ring.clone());
    let job = (Targets::with_own_command(collection.targets.clone()), collection.settings.clone());
    let mut saver = Saver::new(args, series, &ring, collector.monitor(), job);

    let (was_signalled, has_ended) = (Arc::<AtomicBool>::default(), AtomicBool::new(false));
    let options = CollectionOptions {
        is_full: &|| false,
        metrics: None,
        segment_length: Some(ring.segment_length()),
        sigusr1_flag: Some(was_signalled.clone()),
    };
    // A save may take long, and the program must get its signals meanwhile.
    let Collected { ending, recordings, context } = thread::scope(|scope| {
        let keep_saving = || {
            while !has_ended.load(Ordering::Relaxed) {
                saver.save_if_due(was_signalled.swap(false, Ordering::Relaxed));
                thread::sleep(POLL);
            }
        };
        let spawned = thread::Builder::new().spawn_scoped(scope, keep_saving);
        spawned.context("cannot start the thread that saves the ring")?;
        let collected = collection.run(collector, options);
        has_ended.store(true, Ordering::Relaxed);
        collected
    })?;

    let has_records = ring.progress().records_received > 0;
    if has_records {
        summary::print_totals(&recordings, context);
    }
    Ok(match saver.save_at_end() {
        Some(Ok(path)) => RecordOutcome { ending, trace: Some(path) },
        Some(Err(error)) => RecordOutcome::failed(ending, &error),
        None => {
            say!("{}", summary::why_no_file(&recordings, args, context));
            RecordOutcome { ending: ending.failing_if(!context.has_program), trace: None }
        }
    })
}
