//! Tells which traces are copies of each other, and which are windows of one worker's run.

use std::path::PathBuf;

use crate::read::import::TraceSummary;
use crate::trace::activity::OwnNumbers;

/// A trace, with the name of its input.
pub type Sighting = (String, TraceSummary);

#[derive(Default)]
pub struct Workers(Vec<Worker>);

#[derive(Default)]
struct Worker {
    windows: Vec<Sighting>,
    /// What its pids, threads and GPUs have become.
    numbers: OwnNumbers,
}

impl Workers {
    /// Returns the index of the trace's worker, or the name of the input that has the same trace.
    pub fn admit(&mut self, name: &str, outline: &TraceSummary) -> Result<usize, String> {
        let mut all = self.0.iter().flat_map(|worker| &worker.windows);
        if let Some((original, _)) = all.find(|(_, other)| is_copy(outline, other)) {
            return Err(original.clone());
        }
        let goes_on = |it: &Worker| it.windows.iter().all(|it| is_other_window(outline, &it.1));
        let index = self.0.iter().position(goes_on).unwrap_or_else(|| {
            self.0.push(Worker::default());
            self.0.len() - 1
        });
        self.0[index].windows.push((name.to_owned(), outline.clone()));
        Ok(index)
    }

    /// With the name of its first input.
    pub fn numbers(&mut self, index: usize) -> (&mut OwnNumbers, &str) {
        let worker = &mut self.0[index];
        (&mut worker.numbers, &worker.windows[0].0)
    }
}

/// Whether `b` has all of `a`. A merged file or another format may not say the host or the rank.
fn is_copy(a: &TraceSummary, b: &TraceSummary) -> bool {
    fn may_be_equal<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
        a.is_none() || b.is_none() || a == b
    }
    let times = |it: &TraceSummary| (it.works, it.work_span.unwrap_or(it.span));
    let is_equal = times(a) == times(b) && may_be_equal(&a.digest, &b.digest);
    let is_its_head = a.is_cut_short && a.works <= b.works && times(a).1.start == times(b).1.start;
    (is_equal || is_its_head)
        && a.pid == b.pid
        && may_be_equal(&a.rank, &b.rank)
        && may_be_equal(&a.host, &b.host)
}

/// Containers give many workers one pid, but one worker is never profiled twice at once.
fn is_other_window(a: &TraceSummary, b: &TraceSummary) -> bool {
    let share_a_clock =
        a.has_wall_clock == b.has_wall_clock && (a.has_wall_clock || a.host.is_some());
    (a.rank, &a.pid, &a.host) == (b.rank, &b.pid, &b.host)
        && share_a_clock
        && !a.pid.is_empty()
        && (a.span.end <= b.span.start || b.span.end <= a.span.start)
}

/// The files that have to be read together, each group in order of time, and a whole
/// file before its copy that is cut short.
pub fn groups(files: &[PathBuf], sightings: &[Sighting]) -> Vec<Vec<PathBuf>> {
    let mut groups: Vec<Vec<(&PathBuf, Vec<&TraceSummary>)>> = Vec::new();
    for file in files {
        let name = file.display().to_string();
        let own = Vec::from_iter(sightings.iter().filter(|it| it.0 == name).map(|it| &it.1));
        let is_kin = |a: &TraceSummary| {
            own.iter().any(|b| is_copy(a, b) || is_copy(b, a) || is_other_window(a, b))
        };
        let kin =
            groups.extract_if(.., |group| group.iter().flat_map(|it| &it.1).any(|it| is_kin(it)));
        let mut group = Vec::from_iter(kin.flatten());
        group.push((file, own));
        group.sort_by_key(|(_, outlines)| {
            outlines.iter().map(|it| (it.is_cut_short, it.span.start)).min()
        });
        groups.push(group);
    }
    groups.into_iter().map(|group| group.into_iter().map(|it| it.0.clone()).collect()).collect()
}
