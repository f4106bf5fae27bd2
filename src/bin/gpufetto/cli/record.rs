//! Declares the flags of `record`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::values::{
    SaveOn, output_parser, parse_ring_length, parse_sampling_interval, parse_save_on, parse_size,
};
use super::{FileArgs, SettingArgs};

#[derive(Args)]
pub struct RecordArgs {
    #[command(flatten)]
    pub recording: RecordingArgs,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, required_unless_present_any = ["system", "pid", "all"])]
    pub command: Vec<OsString>,
    #[command(flatten)]
    pub targets: TargetArgs,
    #[command(flatten)]
    pub series: SeriesArgs,
}

/// The flags that choose which running processes to record.
#[derive(Args, Default)]
#[command(next_help_heading = "Running jobs")]
pub struct TargetArgs {
    /// Record this dormant process and its descendants. May be repeated
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Record all your dormant processes
    #[arg(long)]
    pub all: bool,
    /// Load gpufetto into the CUDA processes under --pid that were started without it
    #[arg(long, requires = "pid")]
    pub attach: bool,
    /// With --system, record only the program's own processes, and no other dormant job
    #[arg(long, requires_all = ["system", "command"], conflicts_with_all = ["pid", "all"])]
    pub only_command: bool,
}

/// The flags with which `record` stays on for a job's whole life, and writes many small files.
#[derive(Args, Default)]
#[command(next_help_heading = "Always on")]
pub struct SeriesArgs {
    /// Keep only this much of the latest GPU work, in memory. Save it when the job ends, on
    /// gpufetto.trigger, on SIGUSR1, and on what --save-on names
    #[arg(long, value_name = "D", value_parser = parse_ring_length)]
    #[arg(conflicts_with_all = ["system", "kernel_metrics", "every"])]
    pub last: Option<Duration>,
    /// Also save on these events: slow-step, slow-step=3x, slow-step=2s, oom, or hang=2m
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', requires = "last")]
    #[arg(value_parser = parse_save_on)]
    pub save_on: Vec<SaveOn>,
    /// Save at most this many files for each kind of event [default: 10]
    #[arg(long, value_name = "N", requires = "last")]
    pub max_saves: Option<NonZeroUsize>,
    /// Record a window of --duration at each multiple of this on the wall clock, such as 10m
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration, requires = "duration")]
    #[arg(conflicts_with_all = ["system", "kernel_metrics", "delay", "open"])]
    pub every: Option<Duration>,
    /// Keep this many of the newest windows, and delete the older ones [default: 200]
    #[arg(long, value_name = "N", requires = "every")]
    pub keep: Option<NonZeroUsize>,
}

// The flags that `record` and `demo` share.
#[derive(Args)]
pub struct RecordingArgs {
    /// The trace to write. %r, %p and %h stand for the rank, the pid and the host
    #[arg(short, long, value_name = "FILE", default_value = "gpufetto.pftrace")]
    #[arg(value_parser = output_parser())]
    pub output: PathBuf,
    /// Add the kernel's scheduling and process names, through Perfetto's `traced`
    #[arg(long)]
    pub system: bool,
    /// Sample NVIDIA's hardware counters, so that `report` can say what bounds each kernel. The
    /// default interval is 250us
    #[arg(long, value_name = "INTERVAL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "250us", value_parser = parse_sampling_interval)]
    pub kernel_metrics: Option<Duration>,
    /// Start recording after this long, such as 30s
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    pub delay: Option<Duration>,
    /// Stop recording after this long. The program keeps running
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// Record only while an NVTX, ROCTx, record_function or gpufetto range of this name is open.
    /// The name cudaProfilerApi means from cudaProfilerStart to cudaProfilerStop
    #[arg(long, value_name = "NAME")]
    pub capture_range: Option<String>,
    /// Stop recording when the file reaches this size, such as 500M. The program keeps running. With
    /// --last, this is the size of the ring [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_size: Option<u64>,
    #[command(flatten)]
    pub settings: SettingArgs,
    #[command(flatten)]
    pub file: FileArgs,
}

impl RecordingArgs {
    /// Returns the settings of `--set`, followed by those that other flags stand for.
    pub fn all_settings(&self) -> Vec<String> {
        let (layout, rows) = (setting("layout", self.file.layout), setting("rows", self.file.rows));
        let range = self.capture_range.as_ref().map(|name| format!("capture_range={name}"));
        self.settings.all().into_iter().chain(layout).chain(rows).chain(range).collect()
    }
}

impl SeriesArgs {
    /// Returns the settings that make a recording cheap enough to leave on. They yield to the user's.
    pub fn default_settings(&self) -> Option<String> {
        let is_always_on = self.last.is_some() || self.every.is_some();
        is_always_on.then(|| "default_graphs=sampled".to_owned())
    }
}

impl TargetArgs {
    /// Returns whether the user asked for any running process.
    pub fn names_any(&self) -> bool {
        self.all || !self.pid.is_empty()
    }
}

/// Spells the value of a flag as the setting `key=value`, if the flag was given.
fn setting(key: &str, choice: Option<impl ValueEnum>) -> Option<String> {
    Some(format!("{key}={}", choice?.to_possible_value()?.get_name()))
}
