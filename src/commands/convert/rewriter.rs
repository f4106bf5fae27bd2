//! Encodes the recordings of all inputs into one sink.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::analysis::MissingSourceLines;
use crate::trace::activity::{
    ByAddress, Callsite, CodeAddress, Counts, Fact, Nanos, Process, Stack, Symbols,
};
use crate::trace::correlate::{Anchor, Item, RecordingId, Recordings, WorkLinks};
use crate::trace::encode::{Layout, RowsBy, Style, encode_symbols};
use crate::trace::pipeline::Pipeline;
use crate::trace::sink::{Full, Medium, Sink};

const MAX_SEEN_STACKS: usize = 64 << 10;

/// Gives each recording a pipeline of its own, as a live session has.
pub struct Rewriter<'a, S> {
    sink: SharedSink<'a, S>,
    /// Where these two are `None`, one of our own files keeps what it had.
    layout: Option<Layout>,
    rows: Option<RowsBy>,
    open: Vec<Option<Pipeline<SharedSink<'a, S>>>>,
    /// This has the id of each imported process's first recording, by its pid. The other windows of
    /// that process share its tracks.
    first_windows: FxHashMap<u32, u64>,
    /// Whether an input has brought the `track-event` layout with it.
    has_work_on_tracks: bool,
    /// The addresses in the native stacks that were written, and some of those stacks.
    addresses: Symbols,
    seen_stacks: FxHashSet<ByAddress<Callsite>>,
    /// The names of the inputs' addresses, including those that were not written.
    names: Symbols,
    /// Work that does not say its source line gets the one that it has here.
    pub missing_lines: Option<&'a MissingSourceLines>,
    /// This counts what all the recordings that have closed wrote.
    pub counts: Counts,
}

/// A sink that several recordings write to in turn, and that none of them closes.
struct SharedSink<'a, S>(Rc<RefCell<&'a mut S>>);

impl<'a, S: Sink> Rewriter<'a, S> {
    pub fn new(sink: &'a mut S, layout: Option<Layout>, rows: Option<RowsBy>) -> Self {
        let sink = SharedSink(Rc::new(RefCell::new(sink)));
        Self {
            sink,
            layout,
            rows,
            open: Vec::new(),
            first_windows: FxHashMap::default(),
            has_work_on_tracks: false,
            addresses: Symbols::default(),
            seen_stacks: FxHashSet::default(),
            names: Symbols::default(),
            missing_lines: None,
            counts: Counts::default(),
        }
    }

    /// Ends the trace with the names of the native addresses that it has.
    pub fn write_symbols(&mut self) {
        let mut written = Symbols::default();
        for (module, offsets) in self.addresses.modules() {
            for &offset in offsets.keys() {
                let address = CodeAddress { module: module.clone(), offset };
                let frames = self.names.frames(&address).to_vec();
                written.set_frames(address, frames);
            }
        }
        let kept_layout = if self.has_work_on_tracks { Layout::TrackEvent } else { Layout::Gpu };
        // The sink waits for room. If the file has failed, that is reported at the end.
        let write = |packet: &[u8]| _ = self.sink.write(packet, 0);
        encode_symbols(&written, self.layout.unwrap_or(kept_layout), write);
    }

    #[inline]
    fn note_addresses(&mut self, stack: &Stack) {
        if stack.address.is_none() {
            return;
        }
        if self.seen_stacks.len() == MAX_SEEN_STACKS {
            self.seen_stacks.clear();
        }
        if self.seen_stacks.insert(ByAddress(stack.clone())) {
            for address in stack.callsites().filter_map(|site| site.address.as_ref()) {
                self.addresses.add(address);
            }
        }
    }
}

impl<S: Sink> Recordings for Rewriter<'_, S> {
    fn open(&mut self, process: Process) -> RecordingId {
        let style =
            Style { layout: self.layout.unwrap_or_default(), rows: self.rows.unwrap_or_default() };
        let earlier = self.first_windows.get(&process.pid).copied();
        self.open.push(Some(Pipeline::on_tracks(
            SharedSink(self.sink.0.clone()),
            style,
            process,
            earlier,
        )));
        RecordingId(self.open.len() - 1)
    }

    fn learn(&mut self, recording: RecordingId, fact: &Fact) {
        self.has_work_on_tracks |= matches!(fact, Fact::WorkWasOnTracks);
        let is_overruled_by_flag = (matches!(fact, Fact::WorkWasOnTracks) && self.layout.is_some())
            || (matches!(fact, Fact::RowsWereQueues) && self.rows.is_some());
        if !is_overruled_by_flag && let Some(pipeline) = &mut self.open[recording.0] {
            pipeline.learn(fact);
        }
    }

    #[inline]
    fn emit(&mut self, recording: RecordingId, item: Item<'_>) -> Option<Anchor> {
        let item = match (item, self.missing_lines) {
            (Item::Work(work, links), Some(lines)) => {
                let source_line = links.source_line.or_else(|| lines.of(work));
                Item::Work(work, WorkLinks { source_line, ..links })
            }
            (item, _) => item,
        };
        if let Item::MemoryProfile(profile) = item {
            profile.stacks().for_each(|stack| self.note_addresses(stack));
        } else if let Item::Snapshot(snapshot) = item {
            let stacks = snapshot.launches.iter().filter_map(|launch| launch.stack.as_ref());
            stacks.for_each(|stack| self.note_addresses(stack));
        } else if let Some(stack) = item.stack() {
            self.note_addresses(stack);
        }
        self.open[recording.0].as_mut()?.emit(item)
    }

    fn name_addresses(&mut self, symbols: &Symbols) {
        self.names.add_named(symbols);
    }

    fn close(&mut self, recording: RecordingId, ending: Option<(Nanos, &Counts)>) {
        let Some(mut pipeline) = self.open[recording.0].take() else { return };
        pipeline.write_heap_profiles();
        self.counts += &pipeline.counts();
        if let Some((time, counts)) = ending {
            *pipeline.upstream_counts() += counts;
            pipeline.close(time);
            self.first_windows.entry(pipeline.pid()).or_insert(pipeline.id());
        }
    }
}

impl<S: Sink> Sink for SharedSink<'_, S> {
    fn medium(&self) -> Medium {
        self.0.borrow().medium()
    }

    #[inline]
    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        self.0.borrow_mut().write(packets, records)
    }

    #[inline]
    fn is_full(&mut self) -> bool {
        self.0.borrow_mut().is_full()
    }
}
