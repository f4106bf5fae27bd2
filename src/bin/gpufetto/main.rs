//! The command line: turns flags into calls of the library.

mod attach;
mod child;
mod cli;
mod convert;
mod demo;
mod doctor;
mod injection;
mod open;
mod private_file;
mod process;
mod ps;
mod record;
mod render;
mod report;
mod shared_library;
mod stacks;
mod stdout;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use gpufetto::command_line::os::{log, stderr};
use gpufetto::command_line::text;

use child::Ending;
use cli::{Cli, Command, RecordArgs};

/// Prints a line to standard error. Unlike `eprintln!`, it survives a closed pipe.
macro_rules! say {
    ($($argument:tt)*) => { gpufetto::command_line::os::warn(&format!($($argument)*)) };
}
pub(crate) use say;

fn main() -> ExitCode {
    stderr::claim();
    let cli = Cli::parse();
    if cli.verbose > 0 {
        log::set_level(if cli.verbose == 1 { log::Level::Debug } else { log::Level::Trace });
    }
    match run(cli.command) {
        Ok(ending) => ending.exit_likewise(),
        Err(error) => {
            for line in format!("error: {error:#}").lines() {
                say!("{}", text::printable(line));
            }
            error
                .downcast_ref::<child::NotStarted>()
                .map_or(ExitCode::FAILURE, child::NotStarted::exit_code)
        }
    }
}

fn run(command: Command) -> anyhow::Result<Ending> {
    match command {
        Command::Record(RecordArgs { mut recording, targets, series, command }) => {
            recording.settings.set.extend(series.default_settings());
            return Ok(record::run(&recording, &targets, &series, &command)?.ending);
        }
        Command::Stacks(args) => stacks::run(&args)?,
        Command::Ps { json } => ps::run(json)?,
        Command::Demo(args) => return demo::run(args),
        Command::Convert(args) => return convert::run(&args),
        Command::Diff(args) => return report::diff(&args),
        Command::Doctor => return doctor::run(),
        Command::Run(args) => injection::exec(&args)?,
        Command::Env(args) => injection::print(&args)?,
        Command::Report(args) => report::run(&args)?,
        Command::Open(args) => open::run(&args)?,
        Command::DemoWorkload { play } => demo::workload(play)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gpufetto", &mut script);
            stdout::print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(Ending::Code(0))
}
