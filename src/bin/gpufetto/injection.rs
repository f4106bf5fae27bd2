//! Builds the environment that makes each vendor's runtime load our library. It also implements
//! `gpufetto run` and `gpufetto env`, which do nothing else.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::{Result, bail};
use gpufetto::command_line::os::log::log;
use gpufetto::command_line::os::{log, stderr};
use gpufetto::command_line::settings::Author;
use gpufetto::command_line::vendors::{Injection, VENDORS};
use gpufetto::command_line::{environment, settings, text};

use crate::cli::{RunArgs, SettingArgs};
use crate::shared_library::UnpackedLibraries;
use crate::{child, say, shared_library, stdout};

/// The names and values of environment variables to set for a program.
pub type Variables = Vec<(&'static str, String)>;

/// Returns the variables for `record`. If a vendor cannot be traced, this prints what to install.
pub fn variables(given: &[String], command: &[OsString]) -> Result<Variables> {
    prepare(given, command, |why| say!("{why}"))
}

/// Returns the variables for `run` and `env`. Job scripts run those on machines of every kind, so a
/// vendor that cannot be traced is only logged. If the library cannot be unpacked, the job gets no
/// variables and runs untraced.
fn quiet_variables(given: &[String], command: &[OsString]) -> Result<Variables> {
    match prepare(given, command, |why| log!(DEBUG, "{why}")) {
        Err(error) if error.is::<shared_library::NotUnpacked>() => {
            say!("the job runs untraced: {}", text::printable(&format!("{error:#}")));
            Ok(Variables::new())
        }
        result => result,
    }
}

/// Returns the variables, and calls `on_untraced` with the reason for each vendor that cannot be
/// traced. The `given` settings come after those in the environment, and so override them.
fn prepare(given: &[String], command: &[OsString], on_untraced: fn(&str)) -> Result<Variables> {
    let (mut settings, problems) = environment::settings();
    if let Some(problem) = problems.first() {
        bail!("{problem}");
    }
    for setting in given {
        settings.set(setting, Author::Owner)?;
    }
    let UnpackedLibraries { library, interposer } = shared_library::unpack()?;
    let mut injection = Injection {
        library: library.clone(),
        interposer,
        program: command.first().and_then(child::executable),
        link: |links| shared_library::folder_of_links(links).map_err(|error| format!("{error:#}")),
        variables: vec![(environment::LIBRARY, library)],
        warnings: Vec::new(),
    };
    for vendor in VENDORS {
        if let Err(why) = (vendor.inject)(&mut injection, settings.library(vendor)) {
            on_untraced(&why);
        }
    }
    let Injection { mut variables, warnings, .. } = injection;
    for warning in warnings {
        say!("{warning}");
    }

    let inherited = env::var(environment::SETTINGS).ok();
    let all = Vec::from_iter(
        inherited.into_iter().chain(given.iter().map(|setting| settings::quote(setting))),
    );
    if !all.is_empty() {
        variables.push((environment::SETTINGS, all.join(" ")));
    }
    variables.push((stderr::VARIABLE, stderr::identity()));
    if let Some(filter) = log::filter() {
        variables.push((log::VARIABLE, filter.to_string()));
    }
    for (name, value) in &variables {
        log!(DEBUG, "the program gets {name}={value}");
    }
    Ok(variables)
}

/// Implements `gpufetto run`. It replaces this process with the program, so that the caller sees
/// the program's own pid, signals and exit status.
pub fn exec(args: &RunArgs) -> Result<()> {
    let variables = quiet_variables(&args.settings.all(), &args.command)?;
    let error = child::command(&args.command, variables).exec();
    Err(child::NotStarted::new(&args.command, error).into())
}

/// Implements `gpufetto env`, which prints the variables as commands for a shell.
pub fn print(args: &SettingArgs) -> Result<()> {
    let export =
        |(name, value): &(&str, String)| format!("export {name}={}\n", text::shell_word(value));
    Ok(stdout::print(&String::from_iter(quiet_variables(&args.all(), &[])?.iter().map(export)))?)
}
