//! What a host call does, for every vendor.
//!
//! Roles follow from names by pattern, so a launch call that a later release adds needs no change.

/// What a call does to the GPU's timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    LaunchKernel,
    LaunchGraph,
    /// The call launches a copy or a fill.
    Transfer,
    RecordEvent,
    StreamWaitEvent,
    /// The call makes a stream wait for a value in memory, or adds a batch that may hold such waits.
    StreamMemoryOperation,
    /// This role and the next record and wait for an event on behalf of all the streams of a
    /// context.
    RecordContextEvent,
    ContextWaitEvent,
    SynchronizeEvent,
    SynchronizeStream,
    SynchronizeDevice,
    BeginCapture,
    EndCapture,
    /// The call creates, destroys or resets a context.
    ChangeContext,
    Other,
}

impl Role {
    /// Returns the role of the vendor's function that has this name.
    pub fn of(name: &str) -> Self {
        let stem = function_stem(name);
        let found = ROLES.iter().find(|(pattern, _)| matches(pattern, stem));
        found.map_or(Self::Other, |&(_, role)| role)
    }

    /// Returns whether such a call starts an arrow to GPU work.
    pub fn launches(self) -> bool {
        matches!(self, Self::LaunchKernel | Self::LaunchGraph | Self::Transfer)
    }

    /// Returns whether such a call waits for GPU work, or makes a stream or a context wait for it.
    pub fn waits(self) -> bool {
        self.synchronizes() || matches!(self, Self::StreamWaitEvent | Self::ContextWaitEvent)
    }

    /// Returns whether such a call blocks its thread until GPU work has ended.
    pub fn synchronizes(self) -> bool {
        matches!(self, Self::SynchronizeEvent | Self::SynchronizeStream | Self::SynchronizeDevice)
    }
}

/// Patterns for a name without its vendor's prefix and suffixes. The first match decides.
const ROLES: &[(&str, Role)] = &[
    ("LaunchHostFunc", Role::Other),
    ("GraphLaunch", Role::LaunchGraph),
    ("Graph*", Role::Other),
    ("Launch*", Role::LaunchKernel),
    ("*LaunchKernel*", Role::LaunchKernel),
    ("*LaunchCooperativeKernel*", Role::LaunchKernel),
    ("ExtLaunchMultiKernel*", Role::LaunchKernel),
    ("Memcpy*", Role::Transfer),
    ("Memset*", Role::Transfer),
    ("*AppendMemoryCopy*", Role::Transfer),
    ("*AppendMemoryFill*", Role::Transfer),
    ("EnqueueUSM*", Role::Transfer),
    ("EnqueueKernelLaunch*", Role::LaunchKernel),
    ("EnqueueCooperativeKernelLaunch*", Role::LaunchKernel),
    ("EnqueueGraph*", Role::LaunchGraph),
    ("EnqueueCommandBuffer*", Role::LaunchGraph),
    ("CommandBufferEnqueue*", Role::LaunchGraph),
    ("EnqueueMemBufferMap", Role::Other),
    ("EnqueueMemBuffer*", Role::Transfer),
    ("EnqueueMemImage*", Role::Transfer),
    ("EnqueueDeviceGlobalVariable*", Role::Transfer),
    ("EventHostSynchronize", Role::SynchronizeEvent),
    ("FenceHostSynchronize", Role::SynchronizeEvent),
    ("CommandListHostSynchronize", Role::SynchronizeStream),
    ("CommandQueueSynchronize", Role::SynchronizeStream),
    // Backends read the parameters of these, so their names are exact.
    ("EventRecord", Role::RecordEvent),
    ("EventRecordWithFlags", Role::RecordEvent),
    ("StreamWaitEvent", Role::StreamWaitEvent),
    ("StreamWaitValue32", Role::StreamMemoryOperation),
    ("StreamWaitValue64", Role::StreamMemoryOperation),
    ("StreamBatchMemOp", Role::StreamMemoryOperation),
    ("CtxRecordEvent", Role::RecordContextEvent),
    ("GreenCtxRecordEvent", Role::RecordContextEvent),
    ("ExecutionCtxRecordEvent", Role::RecordContextEvent),
    ("CtxWaitEvent", Role::ContextWaitEvent),
    ("GreenCtxWaitEvent", Role::ContextWaitEvent),
    ("ExecutionCtxWaitEvent", Role::ContextWaitEvent),
    ("EventSynchronize", Role::SynchronizeEvent),
    ("StreamSynchronize", Role::SynchronizeStream),
    ("DeviceSynchronize", Role::SynchronizeDevice),
    ("ThreadSynchronize", Role::SynchronizeDevice),
    ("CtxSynchronize", Role::SynchronizeDevice),
    ("ExecutionCtxSynchronize", Role::SynchronizeDevice),
    ("StreamBeginCapture*", Role::BeginCapture),
    ("StreamBeginRecapture*", Role::BeginCapture),
    ("StreamEndCapture*", Role::EndCapture),
    ("*CtxCreate", Role::ChangeContext),
    ("*CtxDestroy", Role::ChangeContext),
    ("DeviceReset", Role::ChangeContext),
    ("DevicePrimaryCtxReset", Role::ChangeContext),
    ("ThreadExit", Role::ChangeContext),
];

