//! Caches the part of a packet that is the same for many records, which is called their shape.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::intern::Interner;
use super::wire::FieldWriter;
use crate::trace::activity::{DeviceId, Name, Queue, SharedArgs, StreamId, Work, WorkKind};

/// What some records have in common. It has the addresses of their parts, so that long contents are
/// not hashed.
pub trait Shape: Hash + Eq {
    type Record<'a>: Copy;
    /// A value that keeps those parts alive, so that their addresses are not used for something
    /// else.
    type Hold;

    fn of(record: Self::Record<'_>) -> Self;
    fn hold(record: Self::Record<'_>) -> Self::Hold;
}

/// A piece of work, and the line that launched it.
pub type WorkFromLine<'a> = (&'a Work, Option<&'a Name>);

/// All that work has in common with other work launched the same way.
#[derive(PartialEq, Eq)]
pub struct WorkShape {
    name: usize,
    args: Option<usize>,
    line: Option<usize>,
    kind: WorkKind,
    device: DeviceId,
    stream: StreamId,
    queue: Queue,
    graph: Option<u32>,
}

impl Hash for WorkShape {
    /// Hashes only some fields. The others seldom differ between shapes that agree in these.
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name ^ self.args.unwrap_or_default().rotate_left(32)).hash(state);
        self.line.unwrap_or_default().hash(state);
        (self.stream.number ^ u64::from(self.graph.unwrap_or_default()) << 32).hash(state);
    }
}

impl Shape for WorkShape {
    type Record<'a> = WorkFromLine<'a>;
    type Hold = (Name, Option<SharedArgs>, Option<Name>);

    #[inline]
    fn of((work, line): WorkFromLine<'_>) -> Self {
        Self {
            name: Arc::as_ptr(&work.name).addr(),
            args: work.args.shared.as_ref().map(|args| Arc::as_ptr(args).addr()),
            line: line.map(|line| Arc::as_ptr(line).addr()),
            kind: work.kind,
            device: work.device,
            stream: work.stream,
            queue: work.queue,
            graph: work.graph.map(|node| node.graph),
        }
    }

    fn hold((work, line): WorkFromLine<'_>) -> Self::Hold {
        (work.name.clone(), work.args.shared.clone(), line.cloned())
    }
}

/// The args that some slices on the host have in common.
#[derive(PartialEq, Eq, Hash)]
pub struct ArgsShape(usize);

impl Shape for ArgsShape {
    type Record<'a> = &'a SharedArgs;
    type Hold = SharedArgs;

    #[inline]
    fn of(args: &SharedArgs) -> Self {
        Self(Arc::as_ptr(args).addr())
    }

    fn hold(args: &SharedArgs) -> SharedArgs {
        args.clone()
    }
}

/// The encoded fields of each shape. They refer to interned data, so they are cleared with it.
pub struct ShapeCache<T: Shape> {
    places: FxHashMap<T, Range<usize>>,
    fields: Vec<u8>,
    holds: Vec<T::Hold>,
}

impl<T: Shape> Default for ShapeCache<T> {
    fn default() -> Self {
        Self { places: FxHashMap::default(), fields: Vec::new(), holds: Vec::new() }
    }
}

impl<T: Shape> ShapeCache<T> {
    /// A hold keeps its record's args alive, which take about this much.
    const HOLD_FOOTPRINT: usize = 1024;

    #[inline]
    pub fn get_or_encode(
        &mut self,
        record: T::Record<'_>,
        interner: &mut Interner,
        encode: impl FnOnce(&mut FieldWriter<'_>, &mut Interner),
    ) -> &[u8] {
        let place = match self.places.get(&T::of(record)) {
            Some(place) => place.clone(),
            None => self.insert(record, interner, encode),
        };
        &self.fields[place]
    }

    #[cold]
    fn insert(
        &mut self,
        record: T::Record<'_>,
        interner: &mut Interner,
        encode: impl FnOnce(&mut FieldWriter<'_>, &mut Interner),
    ) -> Range<usize> {
        let start = self.fields.len();
        encode(&mut FieldWriter(&mut self.fields), interner);
        let place = start..self.fields.len();
        interner.charge(place.len() + Self::HOLD_FOOTPRINT);
        self.places.insert(T::of(record), place.clone());
        self.holds.push(T::hold(record));
        place
    }

    pub fn clear(&mut self) {
        self.places.clear();
        self.fields.clear();
        self.holds.clear();
    }
}
