//! A first pass over all inputs, for what no single one can say: who was last at each collective,
//! and how far the hosts' clocks are apart.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::ProgressBar;
use rustc_hash::FxHashMap;

use crate::analysis::ranks::{self as collectives, Correction, Meetings, Settled};
use crate::read::decode::Header;
use crate::read::{self, Provenance, Workers};
use crate::trace::activity::{Nanos, Process};

#[derive(Default)]
pub struct Overview {
    pub files: Vec<Overviewed>,
    /// The name of each clock's host, or of its file.
    pub clocks: Vec<String>,
    /// For each clock. Empty unless they were aligned.
    pub corrections: Vec<Option<Correction>>,
    pub settled: Settled,
}

pub struct Overviewed {
    pub path: PathBuf,
    pub ranks: Vec<u32>,
    pub provenance: Provenance,
    clock: usize,
    start: Option<Nanos>,
}

impl Overview {
    pub fn of(files: &[PathBuf], progress: &ProgressBar) -> Result<Self> {
        let (mut overview, mut meetings) = (Self::default(), Meetings::default());
        let (mut clocks, mut workers) = (FxHashMap::default(), Workers::default());
        let mut taken: FxHashMap<_, _> = files.iter().zip(read::census(files, progress)?).collect();
        let sightings = Vec::from_iter(taken.values().flat_map(|it| it.0.sightings.clone()));
        for path in read::groups(files, &sightings).into_iter().flatten() {
            let Some((provenance, mut census)) = taken.remove(&path) else { continue };
            let admitted = provenance.sightings.iter().map(|(name, it)| workers.admit(name, it));
            // A copy's ranks would meet their originals.
            if admitted.filter(Result::is_err).count() == provenance.sightings.len().max(1) {
                census.members.clear();
            }
            let name = host_of(&census.processes).unwrap_or_else(|| path.display().to_string());
            let clock = *clocks.entry(name).or_insert_with_key(|name| {
                overview.clocks.push(name.clone());
                overview.clocks.len() - 1
            });
            for mut member in census.members {
                member.clock = clock;
                meetings.add(member);
            }
            let ranks = census.processes.iter().filter_map(|process| process.rank).collect();
            let start = census.extent.map(|extent| extent.start);
            overview.files.push(Overviewed { path, ranks, provenance, clock, start });
        }
        Ok(Self { settled: meetings.settle(), ..overview })
    }

    pub fn align_clocks(&mut self) {
        self.corrections = collectives::corrections(&self.settled, self.clocks.len());
    }

    pub fn correction_of_clock(&self, clock: usize) -> i64 {
        self.corrections.get(clock).copied().flatten().map_or(0, |it| it.nanos)
    }

    pub fn correction(&self, file: &Overviewed) -> i64 {
        self.correction_of_clock(file.clock)
    }

    /// The time of the first event.
    pub fn origin(&self) -> Option<Nanos> {
        self.files
            .iter()
            .filter_map(|it| Some(it.start?.saturating_add_signed(self.correction(it))))
            .min()
    }
}

impl Overviewed {
    /// None unless it is a Perfetto trace.
    pub fn header(&self) -> Option<&Header> {
        self.provenance.headers.first()
    }

    /// Whether `traced` wrote it.
    pub fn is_system_trace(&self) -> bool {
        self.header().is_some_and(|it| it.has_other_data && it.clocks.is_some())
    }
}

/// As in "host a", if all that name one name the same.
fn host_of(processes: &[Process]) -> Option<String> {
    let mut hosts = processes.iter().filter_map(|it| it.host.as_ref());
    let first = hosts.next()?;
    hosts.all(|host| host == first).then(|| format!("host {first}"))
}
