//! Decides which inputs are read, and which must be read together. It touches no file.
//!
//! Files must be read together if they may share a GPU, be windows of one process, or be copies of
//! each other. All others can be read side by side. Whether two files are together depends only on
//! files that are related to them, so an unrelated file never changes what is said about them.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};

use super::catalog::Catalog;
use super::diagnostics::ReadDiagnostics;
use super::entry::{Entry, FileKind};
use super::import::ReadWarning;

/// The inputs in the order in which they are to be read.
pub struct Plan {
    pub entries: Vec<Entry>,
    /// Each of these groups has nothing to do with any other. They hold indexes into `entries`.
    pub independent_groups: Vec<Vec<usize>>,
    /// The heads of these files do not say where they are from. They may repeat any other input, as
    /// a file that merges several ranks does, so they are read together after all the others.
    pub last_group: Vec<usize>,
    /// This says why each other file was left out.
    pub diagnostics: ReadDiagnostics,
}

/// Two files that have one of these in common are read together.
#[derive(PartialEq, Eq, Hash)]
enum GroupKey<'a> {
    Rank(u32),
    Host(&'a str),
    Gpu([u8; 16]),
    Head(u64),
}

impl Plan {
    pub fn new(Catalog { entries, mut diagnostics }: Catalog) -> Self {
        let reasons = derived_files(&entries);
        let mut kept = Vec::new();
        for (entry, reason) in entries.into_iter().zip(reasons) {
            match reason {
                Some(reason) => {
                    diagnostics.skip(entry.path(), ReadWarning::Note(reason.to_owned()))
                }
                None => kept.push(entry),
            }
        }
        let (independent_groups, last_group) = group(&kept);
        Self { entries: kept, independent_groups, last_group, diagnostics }
    }

    /// Returns all the groups in order.
    pub fn groups(&self) -> impl Iterator<Item = &[usize]> {
        let groups = self.independent_groups.iter().chain([&self.last_group]);
        groups.map(Vec::as_slice).filter(|group| !group.is_empty())
    }

    /// Has all the files read together, in the same order.
    pub fn join_groups(&mut self) {
        self.last_group = self.groups().flatten().copied().collect();
        self.independent_groups.clear();
    }

    /// Returns whether the times of several files have to be put on one clock. Copies of a
    /// recording have the same clock anyway, so they count as one.
    pub fn has_several_files(&self) -> bool {
        let mut entries = self.planned_entries();
        let Some(first) = entries.next() else { return false };
        let is_copy = |entry: &Entry| {
            matches!(entry.kind, FileKind::Perfetto { .. })
                && !entry.is_named
                && entry.head_hash == first.head_hash
        };
        !entries.all(is_copy)
    }

    /// Returns the entry that is to be read, if there is just one.
    pub fn only_entry(&self) -> Option<&Entry> {
        if let [entry] = &self.entries[..] { Some(entry) } else { None }
    }

    pub fn has_system_traces(&self) -> bool {
        self.planned_entries().any(|entry| entry.system_trace_header().is_some())
    }

    pub fn has_pipes(&self) -> bool {
        self.planned_entries().any(|entry| matches!(entry.kind, FileKind::Pipe))
    }

    pub fn total_size(&self) -> u64 {
        self.planned_entries().map(Entry::size).sum()
    }

    pub fn planned_entries(&self) -> impl Iterator<Item = &Entry> {
        self.groups().flatten().map(|&index| &self.entries[index])
    }
}

/// Returns for each entry why it is left out, if it was made from other inputs. Comparing its
/// content with theirs would not show that, since it is in another format or has lost some events.
fn derived_files(entries: &[Entry]) -> Vec<Option<&'static str>> {
    let is_earlier_output = |entry: &Entry| {
        !entry.is_named && matches!(entry.kind, FileKind::Perfetto { is_from_convert: true, .. })
    };
    let has_other_inputs = !entries.iter().all(is_earlier_output);
    let exports = FxHashSet::from_iter(entries.iter().flat_map(|entry| xla_exports(entry.path())));
    let repeated = repeated_saves(entries);
    let reason = |entry: &Entry| {
        if repeated.contains(entry.path()) {
            Some("a later save of the same ring has some of its records, so give it by itself")
        } else if exports.contains(entry.path()) {
            Some("XLA exported it from the .xplane.pb beside it")
        } else if has_other_inputs && is_earlier_output(entry) {
            Some("an earlier output of `convert`, which is read only if it is named")
        } else {
            None
        }
    };
    entries.iter().map(reason).collect()
}

/// Returns the saves of a ring that overlap a later one. Read together, the two would count the
/// records that they share twice.
fn repeated_saves(entries: &[Entry]) -> FxHashSet<&Path> {
    let mut saves =
        Vec::from_iter(entries.iter().filter_map(|it| Some((it.excerpt()?, it.path()))));
    saves.sort_by_key(|(excerpt, _)| Reverse(excerpt.end));
    // This has the start of the earliest save of each ring that is read so far.
    let mut starts = FxHashMap::default();
    let mut repeated = FxHashSet::default();
    for (excerpt, path) in saves {
        if starts.get(&excerpt.recorder).is_some_and(|&start| start < excerpt.end()) {
            repeated.insert(path);
        } else {
            starts.insert(excerpt.recorder, excerpt.start());
        }
    }
    repeated
}

/// If `path` is named like an XPlane file, returns the names that JAX gives its exports to JSON.
fn xla_exports(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let Some(host) = name.strip_suffix(".xplane.pb") else { return Vec::new() };
    let stems = [format!("{host}.trace.json"), "perfetto_trace.json".to_owned()];
    let names = stems.into_iter().flat_map(|stem| [format!("{stem}.gz"), stem]);
    names.map(|name| path.with_file_name(name)).collect()
}

