//! Gives each GPU the number by which the program knows it in HIP.
//!
//! The SDK lists all of the machine's GPUs, in the kernel driver's order. ROCr selects from that
//! list and reorders it, and HIP does the same to ROCr's list. HIP cannot be asked for the result,
//! because we need it while HIP is still starting. So we read the variables as those two do.

use std::{env, fs};

use super::agent::Agent;

/// Returns `gpus` in HIP's order, each with its ordinal. The hidden ones come last.
pub fn in_hip_order(gpus: &[Agent]) -> Vec<Agent> {
    let variable = |name| env::var(name).ok().filter(|list| !list.is_empty());
    let mut visible = Vec::from_iter(gpus);
    if let Some(list) = variable("ROCR_VISIBLE_DEVICES") {
        visible = select_as_rocr(&visible, &list);
    }
    if let Some(list) = variable("HIP_VISIBLE_DEVICES").or(variable("CUDA_VISIBLE_DEVICES")) {
        visible = select_as_hip(&visible, &list);
    }
    let hidden = Vec::from_iter(gpus.iter().filter(|gpu| !is_among(gpu, &visible)));
    let mut ordered = Vec::from_iter(visible.into_iter().chain(hidden).cloned());
    for (gpu, ordinal) in ordered.iter_mut().zip(0..) {
        gpu.device.id.ordinal = ordinal;
        gpu.device.process_index = ordinal;
    }
    ordered
}

/// Follows `RvdFilter::BuildUsrDeviceList`. The list ends at an entry that is bad or repeated.
fn select_as_rocr<'a>(gpus: &[&'a Agent], list: &str) -> Vec<&'a Agent> {
    let mut selected = Vec::new();
    for entry in list.split(',').map(|entry| entry.trim().to_lowercase()) {
        let gpu = match entry.strip_prefix("gpu-") {
            Some(digits) => {
                let mut matches = gpus.iter().filter(|gpu| has_uuid_prefix(gpu, digits));
                let first = matches.next();
                if matches.next().is_none() { first } else { None }
            }
            None => entry.parse().ok().and_then(|index: usize| gpus.get(index)),
        };
        match gpu {
            Some(&gpu) if !is_among(gpu, &selected) => selected.push(gpu),
            _ => break,
        }
    }
    selected
}

/// Follows clr's `Device::init`. The list ends at a bad entry, and a repeated one is skipped.
fn select_as_hip<'a>(gpus: &[&'a Agent], list: &str) -> Vec<&'a Agent> {
    let mut selected = Vec::new();
    for entry in list.split(',') {
        let index = match entry.strip_prefix("GPU-") {
            Some(digits) => gpus.iter().position(|gpu| has_uuid_prefix(gpu, digits)),
            None => (0..gpus.len()).find(|index| index.to_string() == entry),
        };
        let Some(index) = index else { break };
        if !is_among(gpus[index], &selected) {
            selected.push(gpus[index]);
        }
    }
    selected
}

/// ROCr writes a UUID as the driver's `unique_id` in hexadecimal.
fn has_uuid_prefix(gpu: &Agent, digits: &str) -> bool {
    unique_id(gpu).is_some_and(|id| id != 0 && format!("{id:016x}").starts_with(digits))
}

/// The SDK has this number in the first eight bytes of its own UUID. Before ROCm 7 it has no UUID,
/// so the number comes from the driver's file.
fn unique_id(gpu: &Agent) -> Option<u64> {
    if let Some(uuid) = gpu.device.uuid {
        return Some(u128::from_le_bytes(uuid) as u64);
    }
    let path = format!("/sys/bus/pci/devices/{}/unique_id", gpu.device.pci?);
    u64::from_str_radix(fs::read_to_string(path).ok()?.trim(), 16).ok()
}

fn is_among(gpu: &Agent, others: &[&Agent]) -> bool {
    others.iter().any(|other| other.handle == gpu.handle)
}
