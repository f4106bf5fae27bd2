//! `gpufetto record --system`: one session of `traced`, with our data source and the scheduler's.

use std::ffi::OsString;
use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpufetto::internal::analysis::words;
use gpufetto::internal::input::Survey;
use gpufetto::internal::session::settings::{self, Author, Settings};
use gpufetto::internal::sink::file::{Output, Previous};

use super::service::{Frozen, Service};
use super::session::Session;
use super::{Outcome, program_stdout, summary, unwritable};
use crate::child::{Child, Ending};
use crate::cli::RecordingArgs;
use crate::{injection, say};

const CONFIG: &str = include_str!("../../../../configs/long-trace.pbtxt");
/// Dormant programs look for a service once a second.
const RECONNECT_WAIT: Duration = Duration::from_millis(1200);

pub fn record(args: &RecordingArgs, command: &[OsString]) -> Result<Outcome> {
    let config = config(args, command.is_empty())?;
    let mut output =
        Output::create(&args.output, args.file.mode).with_context(|| unwritable(args))?;
    ensure!(
        fs::symlink_metadata(output.path())?.is_file(),
        "--system needs a regular file to write to"
    );
    let mut variables = injection::variables(&args.all_settings(), command)?;
    let service = Service::find_or_start(command.is_empty())?;
    variables.extend(service.sockets.clone());
    if command.is_empty() && service.is_private() {
        thread::sleep(RECONNECT_WAIT);
    }

    // With no delay the session comes first, so that it sees the program's first call.
    let mut start = || Session::start(&service, &config, output.locate()?);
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
    let ending = child.wait_until(args.duration.map(|duration| Instant::now() + duration))?;
    // A program that runs on gets its signals, however long the service takes.
    let stopping = thread::spawn(move || session.stop(service));
    let ending = match ending {
        None if !command.is_empty() => child.wait()?,
        ending => ending.unwrap_or(Ending::Code(0)),
    };
    let frozen = stopping.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).err();
    child.release_signals();

    // As on a full disk, a trace that ends early leaves the program's status alone.
    let ending = ending.failing_if(frozen.is_some() && command.is_empty());
    let outcome = match summarise(&mut output, command.is_empty(), frozen.as_ref()) {
        Ok(()) => Outcome::written(ending, &output),
        Err(error) => Outcome::failed(ending, &error.context(unwritable(args))),
    };
    previous.settle(outcome.ending == Ending::Code(0) && frozen.is_none());
    Ok(outcome)
}

fn summarise(output: &mut Output, for_all: bool, frozen: Option<&Frozen>) -> Result<()> {
    output.publish()?;
    match Survey::of_file(output.path()) {
        // The counts come last, so they would be missing or too low.
        _ if frozen.is_some() => {}
        Ok(survey) if survey.contents.is_cut_short => {
            say!("the trace cannot be summarised: the file ends early")
        }
        Ok(survey) => print_survey(survey, for_all),
        Err(error) => say!("the trace cannot be summarised: {error}"),
    }
    let size = words::size(fs::metadata(output.path())?.len());
    let cut = frozen.map(|frozen| format!(", which ends early: {frozen}")).unwrap_or_default();
    say!("wrote {} ({size}){cut}", output.name().display());
    Ok(())
}

fn print_survey(mut survey: Survey, for_all: bool) {
    let recordings = std::mem::take(&mut survey.contents.ended);
    if !recordings.is_empty() {
        let (totals, processes) = summary::add_up(recordings);
        summary::print_counts(&totals, processes);
    } else if for_all && survey.works == 0 {
        say!("no GPU program answered; start programs with `gpufetto run -- CMD`");
    } else {
        say!(
            "no process finished a GPU recording: none started CUDA, HIP or Level Zero, or it was cut off"
        );
    }
    summary::print_work(&survey.summaries());
    if survey.contents.scheduling_gaps > 0 {
        say!(
            "the kernel's record of scheduling has gaps ({}), for which the UI will warn of \
             mismatched_sched_switch_tids. Some thread states are missing there; GPU records are not affected",
            survey.contents.scheduling_gaps
        );
    }
}

/// A program that we start has the settings in its environment. Others get them from the session.
fn config(args: &RecordingArgs, for_all: bool) -> Result<String> {
    let given = if for_all { args.all_settings() } else { Vec::new() };
    given.iter().try_for_each(|setting| Settings::default().set(setting, Author::Session))?;
    let quoted = Vec::from_iter(given.iter().map(|setting| settings::quote(setting))).join(" ");
    let escaped = quoted.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let mut config =
        CONFIG.replace(r#"legacy_config: """#, &format!(r#"legacy_config: "{escaped}""#));
    if args.file.no_compress {
        config = config.replace("compression_type: COMPRESSION_TYPE_DEFLATE", "");
    }
    config.extend(args.max_size.map(|bytes| format!("max_file_size_bytes: {bytes}\n")));
    Ok(config)
}
