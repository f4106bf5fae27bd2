//! Strings that a sequence sends once and then refers to by number.

use rustc_hash::FxHashMap;

use super::wire::Fields;
use crate::proto::field::{event_name, interned_data};

/// The tables whose entries are an iid in field 1 and a string in field 2.
#[derive(Clone, Copy)]
pub enum Table {
    Category,
    EventName,
    AnnotationName,
    Text,
    ComputeArgName,
}

impl Table {
    const FIELDS: [u32; 5] = [
        interned_data::EVENT_CATEGORIES,
        interned_data::EVENT_NAMES,
        interned_data::DEBUG_ANNOTATION_NAMES,
        interned_data::DEBUG_ANNOTATION_STRING_VALUES,
        interned_data::COMPUTE_ARG_NAMES,
    ];
}

#[derive(Default)]
pub struct Interner {
    tables: [FxHashMap<Box<str>, u64>; Table::FIELDS.len()],
    /// Fields of an `InternedData` that the next packet has to carry.
    pending: Vec<u8>,
    /// Roughly the memory that goes with the sequence's state, here and in caches of it.
    footprint: usize,
}

impl Interner {
    const ENTRY_OVERHEAD: usize = 64;

    #[inline]
    pub fn iid(&mut self, table: Table, text: &str) -> u64 {
        match self.tables[table as usize].get(text) {
            Some(&iid) => iid,
            None => self.insert(table, text),
        }
    }

    #[cold]
    fn insert(&mut self, table: Table, text: &str) -> u64 {
        let entries = &mut self.tables[table as usize];
        let iid = entries.len() as u64 + 1;
        entries.insert(text.into(), iid);
        self.define(Table::FIELDS[table as usize], |entry| {
            entry.varint(event_name::IID, iid);
            entry.bytes(event_name::NAME, text.as_bytes());
        });
        iid
    }

    /// Adds an entry to a table whose iids the caller keeps.
    pub fn define(&mut self, table: u32, entry: impl FnOnce(&mut Fields<'_>)) {
        let before = self.pending.len();
        Fields(&mut self.pending).nested(table, entry);
        self.charge(self.pending.len() - before);
    }

    /// Accounts for a cache entry that lives until the state is cleared.
    pub fn charge(&mut self, bytes: usize) {
        self.footprint += bytes + Self::ENTRY_OVERHEAD;
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    #[inline]
    pub fn write_pending(&mut self, packet: &mut Fields<'_>, field: u32) {
        if !self.pending.is_empty() {
            packet.bytes(field, &self.pending);
            self.pending.clear();
        }
    }

    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(FxHashMap::clear);
        self.pending.clear();
        self.footprint = 0;
    }
}
