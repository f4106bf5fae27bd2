//! Reads the list of events into a document's slices, instants, counters and arrows.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::flows::{self, LaunchFlows};
use crate::read::import::document::model::{Document, EventKind, FileEvent, FlowEnd, TrackIndex};
use crate::read::import::document::store::{Scalar, Store, TextId};
use crate::read::import::json::keys::{KeyCache, KeyPosition};
use crate::read::import::json::numbers;
use crate::read::import::json::scanner::{JsonToken, ScanError, ScanResult, Scanner, TokenKind};
use crate::read::import::limits::MAX_ARGS;

/// Builds a document from one event after the other.
pub struct EventReader {
    pub document: Document,
    pub store: Store,
    /// These are the indexes of the slices that have begun and not ended, the innermost last.
    open_slices: FxHashMap<SliceKey, Vec<usize>>,
    launch_flows: LaunchFlows,
    /// The names of rows wait here, so that a row that has only a name makes no track.
    process_names: FxHashMap<TextId, TextId>,
    process_labels: FxHashMap<TextId, TextId>,
    thread_names: FxHashMap<(TextId, TextId), TextId>,
    member_keys: KeyCache<MemberKey>,
    arg_keys: KeyCache<TextId>,
    /// These hold the args of the current event, and keep their memory for the next.
    arg_tokens: Vec<(TextId, JsonToken)>,
    args: Vec<(TextId, Scalar)>,
}

/// The members of one event, before any of them is interpreted.
#[derive(Default)]
struct EventMembers {
    phase: Option<JsonToken>,
    name: Option<JsonToken>,
    category: Option<JsonToken>,
    pid: Option<JsonToken>,
    tid: Option<JsonToken>,
    start: Option<JsonToken>,
    duration: Option<JsonToken>,
    id: Option<JsonToken>,
    /// This is the id of an arrow that starts or ends at this very event.
    bind_id: Option<JsonToken>,
}

/// What the key of one of an event's members means.
#[derive(Clone, Copy)]
enum MemberKey {
    Phase,
    Name,
    Category,
    Pid,
    Tid,
    Start,
    Duration,
    Id,
    BindId(TextId),
    Args(TextId),
    Ignored,
    Other(TextId),
}

impl MemberKey {
    fn of(key: &[u8], store: &mut Store) -> Self {
        match key {
            b"ph" => Self::Phase,
            b"name" => Self::Name,
            b"cat" => Self::Category,
            b"pid" => Self::Pid,
            b"tid" => Self::Tid,
            b"ts" => Self::Start,
            b"dur" => Self::Duration,
            b"id" | b"id2" => Self::Id,
            b"bind_id" => Self::BindId(store.intern(key)),
            b"args" => Self::Args(store.intern(key)),
            // What an arrow binds to and how far an instant reaches follow from where they lie.
            b"bp" | b"s" => Self::Ignored,
            _ => Self::Other(store.intern(key)),
        }
    }
}

/// What pairs the end of a slice with its beginning.
#[derive(PartialEq, Eq, Hash)]
enum SliceKey {
    Nested(TrackIndex),
    Async { category: TextId, id: TextId },
}

impl EventReader {
    pub fn new(store: Store) -> Self {
        Self {
            document: Document::default(),
            store,
            open_slices: FxHashMap::default(),
            launch_flows: LaunchFlows::default(),
            process_names: FxHashMap::default(),
            process_labels: FxHashMap::default(),
            thread_names: FxHashMap::default(),
            member_keys: KeyCache::default(),
            arg_keys: KeyCache::default(),
            arg_tokens: Vec::new(),
            args: Vec::new(),
        }
    }

