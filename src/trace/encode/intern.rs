//! Strings that a sequence sends once and then refers to by number.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

use super::limits::{MAX_NAME_BYTES, MAX_TEXT_BYTES, cut_to};
use super::wire::FieldWriter;
use crate::trace::proto::field::{event_name, interned_data};

/// The tables whose entries are an iid in field 1 and a string in field 2.
#[derive(Clone, Copy)]
pub enum StringTable {
    Category,
    EventName,
    AnnotationName,
    Text,
    ComputeArgName,
    FunctionName,
    SourcePath,
}

impl StringTable {
    const FIELDS: [u32; 7] = [
        interned_data::EVENT_CATEGORIES,
        interned_data::EVENT_NAMES,
        interned_data::DEBUG_ANNOTATION_NAMES,
        interned_data::DEBUG_ANNOTATION_STRING_VALUES,
        interned_data::COMPUTE_ARG_NAMES,
        interned_data::FUNCTION_NAMES,
        interned_data::SOURCE_PATHS,
    ];
}

/// One interned string.
struct InternedString {
    iid: u64,
    /// Where its string is in `texts`.
    text: Range<usize>,
}

/// The strings that a sequence has interned since its last fresh start. Clearing keeps the memory,
/// so interning the same strings again allocates nothing.
#[derive(Default)]
pub struct Interner {
    tables: [HashTable<InternedString>; StringTable::FIELDS.len()],
    texts: Vec<u8>,
    /// Fields of an `InternedData` that the next packet has to carry.
    pending: Vec<u8>,
    /// An estimate of the memory that the sequence's state takes, here and in the caches that
    /// depend on it.
    footprint: usize,
}

impl Interner {
    const ENTRY_OVERHEAD: usize = 64;
    /// Once a packet interns this much, its further strings are cut short, so that no record can
    /// make a packet that is too large to read.
    const FULL_PACKET_BYTES: usize = 16 << 20;
    const TEXT_BYTES_IN_FULL_PACKET: usize = 256;

    /// Returns the iid of `text`, and has the next packet define it if it is new.
    #[inline]
    pub fn iid(&mut self, table: StringTable, text: &str) -> u64 {
        let is_match = |entry: &InternedString| self.texts[entry.text.clone()] == *text.as_bytes();
        match self.tables[table as usize].find(hash(text.as_bytes()), is_match) {
            Some(entry) => entry.iid,
            None => self.insert(table, text),
        }
    }

    #[cold]
    fn insert(&mut self, table: StringTable, text: &str) -> u64 {
        let entries = &mut self.tables[table as usize];
        let iid = entries.len() as u64 + 1;
        let start = self.texts.len();
        self.texts.extend_from_slice(text.as_bytes());
        let entry = InternedString { iid, text: start..self.texts.len() };
        let hash_of = |entry: &InternedString| hash(&self.texts[entry.text.clone()]);
        entries.insert_unique(hash_of(&entry), entry, hash_of);

        let max_bytes = match table {
            _ if self.pending.len() > Self::FULL_PACKET_BYTES => Self::TEXT_BYTES_IN_FULL_PACKET,
            StringTable::Text => MAX_TEXT_BYTES,
            _ => MAX_NAME_BYTES,
        };
        let written = cut_to(text, max_bytes);
        self.footprint += text.len() - written.len();
        self.define(StringTable::FIELDS[table as usize], |entry| {
            entry.varint(event_name::IID, iid);
            entry.bytes(event_name::NAME, written.as_bytes());
        });
        iid
    }

    /// Adds an entry to a table whose iids the caller keeps.
    pub fn define(&mut self, table: u32, entry: impl FnOnce(&mut FieldWriter<'_>)) {
        let before = self.pending.len();
        FieldWriter(&mut self.pending).nested(table, entry);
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
    pub fn write_pending(&mut self, packet: &mut FieldWriter<'_>, field: u32) {
        if !self.pending.is_empty() {
            packet.bytes(field, &self.pending);
            self.pending.clear();
        }
    }

    pub fn clear(&mut self) {
        self.tables.iter_mut().for_each(HashTable::clear);
        self.texts.clear();
        self.pending.clear();
        self.footprint = 0;
    }
}

#[inline]
fn hash(text: &[u8]) -> u64 {
    FxBuildHasher.hash_one(text)
}
