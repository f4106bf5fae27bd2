//! Classifies work and calls by their names.

use super::kernel_classes::{KernelClass, KernelKind};
use crate::trace::activity::{
    Collective, Direction, KernelPatterns, Name, Role, Work, WorkKind, function_stem, is_blocking,
};

/// A kernel communicates if its name has one of these in any case. sql/gpufetto.sql repeats this
/// list and the next two.
const LIBRARIES: [&str; 12] = [
    "nccl",
    "rccl",
    "oneccl",
    "msccl",
    "nvshmem",
    "rocshmem",
    "deep_ep",
    "deepep",
    "dpsk::ep::",
    "multimem",
    "symmetric_memory",
    "quickreduce",
];
/// These count only at the start of a word, so that `small_gather` does not.
const COLLECTIVES: [&str; 9] = [
    "all_reduce",
    "allreduce",
    "all_gather",
    "allgather",
    "reduce_scatter",
    "reducescatter",
    "all_to_all",
    "alltoall",
    "cross_device_reduce",
];
/// In `oneShotAllReduceKernel`, a capital starts the word.
const CAMEL_CASE: [&str; 4] = ["AllReduce", "AllGather", "ReduceScatter", "AllToAll"];

/// What all the runs of one kernel, or all copies of one kind, have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct WorkType {
    pub name: Name,
    pub kind: WorkKind,
    pub is_communication: bool,
}

impl WorkType {
    /// `named` has the kernels that the user says communicate.
    pub fn of(work: &Work, named: &KernelPatterns) -> Self {
        // Earlier releases converted PyTorch's args without adding our own.
        let is_named = || {
            work.args.get("Collective name").is_some()
                || is_communication_name(&work.name)
                || named.has(&work.name)
        };
        let is_communication =
            Collective::is_among(&work.args) || work.kind == WorkKind::Kernel && is_named();
        Self { name: work.name.clone(), kind: work.kind, is_communication }
    }

    pub fn kernel_kind(&self) -> KernelKind {
        match self.kind {
            _ if self.is_communication => {
                KernelKind { class: KernelClass::Communication, hint: None }
            }
            WorkKind::Kernel => KernelKind::of_name(&self.name),
            _ => KernelKind::default(),
        }
    }

    pub fn is_copy_or_fill(&self) -> bool {
        matches!(self.kind, WorkKind::Copy(_) | WorkKind::Fill)
    }

    pub fn copies(&self, direction: Direction) -> bool {
        self.kind == WorkKind::Copy(direction)
    }

    /// Returns whether this is a copy into or out of its GPU.
    pub fn is_transfer(&self) -> bool {
        matches!(self.kind, WorkKind::Copy(direction) if direction != Direction::DeviceToDevice)
    }

    /// Only NVIDIA says which memory is pageable, as in "Memcpy HtoD (Pageable -> Device)".
    pub fn is_pageable(&self) -> bool {
        self.is_transfer() && self.name.contains("Pageable")
    }
}

fn is_communication_name(name: &str) -> bool {
    if CAMEL_CASE.iter().any(|collective| name.contains(collective)) {
        return true;
    }
    let name = name.to_ascii_lowercase();
    let starts_word = |(at, _)| !name[..at].ends_with(|c: char| c.is_ascii_lowercase());
    LIBRARIES.iter().any(|library| name.contains(library))
        || COLLECTIVES.iter().any(|collective| name.match_indices(collective).any(starts_word))
}

/// What all the calls of one function have in common.
pub struct CallType {
    pub name: Name,
    pub role: Role,
    pub is_blocking: bool,
    pub setup: Option<SetupCall>,
}

/// The kinds of slow call that belong in a program's start-up, and not in its steps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetupCall {
    Allocation,
    ModuleLoad,
}

impl CallType {
    pub fn new(name: Name, role: Role) -> Self {
        const ALLOCATIONS: [&str; 12] = [
            "Malloc",
            "Free",
            "HostAlloc",
            "HostMalloc",
            "HostFree",
            "HostRegister",
            "MemAlloc",
            "MemFree",
            "MemHostAlloc",
            "MemCreate",
            "MemMap",
            "MemUnmap",
        ];
        const LOADS: [&str; 4] = ["ModuleLoad", "LibraryLoad", "ModuleCreate", "GraphInstantiate"];
        let is_among =
            |stems: &[&str]| stems.iter().any(|stem| function_stem(&name).starts_with(stem));
        let setup = if is_among(&ALLOCATIONS) {
            Some(SetupCall::Allocation)
        } else if is_among(&LOADS) {
            Some(SetupCall::ModuleLoad)
        } else {
            None
        };
        Self { is_blocking: is_blocking(&name), name, role, setup }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collectives_name_counts_only_as_a_word() {
        for name in ["ncclDevKernel_SendRecv", "void sglang::two_shot_all_reduce<4>()", "AllGather"]
        {
            assert!(is_communication_name(name), "{name}");
        }
        for name in ["small_gather_kernel", "input_reduce_fusion", "scatter_reduce"] {
            assert!(!is_communication_name(name), "{name}");
        }
    }
}
