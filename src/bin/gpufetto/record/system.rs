//! `gpufetto record --system`: records through one session of `traced`, which holds both our data
//! source and the kernel's scheduling events.

use std::ffi::OsString;
use std::fs;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use gpufetto::command_line::model::{Counts, Process};
use gpufetto::command_line::reading::TraceOverview as Survey;
use gpufetto::command_line::recorder::{OutputFile, PreviousTrace, append_symbols, producer_name};
use gpufetto::command_line::{environment, os, text};

use super::service::{TracedService, TracedUnresponsive};
use super::settings::SplitSettings;
use super::stalled_job::StalledJob;
use super::summary::RecordingContext;
use super::targets::Targets;
use super::trace_config::TraceConfig;
use super::traced_session::TracedSession;
use super::{
    RecordOutcome, cannot_write, kernel_metrics, program_stdout, program_variables,
    start_sampling_counters, summary,
};
use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, TargetArgs};
use crate::process::ProcessTable;
use crate::say;

/// Dormant programs look for `traced` once a second, so they have found a new one after this long.
const RECONNECT_WAIT: Duration = Duration::from_millis(1200);
/// How often to check whether the processes of `--pid` have ended.
const TARGET_POLL: Duration = Duration::from_millis(20);

pub fn record(
    args: &RecordingArgs,
    target_args: &TargetArgs,
    command: &[OsString],
) -> Result<RecordOutcome> {
    let (trace_id, began) = (os::random(), SystemTime::now());
    let settings = SplitSettings::new(args, target_args, !command.is_empty())?;
    let session_settings = format!("{} recorder={trace_id}", settings.for_session);
    let metrics_setup = kernel_metrics::set_up(args)?;
    let mut output =
        OutputFile::create(&args.output, args.file.mode).with_context(|| cannot_write(args))?;
    ensure!(
        fs::symlink_metadata(output.path())?.is_file(),
        "--system needs a regular file to write to"
    );
    let mut variables = program_variables(args, command)?;
    let wants_dormant = command.is_empty() || target_args.names_any();
    let service = TracedService::find_or_start(wants_dormant)?;
    let targets = Targets::find(target_args, &settings.for_attach)?;
    variables.extend(service.sockets.clone());
    let connect = |setup| {
        kernel_metrics::for_traced(setup, service.producer_address(), session_settings.clone())
    };
    let metrics = metrics_setup.map(connect).transpose()?;
    start_sampling_counters(trace_id, metrics.clone());
    // This id tells the command's processes from other dormant jobs that join the session.
    let command_id = if command.is_empty() { None } else { Some(format!("{:016x}", os::random())) };
    if let Some(id) = &command_id {
        variables.push((environment::COMMAND, id.clone()));
    }
    // The summary names the jobs that joined without being asked for. With `--pid` or `--all` there
    // can be none.
    let id_for_summary = if targets.is_none() { command_id.as_deref() } else { None };
    if wants_dormant && service.is_private() {
        thread::sleep(RECONNECT_WAIT);
    }

    let mut start = || {
        let mut producer_patterns = if targets.is_some() || target_args.only_command {
            producer_patterns(targets.as_ref(), command_id.as_deref())?
        } else {
            Vec::new()
        };
        if metrics.is_some() && !producer_patterns.is_empty() {
            producer_patterns.push(producer_name(std::process::id(), None));
        }
        let config = TraceConfig {
            settings: &session_settings,
            producer_patterns: &producer_patterns,
            compress: !args.file.no_compress,
            max_file_bytes: args.max_size,
        };
        TracedSession::start(&service, &config.to_text(), output.locate()?)
    };
    // With no delay the session starts before the program, so that it sees the first call.
    let early_session = if args.delay.is_none() { Some(start()?) } else { None };
    let mut child = Child::spawn(command, variables, program_stdout(args))?;
    let session = match (early_session, args.delay) {
        (Some(session), _) => session,
        (None, delay) => match child.wait_until(delay.map(|delay| Instant::now() + delay))? {
            None => match start() {
                Ok(session) => session,
                Err(error) if command.is_empty() => return Err(error),
                Err(error) => {
                    say!("nothing is recorded, and the program runs on: {error:#}");
                    drop(service);
                    return Ok(RecordOutcome {
                        ending: child.wait()?.failing_if(true),
                        trace: None,
                    });
                }
            },
            Some(ending) => {
                say!(
                    "nothing was recorded, so no file was written: the program ended before \
                     --delay was over"
                );
                return Ok(RecordOutcome { ending, trace: None });
            }
        },
    };
    let previous = PreviousTrace::set_aside(&output);
    // The trace gets its name now, in case we are killed. If a rename cannot do that, the copy has
    // to wait until `traced` has finished writing.
    let _ = output.rename();
    if command.is_empty() && args.duration.is_none() {
        say!("recording; press Ctrl-C to stop");
    }
    let deadline = args.duration.map(|duration| Instant::now() + duration);
    let has_unrecorded_target =
        targets.as_ref().is_some_and(|targets| targets.has_unrecorded_target);
    let ending = match &targets {
        Some(targets) if command.is_empty() => {
            child.wait_while(deadline, TARGET_POLL, |_| Ok(!targets.have_ended()))?
        }
        _ => child.wait_until(deadline)?,
    };
    let (ending, frozen) = stop_and_wait(session, service, &mut child, ending)?;
    child.release_signals();
    if let Some(metrics) = &metrics {
        kernel_metrics::finish(metrics);
    }

    // A trace that ends early does not change the program's status, just as on a full disk.
    let ending = ending.failing_if(frozen.is_some() && command.is_empty());
    let context = RecordingContext {
        has_program: !command.is_empty(),
        ended_before_start: false,
        has_unrecorded_target,
    };
    let ask_job = || StalledJob::ask(targets.as_ref()?, &settings.for_session);
    let outcome = match summarise(
        &mut output,
        args,
        context,
        began,
        id_for_summary,
        frozen.as_ref(),
        ask_job,
    ) {
        Ok(was_refused) => RecordOutcome::written(ending.failing_if(was_refused), &output),
        Err(error) => RecordOutcome::failed(ending, &error.context(cannot_write(args))),
    };
    previous.delete_or_keep(outcome.ending == Ending::Code(0) && frozen.is_none());
    Ok(outcome)
}

