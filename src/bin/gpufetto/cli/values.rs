//! Parses the values of flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use gpufetto::command_line::recorder::{Slowness, expand_output_name};
use gpufetto::command_line::settings;
use gpufetto::command_line::settings::{Author, SettingError, Settings};

use crate::record::nanos;

/// An event on which `record --last` saves its ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SaveOn {
    SlowStep(Slowness),
    OutOfMemory,
    /// No GPU work has finished for this long.
    Hang(Duration),
}

/// Returns a parser that fills in `%r`, `%p` and `%h` in the path of an output.
pub fn output_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().map(|pattern| expand_output_name(&pattern))
}

/// Checks a `KEY=VALUE`, and returns it unchanged.
pub fn parse_setting(setting: &str) -> Result<String, SettingError> {
    Settings::default().set(setting, Author::Owner).map(|()| setting.to_owned())
}

pub fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').trim().parse().ok();
    number
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("write a percentage, as in 5%")
}

pub fn parse_sampling_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_micros(50)..=Duration::from_millis(100);
    let interval = humantime::parse_duration(text).ok();
    interval.filter(|it| allowed.contains(it)).ok_or("write a time from 50us to 100ms, as in 500us")
}

pub fn parse_watch(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let wait = humantime::parse_duration(text).ok();
    wait.filter(|it| allowed.contains(it)).ok_or("write a time from 100ms to 1h, as in 30s")
}

pub fn parse_ring_length(text: &str) -> Result<Duration, &'static str> {
    at_least_a_second(text).ok_or("write a time of 1s or more, as in 30s")
}

pub fn parse_save_on(text: &str) -> Result<SaveOn, &'static str> {
    match text.split_once('=') {
        None if text == "oom" => Ok(SaveOn::OutOfMemory),
        None if text == "slow-step" => Ok(SaveOn::SlowStep(Slowness::Notable)),
        Some(("slow-step", limit)) => slowness(limit).map(SaveOn::SlowStep).ok_or(
            "write a multiple of the median step above 1, as in slow-step=3x, or a time, as in \
             slow-step=2s",
        ),
        Some(("hang", length)) => at_least_a_second(length)
            .map(SaveOn::Hang)
            .ok_or("write a time of 1s or more, as in hang=2m"),
        None if text == "hang" => Err("say how long a hang has to last, as in hang=2m"),
        _ => Err("the events are slow-step, oom and hang=D"),
    }
}

fn slowness(limit: &str) -> Option<Slowness> {
    match limit.strip_suffix('x') {
        Some(factor) => factor.parse().ok().filter(|&factor| factor > 1.0).map(Slowness::Times),
        None => Some(Slowness::Longer(nanos(humantime::parse_duration(limit).ok()?))),
    }
}

fn at_least_a_second(text: &str) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|&length| length >= Duration::from_secs(1))
}

pub fn parse_mode(text: &str) -> Result<u32, &'static str> {
    u32::from_str_radix(text, 8)
        .ok()
        .filter(|&mode| mode <= 0o777)
        .ok_or("write three octal digits, as in 644")
}

/// Parses a size as the settings do, where `M` and `MB` both mean 2^20. The `bytesize` crate reads
/// both as 10^6, so it would change the meaning of `--max-size 500M`.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const SMALLEST: u64 = 256 << 10;
    match settings::size(text) {
        Ok(bytes @ SMALLEST..) => Ok(bytes),
        _ => Err("write a size of 256K or more, as in 500M or 2G"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_event_takes_only_its_own_kind_of_limit() {
        assert_eq!(parse_save_on("slow-step=2.5x"), Ok(SaveOn::SlowStep(Slowness::Times(2.5))));
        assert_eq!(parse_save_on("slow-step=2us"), Ok(SaveOn::SlowStep(Slowness::Longer(2000))));
        assert_eq!(parse_save_on("hang=2m"), Ok(SaveOn::Hang(Duration::from_secs(120))));
        let wrong = ["", "hang", "hang=3x", "hang=1ms", "oom=1", "slow-step=1x", "slow-step=NaNx"];
        assert!(wrong.map(parse_save_on).iter().all(Result::is_err));
    }

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        assert_eq!(["1M", "1mb", "1MiB", "1024K", "1048576"].map(parse_size), [Ok(1 << 20); 5]);
        assert_eq!(parse_size("1.5G"), Ok(3 << 29));
        assert!(["", "M", "1X", "-1G", "10K"].map(parse_size).iter().all(Result::is_err));
    }
}
