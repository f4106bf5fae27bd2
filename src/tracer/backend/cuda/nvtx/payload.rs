//! Reads the payloads of NVTX's payload extension, by their schemas.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use super::schema::{self, Field, Kind, Number, Schema};
use crate::os::library::string_at;
use crate::trace::activity::{Arg, Name, Value, name_from_bytes};
use crate::tracer::backend::record::Record;
use crate::tracer::intake::{Domain, Payload};

/// `nvtxPayloadData_t`.
#[repr(C)]
pub struct Data {
    schema: u64,
    size: usize,
    bytes: *const u8,
}

/// The payloads that the program is passing to the NVTX call that we are in.
#[derive(Clone, Copy, Default)]
pub struct Payloads<'a> {
    domain: Domain,
    list: &'a [Data],
}

pub struct Structured<'a> {
    pub id: u64,
    schema: Arc<Schema>,
    bytes: &'a [u8],
}

impl<'a> Payloads<'a> {
    /// # Safety
    /// `first` is null, or points to `count` payloads that live for `'a`. Each holds what its
    /// schema says, so its strings are terminated and its handles are ones that we returned.
    pub unsafe fn new(domain: Domain, first: *const Data, count: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { domain, list: unsafe { schema::items(first, count) } }
    }

    /// Those whose schema was registered.
    pub fn iter(self) -> impl Iterator<Item = Structured<'a>> {
        self.list.iter().filter(|data| !data.bytes.is_null()).filter_map(move |data| {
            let schema = schema::find(self.domain, data.schema)?;
            // The program may leave it to us to work the size out.
            let size = if isize::try_from(data.size).is_ok() { data.size } else { schema.size };
            // SAFETY: the promise of `new`.
            let bytes = unsafe { slice::from_raw_parts(data.bytes, size) };
            Some(Structured { id: data.schema, schema, bytes })
        })
    }

    pub fn fields(self) -> Payload {
        let mut args = Vec::new();
        for payload in self.iter() {
            let fields = payload.schema.fields.iter().filter(|field| !field.is_message);
            args.extend(fields.filter_map(|field| {
                Some(Arg { name: field.name.clone(), value: payload.read(field)? })
            }));
        }
        if args.is_empty() { Payload::None } else { Payload::Fields(args.into()) }
    }

    /// For a range or a mark that has nothing but its payloads.
    pub fn message(self) -> Name {
        let stated = self.iter().find_map(|payload| {
            match payload.read(payload.schema.fields.iter().find(|field| field.is_message)?)? {
                Value::Text(text) => Some(text),
                _ => None,
            }
        });
        stated.or_else(|| Some(self.iter().next()?.schema.name.clone())).unwrap_or_default()
    }
}

impl Structured<'_> {
    /// The bytes from the field of this name on.
    pub fn field(&self, name: &str) -> Option<Record<'_>> {
        let field = self.schema.fields.iter().find(|field| *field.name == *name)?;
        self.bytes.get(field.offset..).map(Record)
    }

    /// None if it lies beyond the payload's end, or is of a kind that we do not read.
    fn read(&self, field: &Field) -> Option<Value> {
        let bytes = self.bytes.get(field.offset..)?;
        let address = || Record(bytes).u64(0).ok();
        Some(match field.kind {
            Kind::Number(number) => read_number(bytes, number)?,
            Kind::Array(number, len) => {
                let items = bytes.get(..len * number.size())?.chunks(number.size());
                let items = items.filter_map(|item| match read_number(item, number)? {
                    Value::Int(value) => Some(value.to_string()),
                    Value::Uint(value) => Some(value.to_string()),
                    Value::Float(value) => Some(value.to_string()),
                    _ => None,
                });
                format!("[{}]", Vec::from_iter(items).join(", ")).into()
            }
            Kind::Enumeration(size, ref names) => {
                let value = read_bits(bytes, size)?;
                names.iter().find(|it| it.0 == value).map_or(value.into(), |it| it.1.clone().into())
            }
            Kind::Text(len) => {
                name_from_bytes(bytes[..len.min(bytes.len())].split(|&byte| byte == 0).next()?)
                    .into()
            }
            // SAFETY: the schema says that this is the address of a string.
            Kind::TextPointer => name_from_bytes(unsafe { string_at(address()?) }).into(),
            Kind::RegisteredText => {
                let handle = std::ptr::with_exposed_provenance::<Name>(address()? as usize);
                // SAFETY: the schema says that this is a handle that we gave.
                unsafe { handle.as_ref() }?.clone().into()
            }
            Kind::Unreadable => return None,
        })
    }
}

fn read_number(bytes: &[u8], number: Number) -> Option<Value> {
    let bits = read_bits(bytes, number.size())?;
    Some(match number {
        Number::Unsigned(_) => bits.into(),
        Number::Signed(size) => {
            let unused = 64 - 8 * size;
            ((bits << unused).cast_signed() >> unused).into()
        }
        Number::Float(4) => f64::from(f32::from_bits(bits as u32)).into(),
        Number::Float(_) => f64::from_bits(bits).into(),
    })
}

fn read_bits(bytes: &[u8], size: usize) -> Option<u64> {
    let mut word = [0; 8];
    word.get_mut(..size)?.copy_from_slice(bytes.get(..size)?);
    Some(u64::from_le_bytes(word))
}