    /// Reads one event. Members that the format does not define become args.
    #[inline]
    pub fn read_event(&mut self, scanner: &mut Scanner<'_>) -> ScanResult<()> {
        if scanner.peek()? != b'{' {
            return Err(scanner.unexpected("an event"));
        }
        let at = scanner.at;
        scanner.at += 1;
        let (mut members, mut position) = (EventMembers::default(), KeyPosition::Start);
        self.arg_tokens.clear();
        while let Some(key) = self
            .member_keys
            .next_key(scanner, &mut position, |key| MemberKey::of(key, &mut self.store))?
        {
            if matches!(key, MemberKey::Args(_)) && scanner.peek()? == b'{' {
                self.read_args(scanner)?;
                continue;
            }
            let value = scanner.value()?;
            match key {
                MemberKey::Phase => members.phase = Some(value),
                MemberKey::Name => members.name = Some(value),
                MemberKey::Category => members.category = Some(value),
                MemberKey::Pid => members.pid = Some(value),
                MemberKey::Tid => members.tid = Some(value),
                MemberKey::Start => members.start = Some(value),
                MemberKey::Duration => members.duration = Some(value),
                MemberKey::Id => members.id = Some(value),
                MemberKey::BindId(name) => {
                    members.bind_id = Some(value);
                    self.add_arg_token(name, value);
                }
                MemberKey::Args(name) | MemberKey::Other(name) => self.add_arg_token(name, value),
                MemberKey::Ignored => {}
            }
        }
        self.add_event(scanner, &members).map_err(|cause| ScanError::Invalid(at, cause.into()))
    }

    fn read_args(&mut self, scanner: &mut Scanner<'_>) -> ScanResult<()> {
        scanner.at += 1;
        let mut position = KeyPosition::Start;
        while let Some(name) =
            self.arg_keys.next_key(scanner, &mut position, |key| self.store.intern(key))?
        {
            self.add_arg_token(name, scanner.value()?);
        }
        Ok(())
    }

    #[inline]
    fn add_arg_token(&mut self, name: TextId, value: JsonToken) {
        // One arg past the limit is kept, so that the store notices and warns.
        if self.arg_tokens.len() <= MAX_ARGS {
            self.arg_tokens.push((name, value));
        }
    }

    #[inline]
    fn add_event(
        &mut self,
        scanner: &Scanner<'_>,
        members: &EventMembers,
    ) -> Result<(), &'static str> {
        let text =
            |token: Option<JsonToken>| token.map(|token| scanner.text(token)).unwrap_or_default();
        let phase = match *text(members.phase) {
            [phase] => phase,
            // Some writers end their list with an empty object.
            [] if members.name.is_none() && members.start.is_none() => return Ok(()),
            _ => return Err("this event has no phase (`ph`) of one letter"),
        };
        let pid = self.store.intern(numbers::without_decimal_zero(&text(members.pid)));
        let tid = self.store.intern(numbers::without_decimal_zero(&text(members.tid)));
        if phase == b'M' {
            self.add_row_name(scanner, &text(members.name), pid, tid);
            return Ok(());
        }
        let time = |token| numbers::nanos_from_micros(text(token).trim_ascii());
        let start = time(members.start)
            .ok_or("this event's time (`ts`) is missing or not a number of microseconds")?;
        let duration = match members.duration {
            None => 0,
            Some(token) if token.kind == TokenKind::Word && *scanner.text(token) == *b"null" => 0,
            token => time(token)
                .ok_or("this event's duration (`dur`) is not a number of microseconds")?,
        };
        let track = self.document.add_track(pid, tid);
        let (category, id) = (text(members.category), text(members.id));
        let is_flow = matches!(phase, b's' | b't' | b'f');
        if is_flow && self.launch_flows.hold(&category, &id, phase == b's', start, track) {
            return Ok(());
        }

