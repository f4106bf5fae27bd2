//! An AMD GPU, from `rocprofiler_agent_v0_t`.

use crate::trace::activity::{Api, Device, DeviceId, PciAddress, name_from_bytes};
use crate::tracer::backend::record::{Malformed, Record};

const ID: usize = 8;
const TYPE: usize = 16;
const WAVEFRONT: usize = 64;
const COMPUTE_UNITS: usize = 72;
const LOCATION: usize = 108;
const DOMAIN: usize = 112;
const ARCHITECTURE: usize = 248;
const PRODUCT: usize = 264;
/// Only where the struct is long enough.
const UUID: usize = 296;
const TYPE_GPU: u32 = 2;

#[derive(Clone)]
pub struct Agent {
    pub handle: u64,
    pub device: Device,
}

impl Agent {
    /// What the SDK is told that we expect. It refuses more than it has.
    pub const BYTES_READ: usize = PRODUCT + 8;

    /// None for a CPU.
    pub fn read<'a>(
        agent: Record,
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
