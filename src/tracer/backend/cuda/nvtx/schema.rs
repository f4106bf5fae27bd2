//! The layouts that programs register for their payloads, through NVTX's payload extension.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::sync::{Arc, PoisonError, RwLock};
use std::{ptr, slice};

use rustc_hash::FxHashMap;

use crate::os::library::c_bytes;
use crate::os::per_process::PerProcess;
use crate::trace::activity::{Name, name_from_bytes};
use crate::tracer::intake::Domain;

const MAX_DEFINITIONS: usize = 4096;
/// In a schema, with those of the schemas inside it, and in an enumeration or an array.
const MAX_ITEMS: usize = 256;
/// Where the ids start that are a tool's to give.
const FIRST_OWN_ID: u64 = 1 << 32;

/// `NVTX_PAYLOAD_ENTRY_FLAG_*`.
mod flag {
    pub const POINTER: u64 = 1 << 1;
    pub const OFFSET: u64 = 3 << 2;
    pub const ARRAY: u64 = 7 << 4;
    pub const FIXED_ARRAY: u64 = 1 << 4;
    pub const TERMINATED_ARRAY: u64 = 2 << 4;
    pub const HIDE: u64 = 1 << 9;
    pub const ROLE: u64 = 3 << 10;
    pub const MESSAGE: u64 = 1 << 10;
}

/// `nvtxPayloadSchemaAttr_t`. `present` has a bit for each of the others that is set.
#[repr(C)]
pub struct SchemaAttributes {
    present: u64,
    name: *const c_char,
    kind: u64,
    flags: u64,
    entries: *const Entry,
    len: usize,
    static_size: usize,
    packing: usize,
    id: u64,
}

/// `nvtxPayloadSchemaEntry_t`.
#[repr(C)]
struct Entry {
    flags: u64,
    kind: u64,
    name: *const c_char,
    description: *const c_char,
    len: usize,
    offset: usize,
    unused: [*const c_void; 2],
}

/// `nvtxPayloadEnumAttr_t`.
#[repr(C)]
pub struct EnumAttributes {
    present: u64,
    name: *const c_char,
    entries: *const Enumerator,
    len: usize,
    size: usize,
    id: u64,
}

/// `nvtxPayloadEnum_t`.
#[repr(C)]
struct Enumerator {
    name: *const c_char,
    value: u64,
    is_flag: i8,
}

#[derive(Default)]
pub struct Schema {
    pub name: Name,
    pub fields: Vec<Field>,
    /// Up to the end of its last field of a fixed size.
    pub size: usize,
    alignment: usize,
}

#[derive(Clone)]
pub struct Field {
    pub name: Name,
    pub offset: usize,
    pub kind: Kind,
    /// Whether it names the range or the mark.
    pub is_message: bool,
}

#[derive(Clone)]
pub enum Kind {
    Number(Number),
    Array(Number, usize),
    Enumeration(usize, Arc<[(u64, Name)]>),
    /// In the payload, in at most this many bytes.
    Text(usize),
    TextPointer,
    RegisteredText,
    Unreadable,
}

/// Each with its size in bytes.
#[derive(Clone, Copy)]
pub enum Number {
    Signed(usize),
    Unsigned(usize),
    Float(usize),
}

/// Schemas and enumerations share their ids. An enumeration is kept as a schema of one field.
type Definitions = FxHashMap<(usize, u64), Arc<Schema>>;

fn definitions() -> &'static RwLock<Definitions> {
    static DEFINITIONS: PerProcess<RwLock<Definitions>> = PerProcess::empty();
    DEFINITIONS.get_or_init(RwLock::default)
}

fn key(domain: Domain, id: u64) -> (usize, u64) {
    (domain.map_or(0, |name| ptr::from_ref(name).addr()), id)
}

pub fn find(domain: Domain, id: u64) -> Option<Arc<Schema>> {
    definitions().read().unwrap_or_else(PoisonError::into_inner).get(&key(domain, id)).cloned()
}

/// Returns the id, or 0 if there is no room.
fn define(domain: Domain, wanted_id: Option<u64>, schema: Schema) -> u64 {
    let mut definitions = definitions().write().unwrap_or_else(PoisonError::into_inner);
    if definitions.len() == MAX_DEFINITIONS {
        return 0;
    }
    let id = wanted_id.filter(|&id| id != 0).unwrap_or(FIRST_OWN_ID + definitions.len() as u64);
    definitions.insert(key(domain, id), Arc::new(schema));
    id
}

/// # Safety
/// The program is passing `attributes` to `nvtxPayloadSchemaRegister`.
pub unsafe fn register(domain: Domain, attributes: &SchemaAttributes) -> u64 {
    const STRUCTS: [u64; 2] = [1, 2];
    let has = |bit: u32| attributes.present & 1 << bit != 0;
    let mut schema = Schema { alignment: 1, ..Schema::default() };
    // SAFETY: the caller's promise, and each of these pointers is read only if it is set.
    unsafe {
        schema.name = name_at(if has(1) { attributes.name } else { ptr::null() });
        let is_readable = has(4) && has(5) && STRUCTS.contains(&attributes.kind);
        let entries = items(attributes.entries, if is_readable { attributes.len } else { 0 });
        let packing = Some(attributes.packing).filter(|&bytes| has(7) && bytes > 0);
        let mut end = Some(0);
        for (index, entry) in entries.iter().enumerate() {
            let name = Some(name_at(entry.name)).filter(|name| !name.is_empty());
            let name = name.unwrap_or_else(|| format!("field {index}").into());
            end = schema.add(domain, entry, &name, end, packing.unwrap_or(usize::MAX));
        }
    }
    define(domain, has(8).then_some(attributes.id), schema)
}

