//! Parses the `KEY=VALUE` settings, whether they come from the environment, the command line, the
//! APIs or a session's config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::trace::activity::{KernelPatterns, Name, Nanos};
use crate::trace::encode::{Layout, RowsBy};
use crate::trace::pipeline::PROFILER_API;
use crate::tracer::annotate::AnnotationOptions;
use crate::tracer::backend::vendor::{VENDORS, Vendor};
use crate::tracer::backend::{CallRule, CollectionSettings, Graphs, HostCalls, WaitSource};
use crate::tracer::counters::SHORTEST_INTERVAL;

/// The settings of one session. docs/settings.md describes each key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// If this is `None`, the session chooses the layout.
    pub layout: Option<Layout>,
    pub rows: RowsBy,
    pub capture_range: Option<Name>,
    pub trigger_on_kernel_over: Option<Nanos>,
    pub communication: KernelPatterns,
    pub collection: CollectionSettings,
    /// Whether `graphs` was set. If so, it wins over `default_graphs`, which is a key private to
    /// `record --last` and `record --every`.
    pub has_chosen_graphs: bool,
    pub annotations: AnnotationOptions,
    pub omit_host_samples: bool,
    /// Whether to sample GPU counters. If this is `None`, they are sampled wherever that changes
    /// nothing in the job.
    pub counters: Option<bool>,
    /// The id of the `record --system` that samples the counters for this session. This key is
    /// private to that command.
    pub recorder: Option<u64>,
    /// The length of the segments that `record --last` asks for. No key sets this.
    pub segment_length: Option<Nanos>,
    pub counter_interval: Option<Duration>,
    pub min_free_memory: Option<u64>,
    pub ignore_traced: bool,
    pub ignore_pid_requests: bool,
    /// The paths of the vendors' tracing libraries, by the key of each one's setting.
    pub libraries: BTreeMap<String, PathBuf>,
}

/// Who wrote the settings, which decides which keys they may set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    /// Whoever started the program, or the program itself.
    Owner,
    /// Anyone who can reach `traced` or the control socket. They must not be able to run code in
    /// the program.
    Session,
}

/// A setting that could not be applied, and the reason.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad setting `{setting}`: {problem}")]
pub struct SettingError {
    setting: String,
    problem: String,
}

const KEYS: &str = "layout, rows, stacks, operators, pytorch, memory, host_samples, host_calls, \
                    calls, sync, graphs, event_timestamps, finalize, give_way, max_leak, \
                    attach_wait, capture_range, trigger_on_kernel_over, communication, counters, \
                    counter_interval, min_free_memory, traced, listen, rocm_checks";
const SWITCH: &[(&str, bool)] = &[("on", true), ("off", false), ("true", true), ("false", false)];
const GRAPHS: &[(&str, Graphs)] =
    &[("nodes", Graphs::Nodes), ("sampled", Graphs::Sampled), ("whole", Graphs::Whole)];

impl Settings {
    /// Applies each setting in `text` that is good, and returns what was wrong with the others.
    pub fn apply(&mut self, text: &str, author: Author) -> Vec<SettingError> {
        let failures = words(text).filter_map(|word| match word {
            Ok(setting) => self.set(&setting, author).err(),
            Err(setting) => Some(SettingError { setting, problem: "a quote is not closed".into() }),
        });
        failures.collect()
    }

    /// Applies one `KEY=VALUE`, taken literally.
    pub fn set(&mut self, setting: &str, author: Author) -> Result<(), SettingError> {
        let applied = match setting.split_once('=') {
            Some((key, value)) => self.set_value(key, value, author),
            None => Err("write it as KEY=VALUE".to_owned()),
        };
        applied.map_err(|problem| SettingError { setting: setting.to_owned(), problem })
    }

