//! The words of a verdict. They say what was seen, and for how long, and guess at nothing.

use std::collections::BTreeSet;

use super::activity::{Activity, ActivityKind, source_of};
use super::collectives::{Mismatch, PendingCall};
use super::names::ProcessNames;
use super::waits::Wait;
use super::watched_process::WatchedProcess;
use crate::analysis::tables::call_tree::SourceLine;
use crate::text;
use crate::trace::activity::Operation;
use crate::trace::activity::snapshot::{EnteredCall, ThreadSnapshot};

/// A sentence names at most this many places or forms of a call.
const MAX_LISTED: usize = 3;

/// Makes sentences about groups of processes, which are given by their indexes. The first process
/// of a group stands for all of them, and no group is empty.
pub struct Sentences<'a> {
    processes: &'a [WatchedProcess],
    activities: &'a [Activity<'a>],
    names: ProcessNames<'a>,
}

impl<'a> Sentences<'a> {
    pub fn new(processes: &'a [WatchedProcess], activities: &'a [Activity<'a>]) -> Self {
        Self { processes, activities, names: ProcessNames::new(processes) }
    }

    /// Names `group` at the start of a sentence.
    pub fn subject(&self, group: &BTreeSet<usize>) -> String {
        text::capitalized(&self.names.of(group)) + &self.names.whereabouts(group)
    }

    pub fn mismatch(&self, mismatch: &Mismatch) -> String {
        let variants = mismatch.variants.iter().take(MAX_LISTED);
        let calls = variants.map(|(call, makers)| {
            format!("{} entered {}", self.names.of(makers), call_in_words(call))
        });
        let is_message = mismatch.variants[0].0.operation.is_point_to_point();
        format!(
            "The ranks differ in {} {} of communicator {:#x}: {}.",
            if is_message { "message" } else { "collective" },
            text::thousands(mismatch.number),
            mismatch.communicator,
            Vec::from_iter(calls).join(", but ")
        )
    }

    /// `causes` are the absent processes that wait for no other, grouped by where they are.
    pub fn absence(&self, call: &PendingCall, causes: &[BTreeSet<usize>]) -> String {
        let [wait] = by_number(&call.waiting, ["waits"], ["wait"]);
        let mut text = format!("{} {wait} in {}.", self.subject(&call.waiting), name_of(call));
        let (listed, rest) = causes.split_at(causes.len().min(MAX_LISTED));
        for group in listed {
            let [has] = by_number(group, ["has"], ["have"]);
            let (subject, doing) = (self.subject(group), self.whereabouts(group));
            text += &format!(" {subject} {has} not entered it, and {doing}.");
            text += &self.launch(group);
        }
        let rest = BTreeSet::from_iter(rest.iter().flatten().copied());
        if !rest.is_empty() {
            let [has] = by_number(&rest, ["has"], ["have"]);
            text += &format!(" Nor {has} {}.", self.names.of(&rest));
        }
        text + &format!(" The wait has lasted at least {}.", text::nanos(call.age))
    }

    pub fn deadlock(&self, calls: &[PendingCall]) -> String {
        let waits = calls.iter().map(|call| {
            let [wait] = by_number(&call.waiting, ["waits"], ["wait"]);
            let [has] = by_number(&call.absent, ["has"], ["have"]);
            format!(
                " {} {wait} in {} of communicator {:#x}, which {} {has} not entered.",
                self.subject(&call.waiting),
                name_of(call),
                call.communicator,
                self.names.of(&call.absent)
            )
        });
        format!("The ranks wait for each other.{}", String::from_iter(waits))
    }

    /// Says where `group` is.
    pub fn place(&self, group: &BTreeSet<usize>) -> String {
        format!("{} {}.", self.subject(group), self.whereabouts(group))
    }

    /// Says all that is known of what `group` does.
    pub fn activity(&self, group: &BTreeSet<usize>) -> String {
        let (process, activity) = self.first_of(group);
        let watch = text::nanos(process.snapshot.time.duration());
        let [is, has, its] = by_number(group, ["is", "has", "its"], ["are", "have", "their"]);
        let place = in_place(activity.source().as_ref());
        let detail = activity.thread.map(wait_in_words).unwrap_or_default();
        let predicate = match activity.kind {
            ActivityKind::WaitsForGpu => {
                format!("{has} waited for the GPU{place} throughout a watch of {watch}")
            }
            ActivityKind::Blocked => {
                format!("{has} been blocked{place} throughout a watch of {watch}{detail}")
            }
            ActivityKind::NoAnswer => {
                let why = process.snapshot.silence.as_deref().unwrap_or("it has no threads left");
                format!("gave no stacks: {}", text::printable(why))
            }
            ActivityKind::Busy => format!(
                "{is} busy{place}, and {has} not been seen anywhere else in {watch}. That is a long \
                 call, or a loop that polls"
            ),
            ActivityKind::Unclear => format!(
                "may be idle or stuck. Throughout a watch of {watch}, {its} main thread has waited{place}{detail}"
            ),
            ActivityKind::Idle => format!("{is} idle, waiting for input{place}"),
            ActivityKind::Running => format!("{is} running"),
        };
        let other = activity.other.map(other_thread_in_words).unwrap_or_default();
        format!("{} {predicate}.{other}{}", self.subject(group), self.launch(group))
    }

    fn first_of(&self, group: &BTreeSet<usize>) -> (&WatchedProcess, &Activity<'a>) {
        let index = group.first().copied().unwrap_or_default();
        (&self.processes[index], &self.activities[index])
    }

    /// Returns a predicate such as "is in `upload` (train.py:19)".
    fn whereabouts(&self, group: &BTreeSet<usize>) -> String {
        let activity = self.first_of(group).1;
        let [is, waits] = by_number(group, ["is", "waits"], ["are", "wait"]);
        let place = in_place(activity.source().as_ref());
        match activity.kind {
            ActivityKind::WaitsForGpu => format!("{waits} for the GPU{place}"),
            ActivityKind::Idle => format!("{waits} for input{place}"),
            ActivityKind::Running if group.len() > 1 || place.is_empty() => format!("{is} running"),
            ActivityKind::Running => format!("is running, just now{place}"),
            ActivityKind::Busy => format!("{is} busy{place}"),
            _ if place.is_empty() => {
                format!("{is} blocked{}", activity.thread.map(wait_in_words).unwrap_or_default())
            }
            _ => format!("{is}{place}"),
        }
    }

    /// Returns a sentence on the oldest launch that may hold a stuck process up, or nothing.
    fn launch(&self, group: &BTreeSet<usize>) -> String {
        let (process, activity) = self.first_of(group);
        let launches = process.snapshot.launches.iter().zip(&process.launch_lines);
        match launches.max_by_key(|(launch, _)| launch.age) {
            Some((launch, line)) if activity.kind <= ActivityKind::Blocked => format!(
                " The oldest launch that is not known to have finished is {}{}, from {} ago.",
                text::name(&launch.call),
                in_place(line.as_ref()),
                text::nanos(launch.age)
            ),
            _ => String::new(),
        }
    }
}

/// Picks the forms of words that agree with `group`.
pub fn by_number<const N: usize>(
    group: &BTreeSet<usize>,
    singular: [&'static str; N],
    plural: [&'static str; N],
) -> [&'static str; N] {
    if group.len() == 1 { singular } else { plural }
}

pub fn operation_in_words(operation: Operation) -> String {
    match operation {
        Operation::Receive => "receive".to_owned(),
        _ => operation.name().replace('_', "-"),
    }
}

fn name_of(call: &PendingCall) -> String {
    let operation = call.operation.map_or_else(|| "call".to_owned(), operation_in_words);
    format!("{operation} {}", text::thousands(call.number))
}

/// The size is exact, since two that differ may round to the same.
fn call_in_words(call: &EnteredCall) -> String {
    let operation = operation_in_words(call.operation);
    let article = if operation.starts_with(['a', 'o']) { "an" } else { "a" };
    let root = call.root.map(|root| format!(" with root {root}")).unwrap_or_default();
    format!("{article} {operation} of {} bytes{root}", text::thousands(call.bytes))
}

/// Returns " in `upload` (train.py:19)", or nothing if the line is not known.
fn in_place(source: Option<&SourceLine>) -> String {
    let Some(SourceLine { file, line, function }) = source else { return String::new() };
    let (function, file) =
        (text::name(function), text::name(file.rsplit('/').next().unwrap_or("")));
    match line {
        0 => format!(" in `{function}`"),
        _ => format!(" in `{function}` ({file}:{line})"),
    }
}

/// Returns words such as ", in read on /data/shard7", or nothing.
fn wait_in_words(thread: &ThreadSnapshot) -> String {
    match (&thread.system_call, &thread.file) {
        _ if thread.waits_for_gil => ", waiting for the GIL".to_owned(),
        (Some(call), Some(file)) => {
            format!(", in the system call {} on {}", text::name(call), text::file(&**file))
        }
        (Some(call), None) => format!(", in the system call {}", text::name(call)),
        (None, _) => String::new(),
    }
}

fn other_thread_in_words(thread: &ThreadSnapshot) -> String {
    let doing = match Wait::of(thread) {
        _ if thread.holds_gil => "holds the GIL",
        Wait::Input => "waits for input",
        _ => "runs",
    };
    format!(" Thread {} {doing}{}.", thread.id.0, in_place(source_of(thread).as_ref()))
}
