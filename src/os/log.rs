//! gpufetto's own debug log, which is written to standard error if `GPUFETTO_LOG` asks for it.
//!
//! Use [`log!`], and never the `tracing` or `log` crates. A Rust program that links gpufetto shares
//! those crates' globals with it. Logging through them would show our lines to the program's
//! subscriber, raise its maximum level, and take a lock that a forked child could inherit.

use std::env;
use std::fmt::{self, Debug, Write as _};

use super::per_process::PerProcess;
use super::{clock, stderr, thread};
use crate::trace::activity::SECOND;

/// The variable that holds a filter: a level, or a list such as `debug,gpufetto::sink=trace`.
pub const VARIABLE: &str = "GPUFETTO_LOG";

const CRATE: &str = "gpufetto";

/// These folders only say where code runs, so the log leaves them out of a module's name.
const UNNAMED_FOLDERS: [&str; 2] = ["::trace::", "::tracer::"];

/// Holds `None` if logging is off.
static FILTER: PerProcess<Option<Filter>> = PerProcess::empty();

/// Logs one line at the level `DEBUG` or `TRACE`, as in
/// `log!(DEBUG, "opened a file", path, size = bytes.len())`.
///
/// The values are formatted with `{:?}`, and are evaluated only if the line is shown. Do not log
/// on the path of a launch.
#[doc(hidden)]
#[macro_export]
macro_rules! __log {
    (@level DEBUG) => { $crate::__log_support::Level::Debug };
    (@level TRACE) => { $crate::__log_support::Level::Trace };
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
    ($level:ident, $message:literal $(, $field:ident $(= $value:expr)?)*) => {{
        let level = $crate::__log!(@level $level);
        if $crate::__log_support::is_shown(level, module_path!()) {
            $crate::__log_support::show(
                level,
                module_path!(),
                format_args!($message),
                &[$((stringify!($field), &&$crate::__log!(@value $field $($value)?))),*],
            );
        }
    }};
}
pub use __log as log;

/// How much detail is logged. Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    Debug,
    Trace,
}

impl Level {
    fn parse(word: &str) -> Option<Self> {
        match word.to_ascii_lowercase().as_str() {
            // People know these levels from other tools, but nothing here is logged at them.
            "off" | "error" | "warn" | "info" => Some(Self::Off),
            "debug" => Some(Self::Debug),
            "trace" => Some(Self::Trace),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Off => "OFF",
            Self::Debug => "DEBUG",
            Self::Trace => "TRACE",
        }
    }
}

/// Chooses the level of each module. It is displayed as a value of [`VARIABLE`].
#[derive(Debug)]
pub struct Filter {
    text: String,
    /// Each rule sets the level of the modules whose [`short_name`] starts with its string.
    rules: Vec<(String, Level)>,
}

impl Filter {
    /// Parses a comma-separated list of `LEVEL`, `MODULE=LEVEL` and `MODULE`. A module that is
    /// named without a level logs everything.
    fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for rule in text.split(',').filter(|rule| !rule.is_empty()) {
            let (module, level) = match (rule.split_once('='), Level::parse(rule)) {
                (Some((module, level)), _) => {
                    let problem = || format!("`{rule}`: the levels are off, debug and trace");
                    (module, Level::parse(level).ok_or_else(problem)?)
                }
                (None, Some(level)) => (CRATE, level),
                (None, None) => (rule, Level::Trace),
            };
            // A misspelt level looks like a module, and would silently show nothing.
            if !module.starts_with(CRATE) {
                return Err(format!(
                    "`{module}` is not debug, trace or a module such as gpufetto::sink"
                ));
            }
            rules.push((short_name(module).to_owned(), level));
        }
        Ok(Self { text: text.to_owned(), rules })
    }

    /// The longest rule that matches decides. Among equally long rules, the last one does.
    fn level_of(&self, module_path: &str) -> Level {
        let name = short_name(module_path);
        let matching = self.rules.iter().filter(|(prefix, _)| name.starts_with(prefix));
        matching.max_by_key(|(prefix, _)| prefix.len()).map_or(Level::Off, |&(_, level)| level)
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// Returns what follows the crate's name in the name that the log gives a module. For example,
/// it returns `::sink::file` for `gpufetto::trace::sink::file`.
fn short_name(module_path: &str) -> &str {
    let name = module_path.strip_prefix(CRATE).unwrap_or(module_path);
    match UNNAMED_FOLDERS.iter().find(|folder| name.starts_with(**folder)) {
        Some(folder) => &name[folder.len() - "::".len()..],
        None => name,
    }
}

/// Logs every module at `level`, whatever the variable says. This has no effect once anything
/// has been logged.
pub fn set_level(level: Level) {
    let text = level.name().to_ascii_lowercase();
    FILTER.get_or_init(|| Some(Filter { text, rules: vec![(String::new(), level)] }));
}

/// Returns the filter in force, or `None` if logging is off.
pub fn filter() -> Option<&'static Filter> {
    FILTER.get_or_init(filter_from_environment).as_ref()
}

fn filter_from_environment() -> Option<Filter> {
    let text = env::var_os(VARIABLE).filter(|text| !text.is_empty())?;
    match Filter::parse(&text.to_string_lossy()) {
        Ok(filter) => Some(filter),
        Err(why) => {
            super::warn(&format!("{VARIABLE} is ignored: {why}"));
            None
        }
    }
}

pub fn is_shown(level: Level, module_path: &str) -> bool {
    filter().is_some_and(|filter| level <= filter.level_of(module_path))
}

/// Writes one line, with the time in the trace's clock and the ids of the process and the thread.
pub fn show(
    level: Level,
    module_path: &str,
    message: fmt::Arguments<'_>,
    fields: &[(&str, &dyn Debug)],
) {
    let (now, pid, tid) = (clock::now(), std::process::id(), thread::current().0);
    let (seconds, nanoseconds) = (now / SECOND, now % SECOND);
    let (level, module) = (level.name(), short_name(module_path));
    let mut line =
        format!("{seconds}.{nanoseconds:09} {pid}/{tid} {level} {CRATE}{module}: {message}");
    for (name, value) in fields {
        let _ = write!(line, " {name}={value:?}");
    }
    stderr::write_line(&line);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_rule_decides_and_modules_are_named_without_their_folder() {
        let text = "gpufetto::sink=off,DEBUG,gpufetto::sink::file,gpufetto::tracer::api=trace";
        let filter = Filter::parse(text).unwrap();
        for (module_path, level) in [
            ("gpufetto", Level::Debug),
            ("gpufetto::os::library", Level::Debug),
            ("gpufetto::trace::sink::traced", Level::Off),
            ("gpufetto::trace::sink::file::output", Level::Trace),
            ("gpufetto::tracer::api::abi", Level::Trace),
        ] {
            assert_eq!(filter.level_of(module_path), level, "{module_path}");
        }
        assert_eq!(filter.to_string(), text);
    }

    #[test]
    fn a_module_that_no_rule_matches_is_off_and_a_repeated_rule_replaces_the_first() {
        let filter = Filter::parse("gpufetto::backend=trace,gpufetto::backend=debug").unwrap();
        assert_eq!(filter.level_of("gpufetto::tracer::backend::cuda"), Level::Debug);
        assert_eq!(filter.level_of("gpufetto::tracer::session"), Level::Off);
    }
}
