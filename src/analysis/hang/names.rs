//! Names sets of processes in few words, as in "ranks 0 to 6 and 9".

use std::collections::BTreeSet;

use super::watched_process::WatchedProcess;
use crate::text;

/// A list names this many single numbers or runs of numbers, and counts the rest.
const MAX_RUNS: usize = 4;

/// Names processes by their ranks, unless those do not tell them apart.
pub struct ProcessNames<'a> {
    processes: &'a [WatchedProcess],
    has_distinct_ranks: bool,
    has_several_hosts: bool,
}

impl<'a> ProcessNames<'a> {
    pub fn new(processes: &'a [WatchedProcess]) -> Self {
        let ranks = Vec::from_iter(processes.iter().filter_map(|process| process.identity.rank));
        let hosts = BTreeSet::from_iter(processes.iter().map(|process| &process.identity.host));
        let has_distinct_ranks = BTreeSet::from_iter(&ranks).len() == ranks.len();
        Self { processes, has_distinct_ranks, has_several_hosts: hosts.len() > 1 }
    }

    /// Names the processes with these indexes.
    pub fn of(&self, indexes: &BTreeSet<usize>) -> String {
        let processes = Vec::from_iter(indexes.iter().map(|&index| &self.processes[index]));
        let ranks: Option<Vec<u32>> = processes.iter().map(|it| it.identity.rank).collect();
        let plural = if processes.len() == 1 { "" } else { "s" };
        if let Some(ranks) = ranks.filter(|_| self.has_distinct_ranks) {
            return format!("rank{plural} {}", runs_of(&ranks));
        }
        let pids = processes.iter().map(|process| match &process.identity.host {
            Some(host) if self.has_several_hosts => {
                (format!("{} on {}", process.snapshot.pid, text::name(host)), 1)
            }
            _ => (process.snapshot.pid.to_string(), 1),
        });
        format!("pid{plural} {}", first_few(pids.collect()))
    }

    /// Returns " (pid 7 on node3)" for one process that [`Self::of`] names by its rank, and that a
    /// user would otherwise have to look for among several hosts.
    pub fn whereabouts(&self, indexes: &BTreeSet<usize>) -> String {
        match Vec::from_iter(indexes.iter().map(|&index| &self.processes[index]))[..] {
            [WatchedProcess { identity, snapshot, .. }]
                if self.has_several_hosts && self.has_distinct_ranks && identity.rank.is_some() =>
            {
                let host = text::name(identity.host.as_deref().unwrap_or("an unknown host"));
                format!(" (pid {} on {host})", snapshot.pid)
            }
            _ => String::new(),
        }
    }
}

/// Lists ascending numbers, as in "0 to 6, 8 and 9".
pub fn runs_of(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|&one, &next| one.checked_add(1) == Some(next));
    let parts = runs.flat_map(|run| match run {
        [first, _, .., last] => vec![(format!("{first} to {last}"), run.len())],
        short => short.iter().map(|number| (number.to_string(), 1)).collect(),
    });
    first_few(parts.collect())
}

/// Joins the first few parts. Each comes with the number of things that it stands for.
fn first_few(mut parts: Vec<(String, usize)>) -> String {
    if parts.len() > MAX_RUNS + 1 {
        let rest: usize = parts.drain(MAX_RUNS..).map(|(_, count)| count).sum();
        parts.push((format!("{} more", text::thousands(rest as u64)), rest));
    }
    let words = Vec::from_iter(parts.into_iter().map(|(words, _)| words));
    match words.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(", ")),
        _ => words.concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_listed_as_runs_and_only_the_first_few() {
        assert_eq!(runs_of(&[7]), "7");
        assert_eq!(runs_of(&[0, 1, 2, 3, 8, 9]), "0 to 3, 8 and 9");
        assert_eq!(runs_of(&Vec::from_iter((0..4000).step_by(2))), "0, 2, 4, 6 and 1,996 more");
    }
}
