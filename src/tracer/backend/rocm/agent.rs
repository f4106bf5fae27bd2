//! Reads the description of an AMD GPU from a `rocprofiler_agent_v0_t`. The SDK calls each CPU and
//! GPU an agent.

use crate::trace::activity::{Api, Device, DeviceId, PciAddress, name_from_bytes};
use crate::tracer::backend::record::{Malformed, RecordBytes};

// These are the offsets of the fields that we read.
const ID: usize = 8;
const TYPE: usize = 16;
const WAVEFRONT: usize = 64;
const COMPUTE_UNITS: usize = 72;
const LOCATION: usize = 108;
const DOMAIN: usize = 112;
const ARCHITECTURE: usize = 248;
const PRODUCT: usize = 264;
/// The struct ends before this field in older releases.
const UUID: usize = 296;
const TYPE_GPU: u32 = 2;

/// A GPU, and the handle by which the SDK's records refer to it.
#[derive(Clone)]
pub struct Agent {
    pub handle: u64,
    pub device: Device,
}

impl Agent {
    /// The size of the struct that we tell the SDK to expect. It refuses a size above its own.
    pub const BYTES_READ: usize = PRODUCT + 8;

    /// Returns `None` if the agent is a CPU. `string` reads the text at an address in the struct.
    pub fn read<'a>(
        agent: RecordBytes,
        ordinal: u32,
        string: impl Fn(u64) -> &'a [u8],
    ) -> Result<Option<Self>, Malformed> {
        if agent.u32(TYPE)? != TYPE_GPU {
            return Ok(None);
        }
        let text = |offset| Ok(name_from_bytes(string(agent.u64(offset)?)).to_string());
        let properties = [
            ("compute_units", agent.u32(COMPUTE_UNITS)?),
            ("wavefront_size", agent.u32(WAVEFRONT)?),
        ];
        let device = Device {
            architecture: Some(text(ARCHITECTURE)?),
            uuid: agent.array(UUID).ok(),
            pci: Some(PciAddress::from_location(agent.u32(DOMAIN)?, agent.u32(LOCATION)?)),
            properties: properties.map(|(key, value)| (key.to_owned(), value.to_string())).into(),
            ..Device::new(DeviceId { api: Api::Hip, ordinal }, text(PRODUCT)?, "AMD")
        };
        Ok(Some(Self { handle: agent.u64(ID)?, device }))
    }
}
