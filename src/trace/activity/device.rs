//! GPUs, and what identifies them beyond one process.

use std::fmt;

use super::DeviceId;

/// The description of one GPU.
#[derive(Clone, Debug)]
pub struct Device {
    pub id: DeviceId,
    /// The GPU's number in the whole trace. Unlike the ordinal, it is the same in every process.
    pub machine_index: u32,
    /// The number that the process has for the GPU. It is the ordinal, unless the id was read from
    /// a trace.
    pub process_index: u32,
    /// The GPU's model, which is empty if the source does not say.
    pub name: String,
    pub vendor: String,
    pub architecture: Option<String>,
    pub uuid: Option<[u8; 16]>,
    pub pci: Option<PciAddress>,
    pub properties: Vec<(String, String)>,
}

impl Device {
    /// Returns a GPU that is known only by name. Its ordinal stands in for its other numbers.
    pub fn new(id: DeviceId, name: String, vendor: &str) -> Self {
        Self {
            id,
            machine_index: id.ordinal,
            process_index: id.ordinal,
            name,
            vendor: vendor.to_owned(),
            architecture: None,
            uuid: None,
            pci: None,
            properties: Vec::new(),
        }
    }

    /// Returns the GPU's highest clock rate, if the vendor reports it.
    pub fn rated_hertz(&self) -> Option<f64> {
        let (_, kilohertz) = self.properties.iter().find(|(key, _)| key == "clock_khz")?;
        Some(f64::from(kilohertz.parse::<u32>().ok()?) * 1e3)
    }
}

/// Where a GPU sits on the PCI bus. A machine's GPUs are numbered in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Reads `domain:bus:device.function`, in hexadecimal of any width.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
        let domain = parts.next()??;
        let mut byte = || u8::try_from(parts.next()??).ok();
        Some(Self { domain, bus: byte()?, device: byte()?, function: byte()? })
    }

    /// Unpacks the bus, device and function from what AMD calls a location id.
    pub fn from_location(domain: u32, location: u32) -> Self {
        let [slot, bus, ..] = location.to_le_bytes();
        Self { domain, bus, device: slot >> 3, function: slot & 7 }
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}
