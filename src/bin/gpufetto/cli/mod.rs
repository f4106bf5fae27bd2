//! Declares the subcommands and their flags. clap turns the doc comments on them into `--help`.

mod open;
mod record;
mod scope;
mod values;

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use gpufetto::command_line::model::{Layout, RowsBy};
use gpufetto::command_line::recorder::FileOptions;

pub use open::{OpenArgs, PlaceArgs, ViewerArgs};
pub use record::{RecordArgs, RecordingArgs, SeriesArgs, TargetArgs};
pub use scope::{ScopeArgs, TimeArgs};
pub use values::SaveOn;
use values::{output_parser, parse_mode, parse_percent, parse_setting, parse_watch};

/// A GPU tracer native to Perfetto, for NVIDIA, AMD and Intel GPUs.
#[derive(Parser)]
#[command(
    version = gpufetto::VERSION,
    before_help = "\
Examples:
  gpufetto demo                                       a first trace, with or without a GPU
  gpufetto record -o train.pftrace -- python train.py
  gpufetto record --pid 4242 --duration 10s           a job that is running; see `gpufetto ps`
  gpufetto record --system -- ./app                   with the kernel's scheduler beside it
  gpufetto stacks --pid 4242                          why does that job hang, and on which rank?
  gpufetto report train.pftrace                       what keeps the GPU waiting?
  gpufetto diff before.pftrace after.pftrace          what made the step slower?
  gpufetto convert rank*.json -o job.pftrace --open   PyTorch profiler files, on one timeline"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Log what gpufetto does, here and in the traced program. Twice for more
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 100)]
    pub verbose: u8,
}

#[derive(Subcommand)]
pub enum Command {
    /// Trace a program or a running job, with all its processes, into one file
    #[command(before_help = "\
Examples:
  gpufetto record -o train.pftrace -- python train.py
  gpufetto record --delay 1m --duration 10s -- torchrun --nproc-per-node 8 train.py
  gpufetto record --pid 4242 --duration 10s           a job started with `gpufetto run`
  gpufetto record --pid 4242 --attach --duration 10s  a CUDA job started without it
  gpufetto record --all --system --duration 10s       all your dormant jobs, and the scheduler
  gpufetto record --last 30s --save-on slow-step,oom,hang=2m -- python train.py
  gpufetto record --every 10m --duration 2s -o windows/job.pftrace -- python train.py")]
    Record(RecordArgs),
    /// Say where a running job's threads are, and whether it hangs
    #[command(before_help = "\
Examples:
  gpufetto stacks --pid 4242                          a job started with `gpufetto run` or `record`
  gpufetto stacks --all -o stacks/%h.pftrace          on each host; `report stacks/` merges them")]
    Stacks(StacksArgs),
    /// List your processes that use a GPU, and whether they can be recorded
    #[command(before_help = "Example:\n  gpufetto ps")]
    Ps {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Trace a small built-in CUDA workload, or play a recorded one if there is no GPU
    #[command(
        before_help = "Examples:\n  gpufetto demo --open\n  gpufetto demo --system -o demo.pftrace"
    )]
    Demo(RecordingArgs),
    /// Start a program dormant: ready to be recorded later, with `record --pid` or through `traced`
    #[command(before_help = "Example:\n  gpufetto run -- python train.py")]
    Run(RunArgs),
    /// Print the environment variables that make programs start dormant
    #[command(before_help = "Example:\n  eval \"$(gpufetto env)\"")]
    Env(SettingArgs),
    /// Say what keeps the GPU waiting, and where its time goes
    #[command(before_help = "\
Examples:
  gpufetto report train.pftrace
  gpufetto report train.pftrace --open                and show the first finding on the timeline
  gpufetto report logs/ --rank 3 --html job.html      PyTorch profiler files, as a page
  gpufetto report train.pftrace --range backward --json")]
    Report(ReportArgs),
    /// Compare the steps of two traces, largest change first
    #[command(before_help = "\