    /// Returns what the backends have to collect. A capture range of `cudaProfilerApi` needs the
    /// calls that start and stop the profiler, so those are added if the settings leave calls out.
    pub fn effective_collection(&self) -> CollectionSettings {
        let mut collection = self.collection.clone();
        collection.samples_by_default =
            collection.graphs == Graphs::Sampled && !self.has_chosen_graphs;
        let leaves_calls_out =
            collection.host_calls == HostCalls::None || !collection.calls.is_empty();
        if self.capture_range.as_deref() == Some(PROFILER_API) && leaves_calls_out {
            collection.calls.extend(CallRule::parse("+*ProfilerSt*"));
        }
        collection
    }

    pub fn library(&self, vendor: &Vendor) -> Option<&Path> {
        self.libraries.get(vendor.library_setting).map(PathBuf::as_path)
    }

    fn set_value(&mut self, key: &str, value: &str, author: Author) -> Result<(), String> {
        let library_keys = VENDORS.map(|vendor| vendor.library_setting);
        let names_library = library_keys.contains(&key);
        let is_for_owner = names_library || ["traced", "listen", "rocm_checks"].contains(&key);
        if author == Author::Session && is_for_owner {
            return Err("a session may not set this; use GPUFETTO_SETTINGS".to_owned());
        }
        let collection = &mut self.collection;
        match key {
            "layout" => {
                let layouts = [("gpu", Layout::Gpu), ("track-event", Layout::TrackEvent)];
                self.layout = Some(one_of(value, &layouts)?);
            }
            "rows" => {
                let choices = [("streams", RowsBy::Streams), ("queues", RowsBy::Queues)];
                self.rows = one_of(value, &choices)?;
            }
            "stacks" => self.annotations.stacks = one_of(value, SWITCH)?,
            "operators" => self.annotations.operators = one_of(value, SWITCH)?,
            "pytorch" => self.annotations.pytorch = one_of(value, SWITCH)?,
            "memory" => self.annotations.memory = one_of(value, SWITCH)?,
            "host_samples" => self.omit_host_samples = !one_of(value, SWITCH)?,
            "host_calls" => {
                use HostCalls::*;
                let modes =
                    [("default", Chosen), ("records", Records), ("all", All), ("none", None)];
                collection.host_calls = one_of(value, &modes)?;
            }
            "calls" => {
                let rules: Result<Vec<_>, _> = value.split(',').map(CallRule::parse).collect();
                collection.calls.extend(rules?);
            }
            "sync" => {
                let sources =
                    [("callbacks", WaitSource::Callbacks), ("records", WaitSource::Records)];
                collection.sync = one_of(value, &sources)?;
            }
            "graphs" => {
                collection.graphs = one_of(value, GRAPHS)?;
                self.has_chosen_graphs = true;
            }
            "default_graphs" if self.has_chosen_graphs => {}
            "default_graphs" => collection.graphs = one_of(value, GRAPHS)?,
            "event_timestamps" => collection.event_timestamps = one_of(value, SWITCH)?,
            "finalize" => collection.finalize = Some(one_of(value, SWITCH)?),
            "give_way" => collection.keeps_cupti = !one_of(value, SWITCH)?,
            "max_leak" => collection.max_leak = Some(size(value)?),
            "attach_wait" => collection.attach_wait = Some(duration(value)?),
            "capture_range" => {
                self.capture_range = if value.is_empty() { None } else { Some(value.into()) }
            }
            "trigger_on_kernel_over" => {
                let limit = duration(value)?.as_nanos();
                self.trigger_on_kernel_over = Some(limit.try_into().unwrap_or(Nanos::MAX));
            }
            "communication" => self.communication.add(value)?,
            "counters" => self.counters = Some(one_of(value, SWITCH)?),
            "recorder" => self.recorder = Some(value.parse().map_err(|_| "write a number")?),
            "counter_interval" => match duration(value)? {
                interval if interval >= SHORTEST_INTERVAL => self.counter_interval = Some(interval),
                _ => return Err(format!("the shortest is {SHORTEST_INTERVAL:?}")),
            },
            "min_free_memory" => self.min_free_memory = Some(size(value)?),
            "traced" => self.ignore_traced = !one_of(value, SWITCH)?,
            "listen" => self.ignore_pid_requests = !one_of(value, SWITCH)?,
            "rocm_checks" => collection.ignores_rocm_faults = !one_of(value, SWITCH)?,
            _ if names_library => _ = self.libraries.insert(key.to_owned(), absolute(value)?),
            _ => return Err(format!("the keys are {KEYS}, {}", library_keys.join(", "))),
        }
        Ok(())
    }
}

