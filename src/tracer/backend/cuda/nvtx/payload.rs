//! Reads the payloads of NVTX's payload extension, by their schemas.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;

use super::schema::{self, FieldType, NumberType, PayloadField, PayloadSchema};
use crate::os::library::string_at;
use crate::trace::activity::{Arg, Name, Value, name_from_bytes};
use crate::tracer::backend::record::RecordBytes;
use crate::tracer::intake::{Domain, Payload};

/// `nvtxPayloadData_t`.
#[repr(C)]
pub struct PayloadData {
    schema: u64,
    size: usize,
    bytes: *const u8,
}

/// The payloads that the program is passing to the NVTX call that we are in.
#[derive(Clone, Copy, Default)]
pub struct Payloads<'a> {
    domain: Domain,
    list: &'a [PayloadData],
}

/// One payload, with the schema that says how to read its bytes.
pub struct StructuredPayload<'a> {
    pub id: u64,
    schema: Arc<PayloadSchema>,
    bytes: &'a [u8],
}

impl<'a> Payloads<'a> {
    /// # Safety
    /// `first` is null, or points to `count` payloads that live for `'a`. Each holds what its
    /// schema says, so its strings are terminated and its handles are ones that we returned.
    pub unsafe fn new(domain: Domain, first: *const PayloadData, count: usize) -> Self {
        // SAFETY: `first` is null, or points to `count` payloads that live for `'a`.
        Self { domain, list: unsafe { schema::items(first, count) } }
    }

    /// Iterates over the payloads whose schema was registered.
    pub fn iter(self) -> impl Iterator<Item = StructuredPayload<'a>> {
        self.list.iter().filter(|data| !data.bytes.is_null()).filter_map(move |data| {
            let schema = schema::find(self.domain, data.schema)?;
            // The program may pass `SIZE_MAX`, which leaves it to us to work the size out from the
            // schema.
            let size = if isize::try_from(data.size).is_ok() { data.size } else { schema.size };
            // SAFETY: `new` requires each payload to live for `'a`, and to have its stated size or
            // else its schema's.
            let bytes = unsafe { slice::from_raw_parts(data.bytes, size) };
            Some(StructuredPayload { id: data.schema, schema, bytes })
        })
    }

    /// Returns the payloads' fields as args, except for a field that names the range or the mark.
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

    /// Returns the name for a range or a mark that has nothing but payloads. It is the first field
    /// that is marked as the message, or else the name of the first schema.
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

impl StructuredPayload<'_> {
    /// Returns the payload's bytes from the start of the field called `name`.
    pub fn field(&self, name: &str) -> Option<RecordBytes<'_>> {
        let field = self.schema.fields.iter().find(|field| *field.name == *name)?;
        self.bytes.get(field.offset..).map(RecordBytes)
    }

    /// Returns the value of `field`, or `None` if it lies beyond the payload's end or has a type
    /// that we do not read.
    fn read(&self, field: &PayloadField) -> Option<Value> {
        let bytes = self.bytes.get(field.offset..)?;
        let address = || RecordBytes(bytes).u64(0).ok();
        Some(match field.kind {
            FieldType::Number(number) => read_number(bytes, number)?,
            FieldType::Array(number, len) => {
                let items = bytes.get(..len * number.size())?.chunks(number.size());
                let items = items.filter_map(|item| match read_number(item, number)? {
                    Value::Int(value) => Some(value.to_string()),
                    Value::Uint(value) => Some(value.to_string()),
                    Value::Float(value) => Some(value.to_string()),
                    _ => None,
                });
                format!("[{}]", Vec::from_iter(items).join(", ")).into()
            }
            FieldType::Enumeration(size, ref names) => {
                let value = read_bits(bytes, size)?;
                match names.iter().find(|(number, _)| *number == value) {
                    Some((_, name)) => name.clone().into(),
                    None => value.into(),
                }
            }
            FieldType::Text(len) => {
                name_from_bytes(bytes[..len.min(bytes.len())].split(|&byte| byte == 0).next()?)
                    .into()
            }
            // SAFETY: the schema says that this is the address of a string, and `Payloads::new`
            // requires the payload to match its schema.
            FieldType::TextPointer => name_from_bytes(unsafe { string_at(address()?) }).into(),
            FieldType::RegisteredText => {
                let handle = std::ptr::with_exposed_provenance::<Name>(address()? as usize);
                // SAFETY: the schema says that this is a registered string. Its handle is null or
                // the address of a name that we never free.
                unsafe { handle.as_ref() }?.clone().into()
            }
            FieldType::Unreadable => return None,
        })
    }
}

fn read_number(bytes: &[u8], number: NumberType) -> Option<Value> {
    let bits = read_bits(bytes, number.size())?;
    Some(match number {
        NumberType::Unsigned(_) => bits.into(),
        NumberType::Signed(size) => {
            let unused = 64 - 8 * size;
            ((bits << unused).cast_signed() >> unused).into()
        }
        NumberType::Float(4) => f64::from(f32::from_bits(bits as u32)).into(),
        NumberType::Float(_) => f64::from_bits(bits).into(),
    })
}

fn read_bits(bytes: &[u8], size: usize) -> Option<u64> {
    let mut word = [0; 8];
    word.get_mut(..size)?.copy_from_slice(bytes.get(..size)?);
    Some(u64::from_le_bytes(word))
}