Examples:
  gpufetto diff before.pftrace after.pftrace
  gpufetto diff main/ branch/ --fail-over 5%          exits with 3 if the step is that much slower")]
    Diff(DiffArgs),
    /// Merge files from PyTorch, Nsight Systems, JAX, rocprofv3, unitrace or gpufetto into a trace
    #[command(before_help = "\
Examples:
  gpufetto convert trace.json.gz -o trace.pftrace
  gpufetto convert train.pftrace --annotate -o shared.pftrace
  gpufetto convert nsys-export.sqlite -o trace.pftrace
  gpufetto convert logs/ -o job.pftrace --from 2s --to 2.5s
  gpufetto convert host-a.pftrace host-b.pftrace -o job.pftrace --align-clocks
  gpufetto convert traces/ --ranks 0,5 -o view.pftrace --open")]
    Convert(ConvertArgs),
    /// Show a trace in ui.perfetto.dev, with its steps and findings. The file stays on your machine
    #[command(before_help = "\
Examples:
  gpufetto open train.pftrace                         at the first finding, or at typical steps
  gpufetto open train.pftrace --finding 2
  gpufetto open logs/ --at 1.93s")]
    Open(OpenArgs),
    /// List the drivers, libraries and services found, and the fix for what is missing
    Doctor,
    /// Print a shell's completion script
    #[command(before_help = "Example:\n  source <(gpufetto completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Run the workload that `demo` traces
    #[command(hide = true)]
    DemoWorkload {
        #[arg(long)]
        play: bool,
    },
}

