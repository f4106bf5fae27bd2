//! The part of a packet that is the same for many records, encoded once.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::intern::Interner;
use super::wire::Fields;
use crate::activity::{Arg, ByAddress, DeviceId, Queue, StreamId, Work, WorkKind};

/// All that work has in common with other work launched the same way.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape {
    name: ByAddress<str>,
    args: Option<ByAddress<[Arg]>>,
    kind: WorkKind,
    device: DeviceId,
    stream: StreamId,
    queue: Queue,
    graph: Option<u32>,
}

impl Shape {
    #[inline]
    pub fn of(work: &Work) -> Self {
        Self {
            name: ByAddress(work.name.clone()),
            args: work.args.shared.clone().map(ByAddress),
            kind: work.kind,
            device: work.device,
            stream: work.stream,
            queue: work.queue,
            graph: work.graph.map(|node| node.graph),
        }
    }
}

/// Encoded fields by key. They refer to interned data, so they are cleared with it.
pub struct Encoded<K>(FxHashMap<K, Box<[u8]>>);

impl<K> Default for Encoded<K> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq> Encoded<K> {
    /// The keys keep their records' args alive, which take about this much.
    const KEY_FOOTPRINT: usize = 1024;

    #[inline]
    pub fn get_or_encode(
        &mut self,
        key: K,
        interner: &mut Interner,
        encode: impl FnOnce(&mut Fields<'_>, &mut Interner),
    ) -> &[u8] {
        self.0.entry(key).or_insert_with(|| {
            let mut bytes = Vec::new();
            encode(&mut Fields(&mut bytes), interner);
            interner.charge(bytes.len() + Self::KEY_FOOTPRINT);
            bytes.into()
        })
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}