/// # Safety
/// The program is passing `attributes` to `nvtxPayloadEnumRegister`.
pub unsafe fn register_enumeration(domain: Domain, attributes: &EnumAttributes) -> u64 {
    let has = |bit: u32| attributes.present & 1 << bit != 0;
    let size = if has(4) { attributes.size } else { size_of::<i32>() };
    // SAFETY: the caller's promise, and the entries are read only if they are set.
    let names = unsafe {
        let entries = items(attributes.entries, if has(2) && has(3) { attributes.len } else { 0 });
        entries.iter().map(|entry| (entry.value, name_at(entry.name))).collect()
    };
    let schema = Schema::of_one(Kind::Enumeration(size, names), size, size);
    define(domain, has(5).then_some(attributes.id), schema)
}

impl Schema {
    fn of_one(kind: Kind, size: usize, alignment: usize) -> Self {
        let field = Field { name: Name::default(), offset: 0, kind, is_message: false };
        Self { name: Name::default(), fields: vec![field], size, alignment }
    }

    /// `end` is that of the entry before, if it is known. Returns the same for this one.
    fn add(
        &mut self,
        domain: Domain,
        entry: &Entry,
        name: &str,
        end: Option<usize>,
        packing: usize,
    ) -> Option<usize> {
        let inner = entry.layout(domain);
        let alignment = inner.alignment.clamp(1, packing);
        let offset = match entry.offset {
            0 => end?.checked_next_multiple_of(alignment)?,
            stated => stated,
        };
        let room = if entry.flags & flag::HIDE == 0 { MAX_ITEMS - self.fields.len() } else { 0 };
        self.fields.extend(inner.fields.iter().take(room).map(|field| Field {
            name: if field.name.is_empty() {
                name.into()
            } else {
                format!("{name} {}", field.name).into()
            },
            offset: offset.saturating_add(field.offset),
            kind: field.kind.clone(),
            is_message: entry.flags & flag::ROLE == flag::MESSAGE,
        }));
        let size = inner.size.checked_next_multiple_of(inner.alignment.max(1))?;
        let end = offset.checked_add(size).filter(|_| size > 0)?;
        (self.size, self.alignment) = (self.size.max(end), self.alignment.max(alignment));
        Some(end)
    }
}

impl Entry {
    /// Its size is 0 if that varies or is not known.
    fn layout(&self, domain: Domain) -> Arc<Schema> {
        const TEXTS: [u64; 2] = [75, 76];
        const REGISTERED_TEXT: u64 = 80;
        const ADDRESS: usize = size_of::<usize>();
        let (is_text, array) = (TEXTS.contains(&self.kind), self.flags & flag::ARRAY);
        let is_pointer = self.flags & flag::POINTER != 0;
        let is_fixed = array == 0 || array == flag::FIXED_ARRAY;
        let is_terminated = self.len == 0 && (array == 0 || array == flag::TERMINATED_ARRAY);
        let (kind, size, alignment) = match Number::of(self.kind) {
            _ if is_pointer && is_text && is_terminated => (Kind::TextPointer, ADDRESS, ADDRESS),
            _ if is_pointer => (Kind::Unreadable, ADDRESS, ADDRESS),
            _ if self.flags & flag::OFFSET != 0 => (Kind::Unreadable, 0, 1),
            Some(number) if array == 0 => (Kind::Number(number), number.size(), number.size()),
            Some(number) if is_fixed => {
                let size = number.size().saturating_mul(self.len);
                (Kind::Array(number, self.len.min(MAX_ITEMS)), size, number.size())
            }
            None if is_text && is_fixed && self.len > 0 => (Kind::Text(self.len), self.len, 1),
            None if is_text && is_terminated && array != 0 => (Kind::Text(usize::MAX), 0, 1),
            None if array == 0 && self.kind == REGISTERED_TEXT => {
                (Kind::RegisteredText, ADDRESS, ADDRESS)
            }
            _ => match find(domain, self.kind).filter(|_| array == 0) {
                Some(schema) => return schema,
                None => (Kind::Unreadable, 0, 1),
            },
        };
        Arc::new(Schema::of_one(kind, size, alignment))
    }
}

impl Number {
    /// From a `NVTX_PAYLOAD_ENTRY_TYPE_*`.
    fn of(kind: u64) -> Option<Self> {
        Some(match kind {
            1 | 11 => Self::Signed(1),
            3 | 13 => Self::Signed(2),
            5 | 15 => Self::Signed(4),
            7 | 9 | 17 => Self::Signed(8),
            2 | 12 | 32 => Self::Unsigned(1),
            4 | 14 => Self::Unsigned(2),
            6 | 16 | 68 | 69 | 71 | 73 => Self::Unsigned(4),
            8 | 10 | 18 | 22 | 23 | 70 | 72 | 74 => Self::Unsigned(8),
            19 | 43 => Self::Float(4),
            20 | 44 => Self::Float(8),
            _ => return None,
        })
    }

    pub fn size(self) -> usize {
        let (Self::Signed(size) | Self::Unsigned(size) | Self::Float(size)) = self;
        size
    }
}

/// # Safety
/// `first` is null, or the start of `len` items that live for `'a`.
pub unsafe fn items<'a, T>(first: *const T, len: usize) -> &'a [T] {
    if first.is_null() || len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(first, len.min(MAX_ITEMS)) }
}

/// # Safety
/// `text` is null or a terminated string.
unsafe fn name_at(text: *const c_char) -> Name {
    // SAFETY: the caller's promise.
    name_from_bytes(unsafe { c_bytes(text) })
}
