//! Caches the part of a packet that is the same for many records, which is called their shape.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::intern::Interner;
use super::wire::FieldWriter;
use crate::trace::activity::{DeviceId, Name, Queue, SharedArgs, StreamId, Work, WorkKind};

/// A record whose shape is known by the addresses of its parts, so that long contents are not
/// hashed.
pub trait Shaped {
    type Shape: Hash + Eq;
    /// A value that keeps those parts alive, so that their addresses are not used for something
    /// else.
    type Hold;

    fn shape(&self) -> Self::Shape;
    fn hold(&self) -> Self::Hold;
}

/// All that work has in common with other work launched the same way.
#[derive(PartialEq, Eq)]
pub struct WorkShape {
    name: usize,
    args: Option<usize>,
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
        (self.stream.number ^ u64::from(self.graph.unwrap_or_default()) << 32).hash(state);
    }
}

impl Shaped for Work {
    type Shape = WorkShape;
    type Hold = (Name, Option<SharedArgs>);

    #[inline]
    fn shape(&self) -> WorkShape {
        WorkShape {
            name: Arc::as_ptr(&self.name).addr(),
            args: self.args.shared.as_ref().map(Shaped::shape),
            kind: self.kind,
            device: self.device,
            stream: self.stream,
            queue: self.queue,
            graph: self.graph.map(|node| node.graph),
        }
    }

    fn hold(&self) -> Self::Hold {
        (self.name.clone(), self.args.shared.clone())
    }
}

impl Shaped for SharedArgs {
    type Shape = usize;
    type Hold = Self;

    #[inline]
    fn shape(&self) -> usize {
        Arc::as_ptr(self).addr()
    }

    fn hold(&self) -> Self {
        self.clone()
    }
}

/// The encoded fields of each shape. They refer to interned data, so they are cleared with it.
pub struct ShapeCache<T: Shaped> {
    places: FxHashMap<T::Shape, Range<usize>>,
    fields: Vec<u8>,
    holds: Vec<T::Hold>,
}

impl<T: Shaped> Default for ShapeCache<T> {
    fn default() -> Self {
        Self { places: FxHashMap::default(), fields: Vec::new(), holds: Vec::new() }
    }
}

impl<T: Shaped> ShapeCache<T> {
    /// A hold keeps its record's args alive, which take about this much.
    const HOLD_FOOTPRINT: usize = 1024;

    #[inline]
    pub fn get_or_encode(
        &mut self,
        record: &T,
        interner: &mut Interner,
        encode: impl FnOnce(&mut FieldWriter<'_>, &mut Interner),
    ) -> &[u8] {
        let place = match self.places.get(&record.shape()) {
            Some(place) => place.clone(),
            None => self.insert(record, interner, encode),
        };
        &self.fields[place]
    }

    #[cold]
    fn insert(
        &mut self,
        record: &T,
        interner: &mut Interner,
        encode: impl FnOnce(&mut FieldWriter<'_>, &mut Interner),
    ) -> Range<usize> {
        let start = self.fields.len();
        encode(&mut FieldWriter(&mut self.fields), interner);
        let place = start..self.fields.len();
        interner.charge(place.len() + Self::HOLD_FOOTPRINT);
        self.places.insert(record.shape(), place.clone());
        self.holds.push(record.hold());
        place
    }

    pub fn clear(&mut self) {
        self.places.clear();
        self.fields.clear();
        self.holds.clear();
    }
}
