//! The flags that choose which part of the inputs is analysed.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use gpufetto::command_line::reading::Scope;

use crate::record::nanos;

#[derive(Args)]
pub struct ScopeArgs {
    /// The range that marks one step, where * stands for any text [default: detected from the trace]
    #[arg(long, value_name = "NAME")]
    step: Option<String>,
    #[command(flatten)]
    times: TimeArgs,
    /// Analyse only work that was launched while a range of this name was open
    #[arg(long, value_name = "NAME")]
    range: Option<String>,
    /// Analyse only these ranks, such as 0,5
    #[arg(long, alias = "ranks", value_name = "N", value_delimiter = ',')]
    rank: Vec<u32>,
    /// Analyse only the processes with these pids
    #[arg(long, value_name = "N", value_delimiter = ',')]
    pid: Vec<u32>,
    /// Also count kernels as communication if their names contain one of these strings
    #[arg(long, value_name = "NAMES")]
    communication: Vec<String>,
}

#[derive(Args)]
pub struct TimeArgs {
    /// Leave out what ends before this time after the first event, such as 1.5s
    #[arg(long, value_name = "T", value_parser = humantime::parse_duration)]
    from: Option<Duration>,
    /// Leave out what starts after this time
    #[arg(long, value_name = "T", value_parser = humantime::parse_duration)]
    to: Option<Duration>,
}

impl ScopeArgs {
    pub fn scope(&self) -> Result<Scope> {
        let (from, to) = self.times.limits()?;
        let [range, step] = [&self.range, &self.step].map(|name| name.as_deref().map(Into::into));
        let (ranks, pids) = (self.rank.clone(), self.pid.clone());
        let mut scope = Scope { from, to, range, step, ranks, pids, ..Scope::default() };
        for names in &self.communication {
            scope.communication.add(names).map_err(|why| anyhow!("--communication: {why}"))?;
        }
        Ok(scope)
    }

    /// Returns these flags as the words of a command line.
    pub fn to_words(&self) -> Vec<String> {
        let Self { step, times: TimeArgs { from, to }, range, rank, pid, communication } = self;
        let mut words = Vec::new();
        for (flag, names) in [
            ("step", step.as_slice()),
            ("range", range.as_slice()),
            ("communication", communication),
        ] {
            words.extend(names.iter().map(|name| format!("--{flag}={name}")));
        }
        for (flag, time) in [("from", from), ("to", to)] {
            words.extend(time.map(|time| format!("--{flag}={}s", time.as_secs_f64())));
        }
        for (flag, numbers) in [("rank", rank), ("pid", pid)] {
            words.extend(numbers.iter().map(|number| format!("--{flag}={number}")));
        }
        words
    }
}

impl TimeArgs {
    /// Returns `--from` and `--to` in nanoseconds.
    pub fn limits(&self) -> Result<(Option<u64>, Option<u64>)> {
        let Self { from, to } = *self;
        ensure!(from.zip(to).is_none_or(|(from, to)| from < to), "--from must be before --to");
        Ok((from.map(nanos), to.map(nanos)))
    }
}