/// Returns the independent groups in the order of their first files, and then the last group.
fn group(entries: &[Entry]) -> (Vec<Vec<usize>>, Vec<usize>) {
    // This is a union-find. Each entry points to an earlier one of its group, or to itself.
    let mut parents = Vec::from_iter(0..entries.len());
    let mut first_with_key = FxHashMap::default();
    let mut last_group = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let keys = keys_of(entry);
        if keys.is_empty() {
            last_group.push(index);
        }
        for key in keys {
            let other = *first_with_key.entry(key).or_insert(index);
            let [one, other] = [index, other].map(|index| find_root(&mut parents, index));
            parents[one.max(other)] = one.min(other);
        }
    }
    let mut groups = vec![Vec::new(); entries.len()];
    for index in (0..entries.len()).filter(|index| last_group.binary_search(index).is_err()) {
        groups[find_root(&mut parents, index)].push(index);
    }
    groups.retain(|group| !group.is_empty());
    (groups, last_group)
}

fn find_root(parents: &mut [usize], mut index: usize) -> usize {
    while parents[index] != index {
        parents[index] = parents[parents[index]];
        index = parents[index];
    }
    index
}

/// Returns no keys for a file that could be related to any other.
fn keys_of(entry: &Entry) -> Vec<GroupKey<'_>> {
    let identity = &entry.identity;
    let mut keys = Vec::from_iter(identity.gpu_uuids.iter().copied().map(GroupKey::Gpu));
    match (identity.rank, &identity.host) {
        // Files with a rank do not identify their GPUs, so the ranks of a host need not be
        // together.
        (Some(rank), _) => keys.push(GroupKey::Rank(rank)),
        (None, Some(host)) => keys.push(GroupKey::Host(host)),
        (None, None) => {}
    }
    // A Perfetto trace is never a window of another file, and is a copy only of the same bytes.
    if let (FileKind::Perfetto { .. }, Some(hash)) = (&entry.kind, entry.head_hash) {
        keys.push(GroupKey::Head(hash));
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::decode::Header;
    use crate::read::import::FileIdentity;
    use crate::read::source::Source;

    fn entry(name: &str, kind: FileKind, identity: FileIdentity) -> Entry {
        let source = Source::in_memory(name.into(), Vec::new());
        let head_hash = name.bytes().next().map(u64::from);
        Entry { source, is_named: false, kind, identity, head_hash }
    }

    fn json(name: &str, rank: Option<u32>, host: Option<&str>) -> Entry {
        let identity = FileIdentity { rank, host: host.map(str::to_owned), gpu_uuids: Vec::new() };
        entry(name, FileKind::JsonTrace, identity)
    }

    /// Traces whose names begin with the same letter have the same head.
    fn perfetto(name: &str, host: Option<&str>, gpus: &[u8]) -> Entry {
        let is_from_convert = name.ends_with("converted");
        let kind = FileKind::Perfetto {
            header: Header::default(),
            has_recordings: true,
            is_from_convert,
            is_of_earlier_release: false,
        };
        let gpu_uuids = gpus.iter().map(|&gpu| [gpu; 16]).collect();
        entry(name, kind, FileIdentity { rank: None, host: host.map(str::to_owned), gpu_uuids })
    }

    /// Returns the names in each group, with `|` between the groups and `>` before the last.
    fn plan(entries: Vec<Entry>) -> String {
        let plan = Plan::new(Catalog { entries, ..Catalog::default() });
        let names = |group: &Vec<usize>| {
            Vec::from_iter(group.iter().map(|&index| plan.entries[index].path().to_string_lossy()))
                .join(" ")
        };
        let groups = Vec::from_iter(plan.independent_groups.iter().map(names)).join(" | ");
        format!("{groups} > {}", names(&plan.last_group))
    }

    #[test]
    fn the_windows_of_a_rank_are_together_and_the_ranks_of_a_host_are_apart() {
        let files =
            [("a", 0), ("b", 1), ("c", 0)].map(|(name, rank)| json(name, Some(rank), Some("host")));
        assert_eq!(plan(files.into()), "a c | b > ");
    }

    #[test]
    fn recordings_are_together_if_a_chain_of_hosts_and_gpus_joins_them() {
        let files = vec![
            perfetto("a", Some("one"), &[1]),
            perfetto("b", Some("two"), &[2]),
            perfetto("c", Some("three"), &[3]),
            perfetto("d", Some("one"), &[3]),
            perfetto("e", None, &[]),
            perfetto("e2", None, &[]),
        ];
        assert_eq!(plan(files), "a c d | b | e e2 > ");
    }

    #[test]
    fn files_that_do_not_say_where_they_are_from_come_last() {
        let files = vec![
            json("merged", None, None),
            json("a", Some(0), None),
            json("b", None, Some("host")),
        ];
        assert_eq!(plan(files), "a | b > merged");
    }

    #[test]
    fn what_was_made_from_other_inputs_is_left_out() {
        let names =
            ["x/vm.xplane.pb", "x/vm.trace.json.gz", "x/perfetto_trace.json.gz", "y/vm.trace.json"];
        assert_eq!(
            plan(names.map(|name| json(name, None, None)).into()),
            " > x/vm.xplane.pb y/vm.trace.json"
        );
        let converted =
            || vec![perfetto("a.converted", None, &[]), perfetto("b.converted", None, &[])];
        assert_eq!(plan(converted()), "a.converted | b.converted > ");
        assert_eq!(plan(converted().into_iter().chain([json("c", None, None)]).collect()), " > c");
    }
}
