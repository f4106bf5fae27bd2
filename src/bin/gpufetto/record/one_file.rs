//! `gpufetto record` as it mostly runs: every process sends its packets, and we write one file.

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use gpufetto::command_line::recorder::{
    CollectorServer, FileStore, OutputFile, TraceFile, TraceOrigin,
};

use super::collection::{Collected, Collection, CollectionOptions};
use super::stalled_job::StalledJob;
use super::{RecordOutcome, cannot_write, kernel_metrics, summary};
use crate::child::Ending;
use crate::cli::{RecordingArgs, TargetArgs};

pub fn record(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    command: &[OsString],
) -> Result<RecordOutcome> {
    // These come before the file is created: each may take a while, and Ctrl-C during it still ends
    // us at once, which would leave the file behind.
    let metrics_setup = kernel_metrics::set_up(args)?;
    let mut collection = Collection::prepare(args, target_args, command)?;
    let output =
        OutputFile::create(&args.output, args.file.mode).with_context(|| cannot_write(args))?;
    let mut file = TraceFile::new(output, args.file.options(args.max_size));
    file.begin(TraceOrigin::here_and_now()).with_context(|| cannot_write(args))?;

    let store = Arc::new(FileStore::new(file));
    let collector = CollectorServer::new(store.clone());
    let monitor = collector.monitor();
    let options = CollectionOptions {
        is_full: &|| store.is_full(),
        metrics: metrics_setup.map(|setup| kernel_metrics::for_collector(setup, &collector)),
        segment_length: None,
        sigusr1_flag: None,
    };
    let collected = collection.run(collector, options);
    // This comes before any error is returned, since it deletes a file that has nothing in it.
    let mut trace = store.finish(monitor.failure_copies());
    let Collected { mut ending, recordings, context } = collected?;
    let mut stalled = None;
    if let Some(targets) = &collection.targets
        && summary::totals(&recordings).works() == 0
    {
        stalled = StalledJob::ask(targets, &collection.settings);
    }
    if let Some(job) = &stalled {
        ending = ending.failing_if(!trace.is_published && !context.has_program);
        job.add_to(&mut trace);
    }
    trace.name_addresses();
    let outcome = match summary::print(&mut trace, &recordings, args, context) {
        Ok(true) => RecordOutcome::written(ending, &trace.file.output),
        // With no program whose status we could pass on, recording nothing is a failure.
        Ok(false) => RecordOutcome { ending: ending.failing_if(!context.has_program), trace: None },
        Err(error) => RecordOutcome::failed(ending, &anyhow!(error).context(cannot_write(args))),
    };
    if let Some(job) = &stalled {
        job.print_verdict();
    }
    trace.previous.delete_or_keep(outcome.ending == Ending::Code(0));
    Ok(outcome)
}
