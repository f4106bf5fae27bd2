//! Reads what NVIDIA's kernel driver shows in `/proc`: which card a device file stands for, and
//! which MIG instances a process uses.

use std::fmt::Display;
use std::fs;
use std::ops::Range;

use crate::trace::activity::PciAddress;

/// A card numbers its GPU instances below this, and each of those numbers its compute instances
/// from 0.
const GPU_INSTANCES: u32 = 15;
/// A MIG instance whose ids are unknown gets one of these parts. They lie above those of all the
/// instances that are not split further.
const PARTS_BY_UUID: Range<u32> = GPU_INSTANCES..100;

/// Returns the address of the card behind `/dev/nvidiaN`, where N is `minor`.
pub fn address_of_minor(minor: u32) -> Option<PciAddress> {
    fs::read_dir("/proc/driver/nvidia/gpus").ok()?.flatten().find_map(|gpu| {
        let information = fs::read_to_string(gpu.path().join("information")).ok()?;
        let its_minor = information.lines().find_map(|line| line.strip_prefix("Device Minor:"))?;
        if its_minor.trim().parse() != Ok(minor) {
            return None;
        }
        PciAddress::parse(gpu.file_name().to_str()?)
    })
}

/// Returns which part of its card this process's MIG instance with this UUID is.
///
/// CUDA does not give an instance's ids, and `/proc` does not give its UUID. So the ids are known
/// only if the process uses one instance of the card. Otherwise the UUID picks the part.
pub fn mig_part(card: PciAddress, uuid: Option<[u8; 16]>) -> u32 {
    if let [only] = mig_parts_in_use("self", card)[..] {
        return only;
    }
    let offset = u128::from_be_bytes(uuid.unwrap_or_default()) % PARTS_BY_UUID.len() as u128;
    PARTS_BY_UUID.start + offset as u32
}

/// Returns the MIG instances of `card` that the process with this folder in `/proc` uses, as parts
/// of the card. A GPU instance's part is its id, unless it is split into compute instances.
///
/// For as long as a process uses an instance, the driver keeps that instance's capability open in
/// it (`nv_cap_validate_and_dup_fd` in the open kernel modules).
pub fn mig_parts_in_use(process: impl Display, card: PciAddress) -> Vec<u32> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let open = Vec::from_iter(descriptors.filter_map(|descriptor| {
        let file = fs::read_link(descriptor.path()).ok()?;
        file.to_str()?.rsplit_once("/dev/nvidia-caps/nvidia-cap")?.1.parse::<u32>().ok()
    }));
    if open.is_empty() {
        return Vec::new();
    }
    let table = fs::read_to_string("/proc/driver/nvidia-caps/mig-minors").unwrap_or_default();
    let instances = table.lines().filter_map(ComputeInstance::parse);
    instances
        .filter(|instance| open.contains(&instance.capability))
        .filter(|instance| address_of_minor(instance.card_minor) == Some(card))
        .map(|instance| instance.gpu_instance + instance.id * GPU_INSTANCES)
        .collect()
}

/// The smallest unit of MIG, which CUDA shows as a GPU.
struct ComputeInstance {
    card_minor: u32,
    gpu_instance: u32,
    id: u32,
    /// The N of the file `nvidia-capN` that gives access to the instance.
    capability: u32,
}

impl ComputeInstance {
    /// Reads a line such as `gpu0/gi1/ci0/access 13`.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split('/');
        let mut number_after = |prefix| words.next()?.strip_prefix(prefix)?.parse().ok();
        Some(Self {
            card_minor: number_after("gpu")?,
            gpu_instance: number_after("gi")?,
            id: number_after("ci")?,
            capability: number_after("access ")?,
        })
    }
}
