//! `gpufetto record --system`: one session of `traced`, with our data source and the scheduler's.

use std::ffi::OsString;
use std::fs;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpufetto::internal::activity::{Counts, Process};
use gpufetto::internal::os;
use gpufetto::internal::read::Survey;
use gpufetto::internal::session::environment;
use gpufetto::internal::sink::file::{Output, Previous};
use gpufetto::internal::sink::traced::producer_name;
use gpufetto::internal::text;

use super::service::{Frozen, Service};
use super::session::Session;
use super::settings::SplitSettings;
use super::summary::Circumstances;
use super::targets::Targets;
use super::trace_config::TraceConfig;
use super::{Outcome, program_stdout, program_variables, serve_counters, summary, unwritable};
use crate::child::{Child, Ending};
use crate::cli::{RecordingArgs, TargetArgs};
use crate::process::Table;
use crate::say;

/// Dormant programs look for a service once a second.
const RECONNECT_WAIT: Duration = Duration::from_millis(1200);
const TARGET_POLL: Duration = Duration::from_millis(20);

pub fn record(args: &RecordingArgs, others: &TargetArgs, command: &[OsString]) -> Result<Outcome> {
    let recorder = os::random();
    let settings = SplitSettings::new(args, others, !command.is_empty())?;
    let session_settings = format!("{} recorder={recorder}", settings.for_session);
    serve_counters(recorder);
    let mut output =
        Output::create(&args.output, args.file.mode).with_context(|| unwritable(args))?;
    ensure!(
        fs::symlink_metadata(output.path())?.is_file(),
        "--system needs a regular file to write to"
    );
    let mut variables = program_variables(args, command)?;
    let wants_dormant = command.is_empty() || others.names_any();
    let service = Service::find_or_start(wants_dormant)?;
    let targets = Targets::find(others, &settings.for_attach)?;
    let mark = (!command.is_empty()).then(|| format!("{:016x}", os::random()));
    variables.extend(service.sockets.clone());
    variables.extend(mark.clone().map(|mark| (environment::COMMAND, mark)));
    // The processes that the user has not asked for, if there can be any, are those without this.
    let own_mark = mark.as_deref().filter(|_| targets.is_none());
    if wants_dormant && service.is_private() {
        thread::sleep(RECONNECT_WAIT);
    }

    // With no delay the session comes first, so that it sees the program's first call.
    let mut start = || {
        let producer_patterns = if targets.is_some() || others.only_command {
            producers(targets.as_ref(), mark.as_deref())?
        } else {
            Vec::new()
        };
        let config = TraceConfig {
            settings: &session_settings,
            producer_patterns: &producer_patterns,
            compress: !args.file.no_compress,
            max_file_bytes: args.max_size,
        };
        Session::start(&service, &config.to_text(), output.locate()?)
    };
    let early_session = args.delay.is_none().then(&mut start).transpose()?;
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
                    return Ok(Outcome { ending: child.wait()?.failing_if(true), trace: None });
                }
            },
            Some(ending) => {
                say!(
                    "nothing was recorded, so no file was written: the program ended before --delay was over"
                );
                return Ok(Outcome { ending, trace: None });
            }
        },
    };
    let previous = Previous::set_aside(&output);
    // In case we are killed. If it takes more than a new name, it has to wait for the end.
    let _ = output.rename();
    if command.is_empty() && args.duration.is_none() {
        say!("recording; press Ctrl-C to stop");
    }
    let deadline = args.duration.map(|duration| Instant::now() + duration);
    let has_left_out = targets.as_ref().is_some_and(|targets| targets.has_left_out);
    let ending = match targets {
        Some(targets) if command.is_empty() => {
            child.wait_while(deadline, TARGET_POLL, |_| Ok(!targets.have_ended()))?
        }
        _ => child.wait_until(deadline)?,
    };
    let (ending, frozen) = stop_and_wait(session, service, &mut child, ending)?;
    child.release_signals();

    // As on a full disk, a trace that ends early leaves the program's status alone.
    let ending = ending.failing_if(frozen.is_some() && command.is_empty());
    let circumstances =
        Circumstances { has_program: !command.is_empty(), ended_early: false, has_left_out };
    let outcome = match summarise(&mut output, args, circumstances, own_mark, frozen.as_ref()) {
        Ok(was_refused) => Outcome::written(ending.failing_if(was_refused), &output),
        Err(error) => Outcome::failed(ending, &error.context(unwritable(args))),
    };
    previous.settle(outcome.ending == Ending::Code(0) && frozen.is_none());
    Ok(outcome)
}

