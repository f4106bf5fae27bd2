//! GPUs, and what identifies them beyond one process.

use std::fmt;

use super::DeviceId;

/// The description of one GPU. That is whatever a program runs kernels on: a whole card, a MIG
/// instance, an AMD partition or an Intel tile.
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

    pub fn identity(&self) -> GpuIdentity {
        GpuIdentity::new(self.uuid, self.pci)
    }

    /// Returns whether this is one instance of an NVIDIA card that is split with MIG. CUDA names
    /// such a GPU as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb".
    pub fn is_mig_instance(&self) -> bool {
        self.name.contains(" MIG ")
    }

    /// Returns the GPU's highest clock rate, if the vendor reports it.
    pub fn rated_hertz(&self) -> Option<f64> {
        let (_, kilohertz) = self.properties.iter().find(|(key, _)| key == "clock_khz")?;
        Some(f64::from(kilohertz.parse::<u32>().ok()?) * 1e3)
    }
}

/// What tells one GPU from another. Neither half is enough alone. MIG instances and Intel's tiles
/// share their card's address, and AMD's partitions may share their card's UUID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GpuIdentity {
    uuid: Option<[u8; 16]>,
    pci: Option<PciAddress>,
}

impl GpuIdentity {
    /// A UUID of zeros counts as none, since AMD's SDK gives one to every GPU that has no serial
    /// number.
    pub fn new(uuid: Option<[u8; 16]>, pci: Option<PciAddress>) -> Self {
        Self { uuid: if uuid == Some([0; 16]) { None } else { uuid }, pci }
    }

    pub fn uuid(self) -> Option<[u8; 16]> {
        self.uuid
    }

    /// Returns whether no GPU of another machine can have this identity. Where Intel's driver finds
    /// no serial number, it makes a UUID of its vendor id, the model and the address.
    pub fn is_globally_unique(self) -> bool {
        !matches!(self.uuid, None | Some([0x86, 0x80, .., 0, 0, 0, 0, _]))
    }

    /// Returns whether the two are known to be different GPUs.
    pub fn contradicts(self, other: Self) -> bool {
        self.uuid.zip(other.uuid).is_some_and(|(one, other)| one != other)
            || self.pci.zip(other.pci).is_some_and(|(one, other)| one != other)
    }

    /// Returns which tile of its card an Intel GPU is, or `None` if it is the whole card. Intel's
    /// driver ends each UUID with four zeros and the tile's index plus one (`Device::getUuid` in
    /// compute-runtime).
    pub fn intel_tile(self) -> Option<u32> {
        let [.., 0, 0, 0, 0, last] = self.uuid? else { return None };
        u32::from(last).checked_sub(1)
    }
}

/// Where a card sits on the PCI bus. A machine's cards are numbered in this order.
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

    /// Unpacks the bus, device and function from what AMD calls a location id. A partition has its
    /// index in place of the function, although the bus has no such function.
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
