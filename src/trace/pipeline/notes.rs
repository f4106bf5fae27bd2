//! What gpufetto itself says in a trace: notices, losses and final counts.
//!
//! Notes are placed so that they neither list an idle process nor make a file's timeline longer.

use super::Pipeline;
use crate::trace::activity::{Arg, Count, Nanos, Notice, Place, Process, category, notes};
use crate::trace::correlate::Item;
use crate::trace::sink::{Medium, Sink};

const MAX_SUMMARY_WARNINGS: usize = 16;

/// The notices that have yet to be written, and what has been said about losses so far.
#[derive(Default)]
pub struct NoteState {
    /// Notices wait here for the first record, and while the sink is full.
    waiting: Vec<Notice>,
    pub first_warnings: Vec<String>,
    pub counters_missing: Option<String>,
    /// How many lost records the latest note on losses reported.
    losses_marked: u64,
    keeps_process_name: bool,
    /// Where the records ended when the process's name was last restated.
    named_until: Option<Nanos>,
}

impl NoteState {
    pub fn add(&mut self, notice: &Notice) {
        match notice {
            Notice::Warning(text) | Notice::Gap(text)
                if self.first_warnings.len() < MAX_SUMMARY_WARNINGS =>
            {
                self.first_warnings.push(text.clone());
            }
            Notice::Info(text) if text.starts_with(notes::COUNTERS_MISSING) => {
                self.counters_missing = Some(text.clone());
            }
            _ => {}
        }
        self.waiting.push(notice.clone());
    }
}

impl<S: Sink> Pipeline<S> {
    /// Makes our name for the process win over the system's. This is for a trace in which the
    /// system names processes too, and knows them by the same pids.
    pub fn keep_process_name(&mut self) {
        self.notes.keeps_process_name = true;
    }

    /// Returns whether there has been no record, no loss and no warning.
    pub fn is_uneventful(&self) -> bool {
        self.output.records_end.is_none()
            && self.counts().lost() == 0
            && self.notes.waiting.iter().all(|notice| matches!(notice, Notice::Info(_)))
    }

    /// Writes an instant of gpufetto's own. Returns whether the sink took it.
    fn mark(&mut self, place: &Place, time: Nanos, name: &str, args: Vec<Arg>) -> bool {
        let (category, args) = (Some(category::NOTE), &args.into());
        self.output.encoder.annotate(Item::Mark { place, time, name, category, args })
    }

    /// Writes a note that another trace had.
    pub(super) fn repeat_note(&mut self, note: Item<'_>) {
        if let Item::Mark { name: notes::LOST | notes::LOST_IN_ALL, .. } = note {
            self.output.encoder.note_loss();
        }
        self.output.encoder.annotate(note);
    }

    pub(super) fn write_due_notes(&mut self, now: Nanos) {
        // Notes are held until the first record, except in a ring, which may be read at any moment.
        let is_urgent = self.sink().medium() == Medium::Ring && !self.is_uneventful();
        if is_urgent || self.output.records_end.is_some() {
            self.write_notes(now);
        }
        if self.notes.named_until != self.output.records_end {
            self.restate_process_name(now);
        }
    }

    /// Writes the first warnings again, for a segment that may be read without those before it.
    pub(super) fn restate_warnings(&mut self, now: Nanos) {
        for warning in self.notes.first_warnings.clone() {
            self.note(now, &warning, vec![Arg::new("severity", "warning")]);
        }
    }

    pub(super) fn write_last_notes(&mut self, now: Nanos) {
        self.write_notes(now);
        let counts = self.counts();
        self.note(now, notes::ENDED, count_args(counts.iter()));
        self.restate_process_name(now);
    }

    fn write_notes(&mut self, now: Nanos) {
        for notice in std::mem::take(&mut self.notes.waiting) {
            let (severity, text) = match &notice {
                Notice::Info(text) => ("info", text),
                Notice::Warning(text) | Notice::Gap(text) => ("warning", text),
            };
            if !self.note(now, text, vec![Arg::new("severity", severity)]) {
                self.notes.waiting.push(notice);
            }
        }
        let counts = self.counts();
        if counts.lost() > self.notes.losses_marked {
            self.output.encoder.note_loss();
            if self.note(now, notes::LOST, count_args(counts.losses())) {
                self.notes.losses_marked = counts.lost();
            }
        }
    }

    fn note(&mut self, now: Nanos, name: &str, mut args: Vec<Arg>) -> bool {
        match (self.output.records_end, self.sink().medium()) {
            (Some(until), Medium::File) => self.mark(&Place::Notes, now.min(until), name, args),
            // Readers of a long session discard what is stamped far in the past.
            (Some(_), Medium::Ring) => self.mark(&Place::Notes, now, name, args),
            (None, _) => {
                let Process { name: process, pid, .. } = self.output.encoder.process();
                args.push(Arg::new("process", &*format!("{process} {pid}")));
                self.mark(&Place::SharedNotes, now, name, args)
            }
        }
    }

    fn restate_process_name(&mut self, now: Nanos) {
        self.notes.named_until = self.output.records_end;
        if self.notes.keeps_process_name && self.output.records_end.is_some() {
            self.output.encoder.restate_process_name(now);
        }
    }
}

fn count_args(counts: impl Iterator<Item = (Count, u64)>) -> Vec<Arg> {
    counts.map(|(count, value)| Arg::new(count.name(), value)).collect()
}
