//! The flags of `open`, some of which every command with `--open` has too.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use gpufetto::command_line::reading::Destination;

use super::scope::ScopeArgs;
use crate::record::nanos;

#[derive(Args)]
pub struct OpenArgs {
    /// Traces, files that `convert` reads, or folders of them
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    #[command(flatten)]
    pub place: PlaceArgs,
    #[command(flatten)]
    pub scope: ScopeArgs,
    #[command(flatten)]
    pub viewer: ViewerArgs,
}

#[derive(Args)]
#[group(multiple = false)]
pub struct PlaceArgs {
    /// Show the finding that has this number in the report
    #[arg(long, value_name = "N")]
    finding: Option<NonZeroUsize>,
    /// Show this time after the first event, such as 1.93s
    #[arg(long, value_name = "T", value_parser = humantime::parse_duration)]
    at: Option<Duration>,
}

#[derive(Args)]
pub struct ViewerArgs {
    /// The Perfetto UI to open the trace in
    #[arg(long, value_name = "URL", default_value = "https://ui.perfetto.dev")]
    pub ui: String,
    /// The loopback port to serve the trace on. ui.perfetto.dev accepts only the default
    #[arg(long, default_value_t = 9001)]
    pub port: u16,
    /// Show only a window of a trace that has more events than this
    #[arg(long, value_name = "N", default_value_t = 2_500_000)]
    pub max_events: u64,
}

impl PlaceArgs {
    pub fn destination(&self) -> Destination {
        match (self.finding, self.at) {
            (Some(number), _) => Destination::Finding(number.get()),
            (_, Some(time)) => Destination::Moment(nanos(time)),
            (None, None) => Destination::Answer,
        }
    }
}