        self.args.clear();
        for &(name, value) in &self.arg_tokens {
            self.args.push((name, self.store.scalar(scanner, value)));
        }
        let name = members.name.map(|token| name_at(scanner, token)).unwrap_or_default();
        let event = FileEvent {
            category: self.store.intern(&category),
            args: self.store.add_args(&self.args),
            // Profilers write a duration of -1 for what had not ended.
            ..FileEvent::slice(
                self.store.intern(name),
                track,
                start,
                duration.max(0).cast_unsigned(),
            )
        };
        match phase {
            b'X' => {
                if members.bind_id.is_some() {
                    let is_end = self.store.arg(event.args, "flow_in") == Some(Scalar::Bool(true));
                    self.add_flow_end(
                        &event,
                        flows::arrow_id(b"", &text(members.bind_id)),
                        !is_end,
                    );
                }
                self.document.events.push(event);
            }
            b'B' => self.begin_slice(event, SliceKey::Nested(track)),
            b'E' => self.end_slice(event, SliceKey::Nested(track)),
            b'b' | b'e' => {
                let key = SliceKey::Async { category: event.category, id: self.store.intern(id) };
                if phase == b'b' {
                    self.begin_slice(event, key)
                } else {
                    self.end_slice(event, key)
                }
            }
            _ if is_flow => {
                self.add_flow_end(&event, flows::arrow_id(&category, &id), phase == b's')
            }
            b'C' => self.document.events.push(FileEvent { kind: EventKind::Counter, ..event }),
            _ => self.document.events.push(FileEvent { kind: EventKind::Instant, ..event }),
        }
        Ok(())
    }

    fn add_flow_end(&mut self, event: &FileEvent, id: u64, is_start: bool) {
        let &FileEvent { start: time, name, category, track, args, .. } = event;
        let events_before = self.document.events.len() as u32;
        let end = FlowEnd { id, is_start, time, name, category, track, args, events_before };
        self.document.flow_ends.push(end);
    }

    fn begin_slice(&mut self, event: FileEvent, key: SliceKey) {
        self.open_slices.entry(key).or_default().push(self.document.events.len());
        self.document.events.push(event);
    }

    /// The slice gets the args of both its ends. An end with no beginning becomes an instant.
    fn end_slice(&mut self, end: FileEvent, key: SliceKey) {
        let Some(index) = self.open_slices.get_mut(&key).and_then(Vec::pop) else {
            return self.document.events.push(FileEvent { kind: EventKind::Instant, ..end });
        };
        let slice = &mut self.document.events[index];
        self.args.splice(..0, self.store.args(slice.args));
        slice.args = self.store.add_args(&self.args);
        slice.duration = end.start.saturating_sub(slice.start).max(0).cast_unsigned();
    }

    /// Other kinds of metadata event only say in what order Chrome's viewer should list its rows.
    fn add_row_name(&mut self, scanner: &Scanner<'_>, kind: &[u8], pid: TextId, tid: TextId) {
        let Some(&(_, token)) = self.arg_tokens.first() else { return };
        let Scalar::Text(value) = self.store.scalar(scanner, token) else { return };
        match kind {
            b"process_name" => self.process_names.insert(pid, value),
            b"process_labels" => self.process_labels.insert(pid, value),
            b"thread_name" => self.thread_names.insert((pid, tid), value),
            _ => None,
        };
    }

    /// Names the rows, and makes the slices that never ended last until the end of the trace.
    pub fn finish(self) -> (Document, Store, LaunchFlows) {
        let mut document = self.document;
        let end = document.events.iter().map(FileEvent::end).max().unwrap_or(0);
        for index in self.open_slices.into_values().flatten() {
            let slice = &mut document.events[index];
            slice.duration = end.abs_diff(slice.start);
        }
        for (pid, name) in self.process_names {
            let group = document.add_group(pid);
            document.group_mut(group).name = Some(name);
        }
        for (pid, group) in &mut document.groups {
            group.label = self.process_labels.get(pid).copied();
        }
        for (ids, track) in &mut document.tracks {
            track.name = self.thread_names.get(ids).copied();
        }
        (document, self.store, self.launch_flows)
    }
}

/// Returns an event's name. PyTorch has written Windows paths without escaping them, so a name
/// that looks like such a path is taken as it stands. Otherwise `\train.py` would start with a tab.
#[inline]
fn name_at<'a>(scanner: &Scanner<'a>, token: JsonToken) -> Cow<'a, [u8]> {
    if token.kind == TokenKind::Escaped {
        let raw = scanner.text(JsonToken { kind: TokenKind::Plain, ..token });
        let has = |part: &[u8]| memchr::memmem::find(&raw, part).is_some();
        // These appear only if the writer does escape, or if the path is not from Windows.
        let is_escaped = || has(br"\u") || has(br"\\") || has(br#"\""#) || has(b"/");
        if has(b".py(") && !is_escaped() {
            return raw;
        }
    }
    scanner.text(token)
}
