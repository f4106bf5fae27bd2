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

/// The most schemas and enumerations that a process can register.
const MAX_DEFINITIONS: usize = 4096;
/// The most items that are read from an enumeration, from an array, or from a schema together with
/// the schemas inside it.
const MAX_ITEMS: usize = 256;
/// NVTX leaves the ids from this one on for the tool to assign.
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

/// `nvtxPayloadSchemaAttr_t`. `present` has a bit for each of the other fields, which says whether
/// the program has set it.
#[repr(C)]
pub struct SchemaAttributes {
    present: u64,
    name: *const c_char,
    kind: u64,
    flags: u64,
    entries: *const SchemaEntry,
    len: usize,
    static_size: usize,
    packing: usize,
    id: u64,
}

/// `nvtxPayloadSchemaEntry_t`.
#[repr(C)]
struct SchemaEntry {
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

/// The layout of a payload. The fields of nested schemas are flattened into its own.
#[derive(Default)]
pub struct PayloadSchema {
    pub name: Name,
    pub fields: Vec<PayloadField>,
    /// The number of bytes up to the end of the last field that has a fixed size.
    pub size: usize,
    alignment: usize,
}

/// One value in a payload.
#[derive(Clone)]
pub struct PayloadField {
    pub name: Name,
    pub offset: usize,
    pub kind: FieldType,
    /// Whether the value is the name of the range or the mark.
    pub is_message: bool,
}

/// The type of a field, which says how to read it.
#[derive(Clone)]
pub enum FieldType {
    Number(NumberType),
    /// An array of this many numbers.
    Array(NumberType, usize),
    /// An integer of this many bytes, with names for its values.
    Enumeration(usize, Arc<[(u64, Name)]>),
    /// A string that lies in the payload itself, in at most this many bytes.
    Text(usize),
    /// The address of a terminated string.
    TextPointer,
    /// The handle of a string that the program has registered.
    RegisteredText,
    Unreadable,
}

/// The type of a number, with its size in bytes.
#[derive(Clone, Copy)]
pub enum NumberType {
    Signed(usize),
    Unsigned(usize),
    Float(usize),
}

/// The registered schemas, by domain and id. Enumerations share those ids, so each is kept as a
/// schema of one field.
type Definitions = FxHashMap<(usize, u64), Arc<PayloadSchema>>;

fn definitions() -> &'static RwLock<Definitions> {
    static DEFINITIONS: PerProcess<RwLock<Definitions>> = PerProcess::empty();
    DEFINITIONS.get_or_init(RwLock::default)
}

fn key(domain: Domain, id: u64) -> (usize, u64) {
    (domain.map_or(0, |name| ptr::from_ref(name).addr()), id)
}

pub fn find(domain: Domain, id: u64) -> Option<Arc<PayloadSchema>> {
    definitions().read().unwrap_or_else(PoisonError::into_inner).get(&key(domain, id)).cloned()
}

/// Stores `schema` under `wanted_id`, or under a new id if that is 0. Returns the id, or 0 if there
/// is no room.
fn define(domain: Domain, wanted_id: u64, schema: PayloadSchema) -> u64 {
    let mut definitions = definitions().write().unwrap_or_else(PoisonError::into_inner);
    if definitions.len() == MAX_DEFINITIONS {
        return 0;
    }
    let id = if wanted_id == 0 { FIRST_OWN_ID + definitions.len() as u64 } else { wanted_id };
    definitions.insert(key(domain, id), Arc::new(schema));
    id
}

/// Registers a schema, and returns its id.
///
/// # Safety
/// Each pointer that `attributes` marks as present is null or valid: `entries` points to `len`
/// entries, and every name is a terminated string.
pub unsafe fn register(domain: Domain, attributes: &SchemaAttributes) -> u64 {
    const STRUCTS: [u64; 2] = [1, 2];
    let has = |bit: u32| attributes.present & 1 << bit != 0;
    let mut schema = PayloadSchema { alignment: 1, ..PayloadSchema::default() };
    // SAFETY: each pointer is read only if it is marked as present, and is then null or valid.
    unsafe {
        schema.name = name_at(if has(1) { attributes.name } else { ptr::null() });
        let is_readable = has(4) && has(5) && STRUCTS.contains(&attributes.kind);
        let entries = items(attributes.entries, if is_readable { attributes.len } else { 0 });
        let packing =
            if has(7) && attributes.packing > 0 { attributes.packing } else { usize::MAX };
        let mut end = Some(0);
        for (index, entry) in entries.iter().enumerate() {
            let mut name = name_at(entry.name);
            if name.is_empty() {
                name = format!("field {index}").into();
            }
            end = schema.add(domain, entry, &name, end, packing);
        }
    }
    define(domain, if has(8) { attributes.id } else { 0 }, schema)
}