/// A program that runs on gets its signals, however long the service takes to stop.
fn stop_and_wait(
    session: Session,
    service: Service,
    child: &mut Child,
    ending: Option<Ending>,
) -> Result<(Ending, Option<Frozen>)> {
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
        // Near a limit on processes, the signals have to wait.
        Err(_) => {
            let frozen = stop();
            Ok((child.wait_unless(ending)?, frozen))
        }
    })
}

/// Returns whether some process refused the session.
fn summarise(
    output: &mut Output,
    args: &RecordingArgs,
    circumstances: Circumstances,
    own_mark: Option<&str>,
    frozen: Option<&Frozen>,
) -> Result<bool> {
    output.publish()?;
    let mut was_refused = false;
    match Survey::of_file(output.path()) {
        // The counts come last, so they would be missing or too low.
        _ if frozen.is_some() => {}
        Ok(survey) if survey.contents.is_cut_short => {
            say!("the trace cannot be summarised: the file ends early")
        }
        Ok(survey) => {
            own_mark.inspect(|mark| name_others(&survey, mark));
            let totals = print_survey(survey, args, circumstances);
            was_refused = summary::was_refused(&totals, circumstances.has_program);
        }
        Err(error) => say!("the trace cannot be summarised: {error}"),
    }
    let size = text::size(fs::metadata(output.path())?.len());
    let cut = frozen.map(|frozen| format!(", which ends early: {frozen}")).unwrap_or_default();
    say!("wrote {} ({size}){cut}", output.name().display());
    Ok(was_refused)
}

fn name_others(survey: &Survey, own_mark: &str) {
    let name = |process: &Process| format!("{} (pid {})", text::name(&process.name), process.pid);
    let others = Vec::from_iter(survey.processes_not_started_by(own_mark).map(name));
    if !others.is_empty() {
        say!(
            "the trace also has dormant jobs that are not the command's: {}. --only-command \
             leaves them out",
            text::list(&others)
        );
    }
}

/// Returns the totals that it printed.
fn print_survey(mut survey: Survey, args: &RecordingArgs, circumstances: Circumstances) -> Counts {
    let recordings = std::mem::take(&mut survey.contents.ended);
    let has_recordings = !recordings.is_empty();
    let (totals, processes) = summary::add_up(recordings);
    let unended = Vec::from_iter(survey.contents.unended.iter().map(|(process, _)| process.pid));
    summary::print_unended(&unended);
    if has_recordings {
        let is_whole = unended.is_empty() && survey.contents.sequence_gaps == 0;
        summary::print_counts(&totals, processes, circumstances.has_left_out || !is_whole);
    } else if !circumstances.has_program && survey.works == 0 {
        say!("no GPU program answered; start programs with `gpufetto run -- CMD`");
    } else {
        say!(
            "no process finished a GPU recording: none started CUDA, HIP or Level Zero, or it was cut off"
        );
    }
    let summaries = survey.summaries();
    summary::print_work(&summaries);
    summary::suggest_whole_graphs(&summaries, &totals, args);
    if survey.contents.scheduling_gaps > 0 {
        say!(
            "the kernel's record of scheduling has gaps ({}), for which the UI will warn of \
             mismatched_sched_switch_tids. Some thread states are missing there; GPU records are not affected",
            survey.contents.scheduling_gaps
        );
    }
    totals
}

/// Patterns for the names that the wanted processes have, or will have, as producers.
fn producers(targets: Option<&Targets>, mark: Option<&str>) -> Result<Vec<String>> {
    let table = Table::read()?;
    let members = targets.into_iter().flat_map(|targets| targets.members(&table));
    let by_pid = members.map(|it| producer_name(format!("{}(-.*)?", it.inner_pid()), None));
    let patterns = Vec::from_iter(by_pid.chain(mark.map(|it| producer_name("[0-9]+", Some(it)))));
    // With no pattern at all, every producer would be taken.
    ensure!(!patterns.is_empty(), "the processes have ended");
    Ok(patterns)
}