/// Strips the vendor's prefix and suffixes from a function's name. `__cudaLaunchKernel_ptsz`
/// becomes `LaunchKernel`, and `hipDrvMemcpy3D` becomes `Memcpy3D`.
pub fn function_stem(name: &str) -> &str {
    let name = name.trim_start_matches(|c: char| !c.is_ascii_uppercase());
    let name = name.strip_prefix("Drv").unwrap_or(name);
    name.split(['_', ' ']).next().unwrap_or(name)
}

/// Returns whether a call of this name blocks its thread until GPU work has ended.
pub fn is_blocking(name: &str) -> bool {
    // A name with no vendor's prefix is XLA's word for any copy, and its copies do not block.
    let is_copy = function_stem(name).starts_with("Memcpy") && !name.starts_with("Memcpy");
    let is_synchronous_copy = is_copy && !name.contains("Async");
    is_synchronous_copy || Role::of(name).synchronizes()
}

/// Returns whether `stem` matches `pattern`, which may start and end with `*`.
fn matches(pattern: &str, stem: &str) -> bool {
    let text = pattern.trim_matches('*');
    match (pattern.starts_with('*'), pattern.ends_with('*')) {
        (true, true) => stem.contains(text),
        (true, false) => stem.ends_with(text),
        (false, true) => stem.starts_with(text),
        (false, false) => stem == text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names are those of Unified Runtime's `ur_api.h`, and of PTI's
    /// `pti_runtime_sycl_api_ids.h`, which also has the ones that later releases dropped.
    #[test]
    fn unified_runtime_calls_that_reach_a_gpu_have_roles() {
        for (name, role) in [
            ("urEnqueueKernelLaunchWithArgsExp", Role::LaunchKernel),
            ("urEnqueueCooperativeKernelLaunchExp", Role::LaunchKernel),
            ("urEnqueueGraphExp", Role::LaunchGraph),
            ("urEnqueueCommandBufferExp", Role::LaunchGraph),
            ("urCommandBufferEnqueueExp", Role::LaunchGraph),
            ("urEnqueueMemBufferRead", Role::Transfer),
            ("urEnqueueMemBufferWriteRect", Role::Transfer),
            ("urEnqueueMemBufferFill", Role::Transfer),
            ("urEnqueueMemImageCopy", Role::Transfer),
            ("urEnqueueDeviceGlobalVariableWrite", Role::Transfer),
            ("urEnqueueMemBufferMap", Role::Other),
            ("urEnqueueHostTaskExp", Role::Other),
            ("urCommandBufferAppendKernelLaunchExp", Role::Other),
            ("urCommandBufferAppendMemBufferCopyExp", Role::Other),
        ] {
            assert_eq!(Role::of(name), role, "{name}");
        }
    }
}
