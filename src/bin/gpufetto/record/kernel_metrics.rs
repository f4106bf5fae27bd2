//! Connects `--kernel-metrics` to the trace that `record` writes, and says how it went.

use std::sync::{Arc, Mutex, OnceLock, mpsc};

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::recorder::{
    Address, CollectorServer, KernelMetrics, KernelMetricsSetup, ServiceEvent, Sink, SinkMaker,
    TraceWriter, producer_name, spawn_producer,
};
use gpufetto::command_line::settings::{Author, Settings};
use gpufetto::command_line::{os, text};

use super::service::START_WAIT;
use crate::cli::RecordingArgs;
use crate::say;

/// Starts CUPTI in this process, which takes a moment. Returns `None` without `--kernel-metrics`.
pub fn set_up(args: &RecordingArgs) -> Result<Option<KernelMetricsSetup>> {
    let Some(interval) = args.kernel_metrics else { return Ok(None) };
    let mut settings = Settings::default();
    for setting in args.all_settings() {
        settings.set(&setting, Author::Owner)?;
    }
    ensure!(
        settings.counters != Some(false),
        "--kernel-metrics cannot go with counters=off, since the counters tell which GPUs a job \
         uses"
    );
    let library = settings.libraries.remove("cupti_library");
    Ok(Some(KernelMetricsSetup::new(
        interval,
        settings.layout.unwrap_or_default(),
        library.as_deref(),
    )))
}

pub fn for_collector(setup: KernelMetricsSetup, collector: &CollectorServer) -> Arc<KernelMetrics> {
    let sinks = collector.own_sinks();
    KernelMetrics::new(setup, Box::new(move || Some(sinks.make())))
}

/// Makes `record` a producer of the `traced` at `address`, for the session with `settings`.
/// Perfetto would discard samples that were only appended to the file at the end, for being out of
/// order.
pub fn for_traced(
    setup: KernelMetricsSetup,
    address: Address,
    settings: String,
) -> Result<Arc<KernelMetrics>> {
    // This has the connection and the buffer of our session, once that has started.
    let session = Arc::new(OnceLock::new());
    let started = Arc::clone(&session);
    let make_sink: SinkMaker = Box::new(move || {
        os::poll_until(START_WAIT.get(), || started.get().is_some());
        let (connection, buffer, _) = started.get()?;
        Some(Box::new(TraceWriter::new(Arc::clone(connection), *buffer)) as Box<dyn Sink>)
    });
    let metrics = KernelMetrics::new(setup, make_sink);

    let (own, connection) = (Arc::clone(&metrics), Mutex::new(None));
    let (settled, has_settled) = mpsc::channel();
    let answer = move |event| {
        let mut connection = os::lock(&connection);
        match (event, connection.as_ref()) {
            (ServiceEvent::Connected(new), _) => *connection = Some(new),
            (ServiceEvent::Settled, _) => _ = settled.send(()),
            (ServiceEvent::Disconnected, _) => return false,
            (ServiceEvent::Start(start), Some(traced)) => {
                if start.settings == settings {
                    session.get_or_init(|| (Arc::clone(traced), start.buffer, start.instance));
                }
                traced.notify_started(start.instance);
            }
            (ServiceEvent::Stop { instance }, Some(traced)) => {
                if session.get().is_some_and(|&(.., ours)| ours == instance) {
                    own.finish();
                }
                traced.notify_stopped(instance);
            }
            // The service reads the chunks that are still being filled by itself.
            (ServiceEvent::Flush { request }, Some(traced)) => traced.acknowledge_flush(request),
            _ => {}
        }
        true
    };
    spawn_producer(address, producer_name(std::process::id(), None), answer)
        .context("cannot connect to traced for --kernel-metrics")?;
    // If this runs out, the producer joins the session later.
    let _ = has_settled.recv_timeout(START_WAIT.get());
    Ok(metrics)
}

/// Ends the sampling, and prints how many samples were taken and lost.
pub fn finish(metrics: &KernelMetrics) {
    let outcome = metrics.finish();
    let samples = text::count(outcome.samples as f64, "sample", "samples");
    match (outcome.samples, outcome.lost) {
        (0, _) if outcome.warnings.is_empty() => say!(
            "there are no kernel metrics: no job used a GPU for long enough, or it was in another \
             network namespace and could not say which"
        ),
        (0, _) => {}
        (_, 0) => say!("kernel metrics: {samples}, none lost"),
        (_, lost) => say!(
            "kernel metrics: {samples}, and {lost} lost; a longer interval needs less CPU, as in \
             --kernel-metrics=1ms"
        ),
    }
}
