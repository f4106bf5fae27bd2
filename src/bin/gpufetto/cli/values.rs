//! Parses the values of flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use gpufetto::command_line::recorder::expand_output_name;
use gpufetto::command_line::settings;
use gpufetto::command_line::settings::{Author, SettingError, Settings};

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
    fn sizes_are_binary_however_they_are_spelled() {
        assert_eq!(["1M", "1mb", "1MiB", "1024K", "1048576"].map(parse_size), [Ok(1 << 20); 5]);
        assert_eq!(parse_size("1.5G"), Ok(3 << 29));
        assert!(["", "M", "1X", "-1G", "10K"].map(parse_size).iter().all(Result::is_err));
    }
}
