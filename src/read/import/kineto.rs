//! Reads events in Chrome's trace format, as PyTorch's profiler and others write them.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::document::{Class, Document, FileEvent};
use super::flows::{self, LaunchFlows};
use super::json::{self, Kind, Scan, Scanner, Stop, Token};
use super::store::{Scalar, Text};
use crate::trace::activity::category;

/// The members of one event, before any of them is interpreted.
#[derive(Default)]
struct Members {
    phase: Option<Token>,
    name: Option<Token>,
    category: Option<Token>,
    pid: Option<Token>,
    tid: Option<Token>,
    start: Option<Token>,
    duration: Option<Token>,
    id: Option<Token>,
    /// Of an arrow that starts or ends at this very event.
    bind_id: Option<Token>,
}

/// What pairs a slice's end with its beginning: a track, or a category and an id.
type Pairing = (u32, Text, Text);

#[derive(Default)]
pub struct Reader {
    pub document: Document,
    /// The indexes of the slices that have begun and not ended.
    open: FxHashMap<Pairing, Vec<usize>>,
    launch_flows: LaunchFlows,
    arg_tokens: Vec<(Token, Token)>,
    args: Vec<(Text, Scalar)>,
}

impl Reader {
    #[inline]
    pub fn event(&mut self, scanner: &mut Scanner<'_>) -> Scan<()> {
        if scanner.peek()? != b'{' {
            return Err(scanner.unexpected("an event"));
        }
        let at = scanner.at;
        let mut members = Members::default();
        self.arg_tokens.clear();
        scanner.object(|scanner, key| {
            let member = match &*scanner.text(key) {
                b"ph" => &mut members.phase,
                b"name" => &mut members.name,
                b"cat" => &mut members.category,
                b"pid" => &mut members.pid,
                b"tid" => &mut members.tid,
                b"ts" => &mut members.start,
                b"dur" => &mut members.duration,
                b"id" | b"id2" => &mut members.id,
                b"bind_id" => {
                    let value = *members.bind_id.insert(scanner.value()?);
                    self.arg_tokens.push((key, value));
                    return Ok(());
                }
                b"args" if scanner.peek()? == b'{' => {
                    return scanner.object(|scanner, key| {
                        scanner.value().map(|value| self.arg_tokens.push((key, value)))
                    });
                }
                // How a flow binds and how far an instant reaches follow from where they are.
                b"bp" | b"s" => return scanner.value().map(drop),
                _ => return scanner.value().map(|value| self.arg_tokens.push((key, value))),
            };
            *member = Some(scanner.value()?);
            Ok(())
        })?;
        self.add(scanner, &members).map_err(|cause| Stop::Invalid(at, cause.into()))
    }