/// Writes one setting so that [`Settings::apply`] reads it back as it is.
pub fn quote(setting: &str) -> String {
    if !setting.contains(|c| is_separator(c) || c == '"' || c == '\'') {
        return setting.to_owned();
    }
    format!("'{}'", setting.replace('\'', r#"'"'"'"#))
}

fn is_separator(c: char) -> bool {
    c.is_whitespace() || c == ';'
}

/// Splits `text` at the separators that are outside quotes. A word whose quote stays open is an
/// error.
///
/// `shlex` would change what existing settings mean. It does not split at `;`, which this function
/// must do only outside quotes, and it reads `\` as an escape and `#` as the start of a comment.
fn words(text: &str) -> impl Iterator<Item = Result<String, String>> {
    let mut chars = text.chars().peekable();
    std::iter::from_fn(move || {
        while chars.next_if(|&c| is_separator(c)).is_some() {}
        chars.peek()?;
        let (mut word, mut open_quote) = (String::new(), None);
        for c in chars.by_ref() {
            match open_quote {
                Some(quote) if c == quote => open_quote = None,
                None if c == '"' || c == '\'' => open_quote = Some(c),
                None if is_separator(c) => break,
                _ => word.push(c),
            }
        }
        Some(if open_quote.is_none() { Ok(word) } else { Err(word) })
    })
}

fn one_of<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| *name == value).map(|&(_, choice)| choice);
    chosen.ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("the values are {}", names.join(", "))
    })
}

fn duration(value: &str) -> Result<Duration, String> {
    humantime::parse_duration(value)
        .map_err(|error| format!("{error}; write a duration such as 50ms"))
}

/// Reads a size such as 500M. Its unit is a power of 1,024, however it is spelled.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|prefix| *prefix == unit.trim_end_matches('B').trim_end_matches('I'));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..), Some(power)) => Ok((number * 1024_f64.powi(power as i32)) as u64),
        _ => Err("write a size such as 500M or 2G"),
    }
}

fn absolute(value: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(value);
    if path.is_absolute() { Ok(path) } else { Err("the path must be absolute".to_owned()) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_bad_setting_does_not_spoil_its_neighbours() {
        let mut settings = Settings::default();
        let text = "layout=gpu; host_calls=some\n capture_range=\"a b\" layout=track-event x='";
        let errors =
            Vec::from_iter(settings.apply(text, Author::Owner).iter().map(ToString::to_string));
        assert_eq!(settings.layout, Some(Layout::TrackEvent));
        assert_eq!(settings.capture_range.as_deref(), Some("a b"));
        assert_eq!(
            errors,
            [
                "bad setting `host_calls=some`: the values are default, records, all, none",
                "bad setting `x=`: a quote is not closed"
            ]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(1024))]
        #[test]
        fn quoting_keeps_any_value(name in "[a-z ;'\"=\n\\\\é]{1,12}") {
            let mut settings = Settings::default();
            let errors = settings.apply(&quote(&format!("capture_range={name}")), Author::Owner);
            prop_assert_eq!((errors, settings.capture_range.as_deref()), (vec![], Some(&*name)));
        }

        #[test]
        fn no_session_text_names_a_library(
            text in "(((cupti|pti|rocprofiler)_library|calls|traced|layout)=|/lib|off|[ ;'\"=+*,-]|\\PC){0,12}"
        ) {
            let mut settings = Settings::default();
            settings.apply(&text, Author::Session);
            prop_assert!(settings.libraries.is_empty());
            prop_assert!(!settings.ignore_traced);
        }
    }
}
