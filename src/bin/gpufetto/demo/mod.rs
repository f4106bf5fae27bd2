//! `gpufetto demo`: records this executable while it runs a small CUDA workload. Without a GPU, the
//! executable plays back records of that workload instead.

mod playback;
mod workload;

use std::ffi::OsString;

use anyhow::Result;
use gpufetto::command_line::vendors::start_cuda;

use crate::child::Ending;
use crate::cli::{RecordingArgs, SeriesArgs, TargetArgs};
use crate::record::RecordOutcome;
use crate::{record, say};

pub fn run(mut args: RecordingArgs) -> Result<Ending> {
    let mut command: Vec<OsString> = vec![std::env::current_exe()?.into(), "demo-workload".into()];
    if let Err(why) = start_cuda() {
        say!("no NVIDIA GPU ({why}), so this plays records that were captured on an H200");
        command.push("--play".into());
        args.settings.set.push("counters=off".to_owned());
    }
    let RecordOutcome { ending, trace } =
        record::run(&args, &TargetArgs::default(), &SeriesArgs::default(), &command)?;
    if let Some(trace) = trace
        && ending == Ending::Code(0)
        && !args.file.open
    {
        say!("look at it with `gpufetto open {}`", trace.display());
    }
    Ok(ending)
}

/// Runs in the traced child, as the hidden subcommand `demo-workload`.
pub fn workload(play: bool) -> Result<()> {
    if play { playback::run() } else { workload::run() }
}
