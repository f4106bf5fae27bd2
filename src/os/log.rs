//! Our own diagnostics: `tracing` events, written to standard error if `GPUFETTO_LOG` asks.
//!
//! They go straight to the writer here, so use [`log!`] and never `tracing::debug!`. A Rust program
//! that links us shares `tracing`'s globals with us. A dispatcher of ours, even a scoped one, would
//! show our callsites to the program's subscriber, raise its maximum level, and take a lock that a
//! forked child could inherit.

use std::env;
use std::fmt::{Debug, Write as _};

use tracing_core::{Event, Field, Metadata};
use tracing_subscriber::filter::Targets;

use super::per_process::PerProcess;
use super::{clock, stderr, thread};
use crate::trace::activity::SECOND;

/// A level, or a list such as `debug,gpufetto::sink=trace`.
pub const VARIABLE: &str = "GPUFETTO_LOG";

/// None while logging is off.
static FILTER: PerProcess<Option<Targets>> = PerProcess::empty();

/// `log!(DEBUG, "opened a file", path, size = bytes.len())`. The values are shown as by `{:?}`,
/// and only evaluated then. Keep it off the path of a launch.
#[doc(hidden)]
#[macro_export]
macro_rules! __log {
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
    ($level:ident, $message:literal $(, $field:ident $(= $value:expr)?)*) => {{
        use $crate::__log_support::{is_shown, show, tracing_core::{self, callsite::DefaultCallsite}};
        static CALLSITE: DefaultCallsite = DefaultCallsite::new(&METADATA);
        static METADATA: tracing_core::Metadata<'static> = tracing_core::metadata! {
            name: $message,
            target: module_path!(),
            level: tracing_core::Level::$level,
            fields: &["message", $(stringify!($field)),*],
            callsite: &CALLSITE,
            kind: tracing_core::Kind::EVENT,
        };
        if is_shown(&METADATA) {
            show(&tracing_core::Event::new(&METADATA, &METADATA.fields().value_set_all(&[
                Some(&format_args!($message)),
                $(Some(&tracing_core::field::debug(&$crate::__log!(@value $field $($value)?)))),*
            ])));
        }
    }};
}
pub use __log as log;

/// Shows what `filter` selects, whatever the variable says. Only before the first event.
pub fn set_filter(filter: Targets) {
    FILTER.get_or_init(|| Some(filter));
}

/// What is shown, if anything.
pub fn filter() -> Option<&'static Targets> {
    let from_environment = || {
        let text = env::var_os(VARIABLE).filter(|text| !text.is_empty())?;
        let complain = |why: &_| super::warn(&format!("{VARIABLE} is ignored: {why}"));
        parse(&text.to_string_lossy()).inspect_err(complain).ok()
    };
    FILTER.get_or_init(from_environment).as_ref()
}

fn parse(text: &str) -> Result<Targets, String> {
    let filter: Targets = text.parse().map_err(|error| format!("`{text}`: {error}"))?;
    // A misspelt level parses as a target, and would show nothing.
    if let Some((word, _)) = filter.iter().find(|(target, _)| !target.starts_with("gpufetto")) {
        return Err(format!("`{word}` is not debug, trace or a module such as gpufetto::sink"));
    }
    Ok(filter)
}

pub fn is_shown(metadata: &Metadata<'_>) -> bool {
    filter().is_some_and(|filter| filter.would_enable(metadata.target(), metadata.level()))
}

/// Writes one line, with the time in the trace's clock and the ids of the process and the thread.
pub fn show(event: &Event<'_>) {
    let (now, pid, tid) = (clock::now(), std::process::id(), thread::current().0);
    let (level, target) = (event.metadata().level(), event.metadata().target());
    let mut line = format!("{}.{:09} {pid}/{tid} {level} {target}:", now / SECOND, now % SECOND);
    event.record(&mut |field: &Field, value: &dyn Debug| {
        let _ = match field.name() {
            "message" => write!(line, " {value:?}"),
            name => write!(line, " {name}={value:?}"),
        };
    });
    stderr::write_line(&line);
}