/// Registers an enumeration, and returns its id.
///
/// # Safety
/// Each pointer that `attributes` marks as present is null or valid: `entries` points to `len`
/// entries, and every name is a terminated string.
pub unsafe fn register_enumeration(domain: Domain, attributes: &EnumAttributes) -> u64 {
    let has = |bit: u32| attributes.present & 1 << bit != 0;
    let size = if has(4) { attributes.size } else { size_of::<i32>() };
    // SAFETY: the entries are read only if they are marked as present, and they and their names are
    // then null or valid.
    let names = unsafe {
        let entries = items(attributes.entries, if has(2) && has(3) { attributes.len } else { 0 });
        entries.iter().map(|entry| (entry.value, name_at(entry.name))).collect()
    };
    let schema = PayloadSchema::of_one(FieldType::Enumeration(size, names), size, size);
    define(domain, if has(5) { attributes.id } else { 0 }, schema)
}

impl PayloadSchema {
    fn of_one(kind: FieldType, size: usize, alignment: usize) -> Self {
        let field = PayloadField { name: Name::default(), offset: 0, kind, is_message: false };
        Self { name: Name::default(), fields: vec![field], size, alignment }
    }

    /// Adds the fields of `entry`. `end` is the offset at which the previous entry ends, if that is
    /// known. Returns the offset at which this entry ends, if that is known.
    fn add(
        &mut self,
        domain: Domain,
        entry: &SchemaEntry,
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
        self.fields.extend(inner.fields.iter().take(room).map(|field| PayloadField {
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
        if size == 0 {
            return None;
        }
        let end = offset.checked_add(size)?;
        self.size = self.size.max(end);
        self.alignment = self.alignment.max(alignment);
        Some(end)
    }
}

impl SchemaEntry {
    /// Returns the layout of this entry's type. Its size is 0 if the size varies or is not known.
    fn layout(&self, domain: Domain) -> Arc<PayloadSchema> {
        const TEXTS: [u64; 2] = [75, 76];
        const REGISTERED_TEXT: u64 = 80;
        const ADDRESS: usize = size_of::<usize>();
        let (is_text, array) = (TEXTS.contains(&self.kind), self.flags & flag::ARRAY);
        let is_pointer = self.flags & flag::POINTER != 0;
        let is_fixed = array == 0 || array == flag::FIXED_ARRAY;
        let is_terminated = self.len == 0 && (array == 0 || array == flag::TERMINATED_ARRAY);
        let (kind, size, alignment) = match NumberType::of(self.kind) {
            _ if is_pointer && is_text && is_terminated => {
                (FieldType::TextPointer, ADDRESS, ADDRESS)
            }
            _ if is_pointer => (FieldType::Unreadable, ADDRESS, ADDRESS),
            _ if self.flags & flag::OFFSET != 0 => (FieldType::Unreadable, 0, 1),
            Some(number) if array == 0 => (FieldType::Number(number), number.size(), number.size()),
            Some(number) if is_fixed => {
                let size = number.size().saturating_mul(self.len);
                (FieldType::Array(number, self.len.min(MAX_ITEMS)), size, number.size())
            }
            None if is_text && is_fixed && self.len > 0 => (FieldType::Text(self.len), self.len, 1),
            None if is_text && is_terminated && array != 0 => (FieldType::Text(usize::MAX), 0, 1),
            None if array == 0 && self.kind == REGISTERED_TEXT => {
                (FieldType::RegisteredText, ADDRESS, ADDRESS)
            }
            _ => match find(domain, self.kind) {
                Some(schema) if array == 0 => return schema,
                _ => (FieldType::Unreadable, 0, 1),
            },
        };
        Arc::new(PayloadSchema::of_one(kind, size, alignment))
    }
}

impl NumberType {
    /// Returns the type of number that a `NVTX_PAYLOAD_ENTRY_TYPE_*` stands for, if it is a number.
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

/// Returns a C array as a slice, cut to at most [`MAX_ITEMS`].
///
/// # Safety
/// `first` is null, or the start of `len` items that live for `'a`.
pub unsafe fn items<'a, T>(first: *const T, len: usize) -> &'a [T] {
    if first.is_null() || len == 0 {
        return &[];
    }
    // SAFETY: `first` is not null, so it is the start of at least this many items that live for
    // `'a`.
    unsafe { slice::from_raw_parts(first, len.min(MAX_ITEMS)) }
}

/// # Safety
/// `text` is null or a terminated string.
unsafe fn name_at(text: *const c_char) -> Name {
    // SAFETY: `text` is null or a terminated string, which is copied at once.
    name_from_bytes(unsafe { c_bytes(text) })
}
