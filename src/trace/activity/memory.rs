//! A GPU's memory: the events that change who holds it, and the profiles that say who does.
//!
//! A process gets its memory from the driver. PyTorch takes large segments from there, and hands
//! out blocks of them from a cache. So memory is followed at two levels:
//!
//! ```text
//! ┌──────────────────────────── held from the driver ────────────────────────────┐
//! ┌──────────── reserved by PyTorch ────────────┐┌──────┐┌────────┐┌─────────────┐
//! ┌─── allocated to tensors ───┐                  NCCL    cuBLAS    `cudaMalloc`
//! ```

use super::{
    Callsite, CorrelationId, DeviceId, Frame, Name, Nanos, Stack, ThreadId, function_stem,
};

/// The name of the instant that marks a failed allocation.
pub const OUT_OF_MEMORY: &str = "Out of memory";
/// The name of the slice in which an allocator gave its cache back and tried again.
pub const RETRY: &str = "Allocator retry";
/// The arg of both that says how much was asked for.
pub const REQUESTED_BYTES: &str = "requested_bytes";

/// One thing that happened to a GPU's memory.
#[derive(Clone, Debug)]
pub struct MemoryEvent {
    pub time: Nanos,
    /// This is `None` for a vendor's record, which does not say.
    pub thread: Option<ThreadId>,
    pub stack: Option<Stack>,
    pub change: MemoryChange,
}

/// What a [`MemoryEvent`] reports.
#[derive(Clone, Debug)]
pub enum MemoryChange {
    /// The thread begins a call that asks the driver for memory, or gives some back. The event has
    /// the stack and the library that the record of that call lacks.
    Requested { call: CorrelationId, library: Option<Name> },
    /// The driver gave the process a block. Its address is 0 if it has none of its own.
    Allocated { device: DeviceId, address: u64, bytes: u64, call: Option<CorrelationId> },
    /// The process gave a block back. Not every vendor says whose it was, and how large.
    Freed { address: u64, block: Option<(DeviceId, u64)>, call: Option<CorrelationId> },
    /// PyTorch's allocator handed out a block, or took one back if `bytes` is negative.
    Cached { device: DeviceId, address: u64, bytes: i64, totals: CacheTotals },
    /// An allocation failed. There are totals if it was PyTorch's.
    Failed { device: DeviceId, failure: Failure, totals: Option<CacheTotals> },
}

/// PyTorch's own statistics for one GPU: `memory_allocated` and `memory_reserved`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheTotals {
    pub allocated: u64,
    pub reserved: u64,
}

/// An allocation for which there was no room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Failure {
    pub requested_bytes: Option<u64>,
    /// How much the whole GPU had free, according to the driver.
    pub free_bytes: Option<u64>,
}

/// The quantities of a process's memory on one GPU that have a track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MemoryCounter {
    /// All that the process holds from the driver.
    Held,
    PyTorchAllocated,
    PyTorchReserved,
}

/// Who held a process's memory on one GPU at one moment. Each profile stands alone.
#[derive(Clone, Debug)]
pub struct MemoryProfile {
    pub time: Nanos,
    pub device: DeviceId,
    /// The thread whose allocation made this moment.
    pub thread: Option<ThreadId>,
    pub moment: Moment,
    /// This is `None` unless PyTorch's allocator is followed.
    pub cache: Option<CacheTotals>,
    /// The largest holder comes first.
    pub holders: Vec<Holder>,
    /// What else was in use on the GPU, if its counters say: the context, and any other process.
    pub rest_bytes: Option<u64>,
    /// Whether events were lost, so that the holders may be wrong.
    pub is_uncertain: bool,
    /// Whether this is a failure of which the process died before it could list the holders.
    pub lacks_holders: bool,
}

/// Why a profile was taken when it was.
#[derive(Clone, Debug)]
pub enum Moment {
    /// The most memory was allocated since the profile before.
    High,
    /// An allocation failed, which was made under this stack.
    Failure(Failure, Option<Stack>),
    /// The recording ended.
    End,
}

/// The live blocks that have one origin.
#[derive(Clone, Debug)]
pub struct Holder {
    pub origin: Origin,
    pub stack: Option<Stack>,
    pub bytes: u64,
    /// This is 0 if the blocks were not counted.
    pub blocks: u64,
}

