//! The verdict on a job's stacks, and the stacks themselves, as plain text.

use std::collections::BTreeMap;

use gpufetto::command_line::reading::{
    Diagnosis, ProcessListing, SequenceListing, StackGroup, ThreadListing,
};
use gpufetto::command_line::text;

/// A longer stack loses its middle.
const MAX_FRAMES: usize = 40;
/// This many of a process's communicators are shown, and this many of the latest calls of each.
const MAX_COMMUNICATORS: usize = 6;
const MAX_CALLS: usize = 3;

/// Returns the verdict, followed by the stacks of the first `top` groups.
pub fn diagnosis_text(diagnosis: &Diagnosis, top: usize) -> String {
    format!("{}\n{}", verdict_text(diagnosis), stacks_text(diagnosis, top))
}

pub fn verdict_text(diagnosis: &Diagnosis) -> String {
    let advice = diagnosis.advice.map(|advice| format!("Try: {advice}"));
    diagnosis.statements.iter().cloned().chain(advice).map(|line| line + "\n").collect()
}

pub fn stacks_text(diagnosis: &Diagnosis, top: usize) -> String {
    let (shown, rest) = diagnosis.groups.split_at(diagnosis.groups.len().min(top));
    let mut paragraphs = Vec::from_iter(shown.iter().map(|group| group_text(group, diagnosis)));
    if !rest.is_empty() {
        let groups = text::count(rest.len() as f64, "more group", "more groups");
        paragraphs.push(format!("--top shows the stacks of {groups} of processes.\n"));
    }
    paragraphs.join("\n")
}

/// The first process of a group stands for all of them.
fn group_text(group: &StackGroup, diagnosis: &Diagnosis) -> String {
    let process = &diagnosis.processes[group.processes[0]];
    let (name, title) = (text::name(&process.name), &group.title);
    let host = process.host.as_deref().map(|host| format!(" on {}", text::name(host)));
    let place = format!("pid {}{}", process.pid, host.unwrap_or_default());
    let mut lines = vec![match group.processes.len() {
        1 if process.is_launcher => format!("{title}, which only launches the others: {name}"),
        1 if process.rank.is_none() => format!("{title}: {name}"),
        1 => format!("{title}: {name}, {place}"),
        _ => format!("{title}, all like {name}, {place}"),
    }];
    if let Some(why) = &process.why_no_answer {
        lines.push(format!("  It gave no stacks: {}.", text::printable(why)));
    }
    if let Some(why) = &process.why_no_stacks {
        lines.push(format!("  There are no Python stacks: {}.", text::printable(why)));
    }
    lines.extend(threads_text(process));
    lines.extend(process.communicators.iter().take(MAX_COMMUNICATORS).map(sequence_text));
    for launch in &process.unfinished_launches {
        let line = launch.source.as_ref().map(|line| format!(" at {}", line.in_words()));
        lines.push(format!(
            "  Thread {} called {}{} {} ago, and its work is not known to have finished.",
            launch.tid,
            text::name(&launch.call),
            line.unwrap_or_default(),
            text::nanos(launch.age_ns)
        ));
    }
    lines.join("\n") + "\n"
}

/// Threads that have the same stack and state are shown once.
fn threads_text(process: &ProcessListing) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<&ThreadListing>>::new();
    for thread in &process.threads {
        let key = (!thread.is_main, thread.stack.is_empty(), &thread.stack, state_text(thread));
        alike.entry(key).or_default().push(thread);
    }
    let mut lines = Vec::new();
    for ((.., stack, state), threads) in alike {
        lines.push(format!("  {}: {state}", name_of(&threads)));
        let frames = stack.iter().map(|frame| format!("      {}", frame.in_words()));
        let mut frames = Vec::from_iter(frames);
        if frames.len() > MAX_FRAMES {
            let middle = MAX_FRAMES / 2..frames.len() - MAX_FRAMES / 2;
            frames.splice(
                middle.clone(),
                [format!("      … and {} more, which --json has", middle.len())],
            );
        }
        lines.extend(frames);
    }
    lines
}

fn name_of(threads: &[&ThreadListing]) -> String {
    let mut names = Vec::from_iter(threads.iter().map(|thread| text::name(&thread.name)));
    names.sort();
    names.dedup();
    match threads {
        [thread] if thread.is_main => format!("Main thread {}", thread.tid),
        [thread] => format!("Thread {} ({})", thread.tid, names[0]),
        _ => format!("{} threads ({})", threads.len(), text::list(&names)),
    }
}

fn state_text(thread: &ThreadListing) -> String {
    let mut words = match thread.state {
        Some("io") => "waiting for I/O".to_owned(),
        state => state.unwrap_or("in an unknown state").to_owned(),
    };
    if let Some(call) = &thread.system_call {
        words += &format!(" in {}", text::name(call));
    }
    if let Some(file) = &thread.file {
        words += &format!(" on {}", text::file(&**file));
    }
    let flags = [
        (thread.is_in_gpu_driver, ", in the GPU's driver"),
        (thread.holds_gil, ", holding the GIL"),
        (thread.waits_for_gil, ", waiting for the GIL"),
        (thread.has_moved, ", and has moved"),
    ];
    words.extend(flags.into_iter().filter(|&(is_set, _)| is_set).map(|(_, words)| words));
    words
}

fn sequence_text(sequence: &SequenceListing) -> String {
    let place = sequence.group_rank.zip(sequence.group_size);
    let place = place.map(|(rank, size)| format!(", as rank {rank} of {size}")).unwrap_or_default();
    let (entered, is_one) = (text::thousands(sequence.entered), sequence.entered == 1);
    let calls = match sequence.peer {
        Some(peer) => format!("{} with rank {peer}", if is_one { "message" } else { "messages" }),
        None => (if is_one { "collective" } else { "collectives" }).to_owned(),
    };
    let mut text =
        format!("  Communicator {}{place}: {entered} {calls} entered", sequence.communicator);
    for call in sequence.latest.iter().rev().take(MAX_CALLS) {
        text += &format!(
            "\n      {} {} of {}, {} ago",
            call.collective.replace('_', "-"),
            text::thousands(call.sequence),
            text::size(call.bytes),
            text::nanos(call.age_ns)
        );
    }
    text
}