    #[inline]
    fn add(&mut self, scanner: &Scanner<'_>, members: &Members) -> Result<(), &'static str> {
        let text =
            |token: Option<Token>| token.map(|token| scanner.text(token)).unwrap_or_default();
        let phase = text(members.phase);
        let category = text(members.category);
        let phase = match *phase {
            [phase] => phase,
            // Some writers end their list with an empty object.
            [] if members.name.is_none() && members.start.is_none() => return Ok(()),
            _ => return Err("this event has no phase (`ph`) of one letter"),
        };
        let strings = &mut self.document.strings;
        self.args.clear();
        for &(key, value) in &self.arg_tokens {
            self.args.push((strings.intern(&scanner.text(key)), strings.scalar(scanner, value)));
        }
        let name = strings.intern(&members.name.map(|it| name_at(scanner, it)).unwrap_or_default());
        // A file that went through a data frame spells its ids as floats.
        let [pid, tid] = [members.pid, members.tid]
            .map(text)
            .map(|id| strings.intern(id.strip_suffix(b".0").unwrap_or(&id)));
        if phase == b'M' {
            self.add_metadata(name, pid, tid);
            return Ok(());
        }
        let time = |token| json::nanos_from_micros(text(token).trim_ascii());
        let start = time(members.start)
            .ok_or("this event's time (`ts`) is missing or not a number of microseconds")?;
        let has_duration = members
            .duration
            .is_some_and(|token| token.kind != Kind::Word || *text(Some(token)) != *b"null");
        let duration = match has_duration {
            true => time(members.duration)
                .ok_or("this event's duration (`dur`) is not a number of microseconds")?,
            false => 0,
        };
        let mut event = FileEvent {
            start,
            // Profilers write -1 for what had not ended.
            duration: duration.max(0).cast_unsigned(),
            name,
            category: strings.intern(&category),
            class: class_of(&category),
            track: self.document.track((pid, tid)),
            args: self.document.store_args(&self.args),
        };
        match phase {
            b'X' => {
                if members.bind_id.is_some() {
                    let starts = self.document.arg(&event, "flow_in") != Some(Scalar::Bool(true));
                    self.document.events.push(FileEvent {
                        class: if starts { Class::FlowStart } else { Class::FlowStep },
                        duration: flows::id(b"", &text(members.bind_id)),
                        ..event
                    });
                }
            }
            b'B' | b'E' => {
                return self.pair(event, (event.track, Text::EMPTY, Text::EMPTY), phase == b'B');
            }
            b'b' | b'e' => {
                let id = self.document.strings.intern(&text(members.id));
                return self.pair(event, (u32::MAX, event.category, id), phase == b'b');
            }
            b's' | b't' | b'f' => {
                event.class = if phase == b's' { Class::FlowStart } else { Class::FlowStep };
                let id = text(members.id);
                if self.launch_flows.hold(&event, &category, &id) {
                    return Ok(());
                }
                event.duration = flows::id(&category, &id);
            }
            b'C' => event.class = Class::Counter,
            _ => event.class = Class::Instant,
        }
        self.document.events.push(event);
        Ok(())
    }

    fn pair(
        &mut self,
        event: FileEvent,
        pairing: Pairing,
        begins: bool,
    ) -> Result<(), &'static str> {
        let events = &mut self.document.events;
        if begins {
            self.open.entry(pairing).or_default().push(events.len());
            events.push(event);
        } else if let Some(index) = self.open.get_mut(&pairing).and_then(Vec::pop) {
            let begun = events[index];
            self.args.splice(..0, self.document.args(&begun));
            let duration = event.start.saturating_sub(begun.start).max(0);
            let args = self.document.store_args(&self.args);
            self.document.events[index] =
                FileEvent { duration: duration.cast_unsigned(), args, ..begun };
        } else {
            events.push(FileEvent { class: Class::Instant, ..event });
        }
        Ok(())
    }

    /// The other kinds only say in what order Chrome's viewer should list its rows.
    fn add_metadata(&mut self, kind: Text, pid: Text, tid: Text) {
        let Some(&(_, Scalar::Text(value))) = self.args.first() else { return };
        let document = &mut self.document;
        match &**document.strings.get(kind) {
            "process_name" => document.process_names.insert(pid, value),
            "process_labels" => document.process_labels.insert(pid, value),
            "thread_name" => document.thread_names.insert((pid, tid), value),
            _ => None,
        };
    }

    /// Slices that never ended last until the end of the trace.
    pub fn finish(mut self) -> Document {
        let events = &mut self.document.events;
        let timed = events.iter().filter(|event| !event.class.is_flow());
        let end = timed.map(FileEvent::end).max().unwrap_or(0);
        for index in self.open.into_values().flatten() {
            events[index].duration = end.abs_diff(events[index].start);
        }
        self.launch_flows.release(&mut self.document);
        self.document
    }
}

/// PyTorch has written Windows paths as they are, so that `\train.py` would start with a tab.
#[inline]
fn name_at<'a>(scanner: &Scanner<'a>, token: Token) -> Cow<'a, [u8]> {
    let text = scanner.text(token);
    let raw = scanner.text(Token { kind: Kind::Plain, ..token });
    let has = |part: &[u8]| memchr::memmem::find(&raw, part).is_some();
    // Only a writer that does escape has these.
    let is_escaped = || has(br"\u") || has(br"\\") || has(br#"\""#) || has(b"/");
    if token.kind == Kind::Escaped && has(b".py(") && !is_escaped() { raw } else { text }
}

#[inline]
fn class_of(category: &[u8]) -> Class {
    match category {
        b"kernel" | b"Kernel" => Class::Kernel,
        b"gpu_memcpy" | b"Memcpy" | b"memcpy" => Class::Copy,
        b"gpu_memset" | b"Memset" | b"memset" => Class::Fill,
        _ if category::is_call(category) => Class::Call,
        b"cuda_sync" => Class::Wait,
        _ => Class::Slice,
    }
}