/// Where blocks came from, apart from their stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    /// PyTorch's allocator handed them out.
    PyTorch,
    /// PyTorch's allocator had handed them out when the recording began.
    EarlierPyTorch,
    /// The library or program with this file name, if it is known, took them from the driver.
    Driver(Option<Name>),
    /// The process had taken them from the driver when the recording began.
    EarlierDriver,
}

/// What a function of a vendor's API does to a GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryCall {
    /// The function allocates as many bytes as its second argument says.
    AllocateBytes,
    /// The function allocates rows or an array, or makes mapped memory usable. CUPTI reports mapped
    /// memory only at that last call.
    AllocateOther,
    /// The function frees what its first argument points to.
    Free,
}

impl MemoryChange {
    /// Returns whether it matters under which stack the change was made.
    #[inline]
    pub fn has_stack(&self) -> bool {
        matches!(
            self,
            Self::Requested { .. } | Self::Cached { bytes: 0.., .. } | Self::Failed { .. }
        )
    }
}

impl CacheTotals {
    pub fn unused(self) -> u64 {
        self.reserved.saturating_sub(self.allocated)
    }
}

impl MemoryProfile {
    /// Returns the figure whose highest value is the peak: the bytes that PyTorch has allocated if
    /// it is followed, and otherwise those of all holders.
    pub fn allocated(&self) -> u64 {
        let of_holders = || self.holders.iter().fold(0, |sum, it| it.bytes.saturating_add(sum));
        self.cache.map_or_else(of_holders, |cache| cache.allocated)
    }

    /// Returns a key by which the profile of the peak is the greatest.
    pub fn height(&self) -> (bool, u64) {
        (self.cache.is_some(), self.allocated())
    }

    /// Returns all the stacks that the profile has.
    pub fn stacks(&self) -> impl Iterator<Item = &Stack> {
        let of_failure = if let Moment::Failure(_, stack) = &self.moment { stack } else { &None };
        self.holders.iter().flat_map(|holder| &holder.stack).chain(of_failure)
    }
}

impl Holder {
    /// Returns the holder's stack, with its origin as the innermost frame.
    pub fn stack_with_origin(&self) -> Stack {
        let frame = Frame { file: Name::default(), function: self.origin.title().into(), line: 0 };
        Callsite::new(self.stack.clone(), frame)
    }
}

impl Origin {
    pub fn is_pytorch(&self) -> bool {
        matches!(self, Self::PyTorch | Self::EarlierPyTorch)
    }

    pub fn title(&self) -> &str {
        match self {
            Self::PyTorch => "PyTorch",
            Self::EarlierPyTorch => "PyTorch, before the recording",
            Self::Driver(Some(library)) => library,
            Self::Driver(None) => "an unknown caller of the driver",
            Self::EarlierDriver => "the context, and allocations before the recording",
        }
    }
}

impl MemoryCall {
    /// Returns what the vendor's function with this name does, unless it leaves a GPU's memory
    /// alone.
    pub fn of(name: &str) -> Option<Self> {
        Some(match function_stem(name) {
            "Malloc"
            | "MallocAsync"
            | "MallocFromPoolAsync"
            | "ExtMallocWithFlags"
            | "MemAlloc"
            | "MemAllocAsync"
            | "MemAllocFromPoolAsync"
            | "MemCreate" => Self::AllocateBytes,
            "MallocPitch"
            | "Malloc3D"
            | "MallocArray"
            | "Malloc3DArray"
            | "MallocMipmappedArray"
            | "MemAllocPitch"
            | "ArrayCreate"
            | "Array3DCreate"
            | "MipmappedArrayCreate"
            | "MemSetAccess" => Self::AllocateOther,
            "Free" | "FreeAsync" | "MemFree" | "MemFreeAsync" | "MemUnmap" => Self::Free,
            _ => return None,
        })
    }
}

/// Returns whether a library with this file name holds PyTorch's allocator for GPUs.
pub fn is_pytorchs_allocator(library: &str) -> bool {
    library.starts_with("libc10_cuda.") || library.starts_with("libc10_hip.")
}