/// Stops the session and waits for the program. The session stops on another thread, so that a
/// program that is still running gets its signals however long `traced` takes.
fn stop_and_wait(
    session: TracedSession,
    service: TracedService,
    child: &mut Child,
    ending: Option<Ending>,
) -> Result<(Ending, Option<TracedUnresponsive>)> {
    let unstopped = Mutex::new(Some((session, service)));
    let stop = || {
        let (session, service) = os::lock(&unstopped).take()?;
        session.stop(service).err()
    };
    thread::scope(|scope| match thread::Builder::new().spawn_scoped(scope, stop) {
        Ok(stopping) => {
            let ending = child.wait_unless(ending)?;
            Ok((ending, stopping.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
        }
        // No thread can be started, as near a limit on processes, so the signals have to wait.
        Err(_) => {
            let frozen = stop();
            Ok((child.wait_unless(ending)?, frozen))
        }
    })
}

/// Publishes the trace, reads it back, names its native addresses and prints its summary. Returns
/// whether some process refused the session. If `command_id` is given, the summary names the jobs
/// that do not have it. If the trace has no GPU work, it gets the stacks that `ask_job` returns.
fn summarise(
    output: &mut OutputFile,
    args: &RecordingArgs,
    context: RecordingContext,
    began: SystemTime,
    command_id: Option<&str>,
    frozen: Option<&TracedUnresponsive>,
    ask_job: impl FnOnce() -> Option<StalledJob>,
) -> Result<bool> {
    output.publish()?;
    let mut was_refused = false;
    match Survey::of_file(output.path()) {
        // The counts are at the end of a trace, so in this one they would be missing or too low.
        _ if frozen.is_some() => {}
        Ok(survey) if survey.contents.is_cut_short => {
            say!("the trace cannot be summarised: the file ends early")
        }
        Ok(survey) => {
            if let Err(error) =
                append_symbols(output.path(), &survey.contents, began, args.max_size)
            {
                say!("the trace lacks the names in its native stacks: {error}");
            }
            if let Some(command_id) = command_id {
                print_other_jobs(&survey, command_id);
            }
            let stalled = if survey.works == 0 { ask_job() } else { None };
            let totals = print_survey(survey, args, context);
            if let Some(job) = stalled {
                job.print_verdict();
                if let Err(error) = job.append_to(output.path()) {
                    say!("the trace lacks the job's stacks: {error}");
                }
            }
            was_refused = summary::was_refused(&totals, context.has_program);
        }
        Err(error) => say!("the trace cannot be summarised: {error}"),
    }
    let size = text::size(fs::metadata(output.path())?.len());
    let cut = frozen.map(|frozen| format!(", which ends early: {frozen}")).unwrap_or_default();
    say!("wrote {} ({size}){cut}", output.name().display());
    Ok(was_refused)
}

/// Names the dormant jobs that joined the session without being started by our command.
fn print_other_jobs(survey: &Survey, command_id: &str) {
    let name = |process: &Process| format!("{} (pid {})", text::name(&process.name), process.pid);
    let other_jobs = Vec::from_iter(survey.processes_not_started_by(command_id).map(name));
    if !other_jobs.is_empty() {
        say!(
            "the trace also has dormant jobs that are not the command's: {}. --only-command \
             leaves them out",
            text::list(&other_jobs)
        );
    }
}

/// Prints the summary of a system trace, and returns its totals.
fn print_survey(mut survey: Survey, args: &RecordingArgs, context: RecordingContext) -> Counts {
    let recordings = std::mem::take(&mut survey.contents.ended);
    let has_recordings = !recordings.is_empty();
    let (totals, processes) = summary::add_up(recordings);
    let unended = Vec::from_iter(survey.contents.unended.iter().map(|(process, _)| process.pid));
    summary::print_unended(&unended);
    let unknown = &survey.contents.unknown;
    if unknown.possibly_ours > 0 {
        say!("the summary may lack some of the trace: {unknown}");
    }
    if has_recordings {
        let is_whole =
            unended.is_empty() && survey.contents.sequence_gaps == 0 && unknown.possibly_ours == 0;
        summary::print_counts(&totals, processes, context.has_unrecorded_target || !is_whole);
    } else if !context.has_program && survey.works == 0 {
        say!("no GPU program answered; start programs with `gpufetto run -- CMD`");
    } else {
        say!(
            "no process finished a GPU recording: none started CUDA, HIP or Level Zero, or it \
             was cut off"
        );
    }
    let summaries = survey.summaries();
    summary::print_work(&summaries);
    summary::suggest_sampling(&summaries, &totals, args);
    if survey.contents.scheduling_gaps > 0 {
        say!(
            "the kernel's record of scheduling has gaps ({}), for which the UI will warn of \
             mismatched_sched_switch_tids. Some thread states are missing there; GPU records are \
             not affected",
            survey.contents.scheduling_gaps
        );
    }
    totals
}

/// Returns regular expressions for the names under which the wanted processes have registered
/// with `traced`, or will register.
fn producer_patterns(targets: Option<&Targets>, command_id: Option<&str>) -> Result<Vec<String>> {
    let table = ProcessTable::read()?;
    let mut patterns = Vec::new();
    if let Some(targets) = targets {
        for process in targets.members(&table) {
            patterns.push(producer_name(format!("{}(-.*)?", process.namespace_pid()), None));
        }
    }
    if command_id.is_some() {
        patterns.push(producer_name("[0-9]+", command_id));
    }
    // With no pattern at all, `traced` would record every producer.
    ensure!(!patterns.is_empty(), "the processes have ended");
    Ok(patterns)
}