// The flags of every command that writes a trace.
#[derive(Args)]
pub struct FileArgs {
    /// How the trace represents GPU work [default: gpu]
    #[arg(long)]
    pub layout: Option<LayoutFlag>,
    /// What each GPU row of the gpu layout stands for [default: streams]
    #[arg(long)]
    pub rows: Option<RowsFlag>,
    /// Do not compress the trace
    #[arg(long)]
    pub no_compress: bool,
    /// The file's permissions, in octal
    #[arg(long, default_value = "600", value_parser = parse_mode)]
    pub mode: u32,
    /// Show the trace in ui.perfetto.dev afterwards
    #[arg(long)]
    pub open: bool,
    #[command(flatten)]
    pub viewer: ViewerArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LayoutFlag {
    /// Perfetto's GPU model, with rows under "GPU" and work in gpu_slice. Needs Perfetto 55
    Gpu,
    /// Plain tracks, for any version of Perfetto
    TrackEvent,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RowsFlag {
    /// A row for each stream of each process
    Streams,
    /// A row for each hardware queue of each process
    Queues,
}

#[derive(Args)]
pub struct SettingArgs {
    /// Add the PyTorch operators that use the GPU, with their inputs' shapes and types
    #[arg(long)]
    operators: bool,
    /// Change a setting, such as stacks=off. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub set: Vec<String>,
}

#[derive(Args)]
pub struct StacksArgs {
    /// Ask this process and its descendants. May be repeated
    #[arg(long, value_name = "N", value_delimiter = ',', required_unless_present = "all")]
    pub pid: Vec<u32>,
    /// Ask all your processes that are under gpufetto
    #[arg(long)]
    pub all: bool,
    /// Watch for this long, to tell what is stuck from what is slow
    #[arg(long, value_name = "D", default_value = "1s", value_parser = parse_watch)]
    pub wait: Duration,
    /// Write the stacks to a trace, for `report` to merge. %r, %p and %h stand for the rank, the pid
    /// and the host
    #[arg(short, long, value_name = "FILE", value_parser = output_parser())]
    pub output: Option<PathBuf>,
    /// Show the stacks of at most this many groups of processes
    #[arg(long, value_name = "N", default_value = "10")]
    pub top: NonZeroUsize,
    /// Print JSON, with times in nanoseconds
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub settings: SettingArgs,
    /// The program and its arguments
    #[arg(trailing_var_arg = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(mut_group("PlaceArgs", |group| group.requires("open")))]
pub struct ReportArgs {
    /// Traces, files that `convert` reads, folders of them, or - for standard input
    #[arg(required_unless_present = "sql", value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub analysis: AnalysisArgs,
    /// Print every table, and not only those that bear on the findings
    #[arg(long)]
    pub all: bool,
    /// Also write the report as one HTML page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write GPU time by stack, in the folded format of flame graph tools
    #[arg(long, value_name = "FILE")]
    pub folded: Option<PathBuf>,
    /// Also write GPU idle time by host stack, in the same format
    #[arg(long, value_name = "FILE")]
    pub folded_idle: Option<PathBuf>,
    /// Show the inputs in ui.perfetto.dev afterwards, as `open` does
    #[arg(long)]
    pub open: bool,
    #[command(flatten)]
    pub place: PlaceArgs,
    #[command(flatten)]
    pub viewer: ViewerArgs,
    /// Print PerfettoSQL that defines tables of GPU work and idle causes, to paste into the UI
    #[arg(long, conflicts_with_all = ["inputs", "json", "html", "folded", "folded_idle", "open"])]
    pub sql: bool,
}

#[derive(Args)]
pub struct DiffArgs {
    /// The baseline: a file or a folder that `report` can read
    pub before: PathBuf,
    /// The file or folder to compare with the baseline
    pub after: PathBuf,
    #[command(flatten)]
    pub analysis: AnalysisArgs,
    /// Exit with 3 if the step is slower by more than this, and by more than its noise or 25%
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    pub fail_over: Option<f64>,
}

/// The flags that `report` and `diff` share: what to analyse, and how to print it.
#[derive(Args)]
pub struct AnalysisArgs {
    #[command(flatten)]
    pub scope: ScopeArgs,
    /// Show at most this many rows in each list
    #[arg(long, value_name = "N", default_value = "10")]
    pub top: NonZeroUsize,
    /// Print JSON, with times in nanoseconds
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct ConvertArgs {
    /// Files, folders of them, or - for standard input
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    /// The trace to write, or - for standard output. %r, %p and %h stand for the rank, the pid and
    /// the host
    #[arg(short, long, value_name = "FILE", value_parser = output_parser())]
    pub output: PathBuf,
    #[command(flatten)]
    pub times: TimeArgs,
    /// Keep only these ranks, such as 0,5. Their collectives still name the last of all ranks to
    /// arrive
    #[arg(long, alias = "rank", value_name = "N", value_delimiter = ',')]
    pub ranks: Vec<u32>,
    /// Align the hosts' clocks, using collectives that end on all ranks at the same time
    #[arg(long)]
    pub align_clocks: bool,
    /// Add the tracks that `open` shows: the steps, the findings, and why the GPU waited
    #[arg(long)]
    pub annotate: bool,
    #[command(flatten)]
    pub file: FileArgs,
}

impl SettingArgs {
    pub fn all(&self) -> Vec<String> {
        let mut settings = self.set.clone();
        if self.operators {
            settings.push("operators=on".to_owned());
        }
        settings
    }
}

impl FileArgs {
    pub fn options(&self, max_bytes: Option<u64>) -> FileOptions {
        FileOptions { compress: !self.no_compress, max_bytes, mode: self.mode }
    }
}

impl From<LayoutFlag> for Layout {
    fn from(layout: LayoutFlag) -> Self {
        match layout {
            LayoutFlag::Gpu => Self::Gpu,
            LayoutFlag::TrackEvent => Self::TrackEvent,
        }
    }
}

impl From<RowsFlag> for RowsBy {
    fn from(rows: RowsFlag) -> Self {
        match rows {
            RowsFlag::Streams => Self::Streams,
            RowsFlag::Queues => Self::Queues,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_the_program_are_its_own() {
        let cli = Cli::parse_from(["gpufetto", "record", "-o", "a", "python", "-o", "b"]);
        let Command::Record(args) = cli.command else { panic!("not record") };
        assert_eq!((args.recording.output.to_str(), args.command.len()), (Some("a"), 3));
    }
}
