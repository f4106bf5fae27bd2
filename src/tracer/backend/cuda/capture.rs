//! Replays, through the real decoder, the raw CUPTI records that `tools/gpu/consumer.cc` saved. The
//! demo and the benchmarks use this to get real records without a GPU.
//!
//! A capture is a list of chunks: a tag byte, a little-endian u32 length, and that many bytes.
//!
//! | tag | content |
//! |---|---|
//! | `V` | u32 CUPTI version |
//! | `N` | u32 domain, u32 callback id, its name |
//! | `D` | u32 ordinal, 16 bytes UUID, u64 memory, 128 u32 attributes, its name |
//! | `S` | u64 address, the string that was there |
//! | `R` | one activity record |

use std::collections::HashMap;

use super::cupti::{Version, domain};
use super::decode::Decoder;
use super::gpu::GpuProperties;
use super::layout::WHOLE_RECORDS;
use crate::trace::activity::{Activity, Fact};
use crate::tracer::backend::record::{Malformed, RecordBytes};
use crate::tracer::backend::registry::FunctionRegistry;
use crate::tracer::backend::{CollectionSettings, HostCalls};

/// These are the offsets of the attributes and of the name in a `D` chunk.
const ATTRIBUTES: usize = 28;
const DEVICE_NAME: usize = ATTRIBUTES + 128 * 4;

/// A parsed file of saved CUPTI records, with a decoder that is set up for them.
pub struct SavedRecords<'a> {
    pub records: Vec<&'a [u8]>,
    gpus: Vec<GpuProperties>,
    strings: HashMap<u64, &'a [u8]>,
    decoder: Decoder,
}

impl<'a> SavedRecords<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, Malformed> {
        let mut version = 0;
        let mut names = HashMap::new();
        let mut strings = HashMap::new();
        let mut gpus = Vec::new();
        let mut records = Vec::new();
        while let Some((&tag, rest)) = bytes.split_first() {
            let len = RecordBytes(rest).u32(0)? as usize;
            let (content, rest) = rest[4..].split_at_checked(len).ok_or(Malformed)?;
            let fields = RecordBytes(content);
            let tail = |from| content.get(from..).ok_or(Malformed);
            match tag {
                b'V' => version = fields.u32(0)?,
                b'N' => _ = names.insert((fields.u32(0)?, fields.u32(4)?), tail(8)?),
                b'S' => _ = strings.insert(fields.u64(0)?, tail(8)?),
                b'R' => records.push(content),
                b'D' => {
                    let attribute = |id| fields.u32(ATTRIBUTES + id as usize * 4).unwrap_or(0);
                    let uuid = Some(fields.array(4)?);
                    let memory = fields.u64(20)?;
                    gpus.push(GpuProperties::new(
                        fields.u32(0)?,
                        tail(DEVICE_NAME)?,
                        uuid,
                        memory,
                        attribute,
                    ));
                }
                _ => return Err(Malformed),
            }
            bytes = rest;
        }
        let registries = domain::API.map(|domain| {
            FunctionRegistry::new(|id| {
                names.get(&(domain, id)).map(|name| String::from_utf8_lossy(name).into())
            })
        });
        let collection =
            CollectionSettings { host_calls: HostCalls::Records, ..CollectionSettings::default() };
        let mut decoder = Decoder::new(Version(version), registries.each_ref(), &collection);
        decoder.set_gpus(gpus.clone());
        Ok(Self { records, gpus, strings, decoder })
    }

    pub fn devices(&self) -> impl Iterator<Item = Activity> {
        self.gpus.iter().map(|gpu| Activity::Fact(Fact::Device(Box::new(gpu.device.clone()))))
    }

    pub fn decode(&mut self, out: &mut Vec<Activity>) -> Result<(), Malformed> {
        let string = |address| self.strings.get(&address).copied().unwrap_or_default();
        let decode = |record: &&[u8]| self.decoder.decode(record, &WHOLE_RECORDS, string, out);
        self.records.iter().try_for_each(decode)
    }
}
