//! Classifies the functions of each vendor's API, and decides which of their calls are recorded.
//!
//! A function is classified by the name that the vendor gives it at run time, so a new release
//! needs no new table.

use wildmatch::WildMatch;

use super::{CollectionSettings, HostCalls};
use crate::os::per_process::PerProcess;
use crate::trace::activity::memory::MemoryCall;
use crate::trace::activity::{Nanos, Role, Stack, function_stem, is_blocking};
use crate::tracer::annotate;
use crate::tracer::intake::{CalledFunction, Intake};

/// These patterns match the functions that count as noise: programs call them all the time, and
/// they never wait for a GPU.
const NOISE: &[&str] = &[
    "*Get*",
    "*Query*",
    "*SetAttribute*",
    "*SetCacheConfig",
    "*SetArgument*",
    "*SetGroupSize",
    "*SuggestGroupSize",
    "*CallConfiguration",
    "SetDevice",
    "Ctx*Current",
    "PeekAtLastError",
    "EventCreate*",
    "EventDestroy*",
    "EventElapsedTime",
    "EventHostReset",
    "EventRetain",
    "EventRelease",
    "DeviceRetain",
    "DeviceRelease",
    "KernelSetArg*",
    "KernelSetExecInfo",
    "KernelSetIndirectAccess",
    "FenceReset",
    "CommandListReset",
    "StreamIsCapturing",
    "ThreadExchangeStreamCaptureMode",
    "DeviceCanAccessPeer",
    "DeviceTotalMem",
    "Occupancy*",
    "TensorMap*",
    "KernelNameRef*",
    "Register*",
    "Unregister*",
];

/// A vendor is asked for the name of every id below this one. Its ids are small, but have gaps.
pub const MAX_CALL_ID: u32 = 4096;

/// One item of the setting `calls`: `+GLOB` or `-GLOB`.
#[derive(Clone, Debug, PartialEq)]
pub struct CallRule {
    record: bool,
    pattern: WildMatch,
}

impl CallRule {
    pub fn parse(text: &str) -> Result<Self, String> {
        let record = !text.starts_with('-');
        match text.strip_prefix(['+', '-']).unwrap_or(text) {
            "" => Err("write names or globs, as in +cudaGetDevice,-cudaMemset*".to_owned()),
            pattern => Ok(Self { record, pattern: WildMatch::new(pattern) }),
        }
    }
}

/// What we know about one function of a vendor's API.
#[derive(Debug)]
pub struct ApiFunction {
    pub call: CalledFunction,
    /// Whether the function is too frequent and too dull to be recorded by default.
    pub is_noise: bool,
    /// Whether the caller waits for the GPU.
    pub is_blocking: bool,
    /// Whether a null stream means the calling thread's own.
    pub per_thread_stream: bool,
    /// Whether the function makes the condition that a graph's conditional node needs.
    pub makes_condition: bool,
    pub memory: Option<MemoryCall>,
}

impl ApiFunction {
    pub fn named(vendor_name: &str) -> Self {
        static NOISE_PATTERNS: PerProcess<Vec<WildMatch>> = PerProcess::empty();
        let noise =
            NOISE_PATTERNS.get_or_init(|| NOISE.iter().copied().map(WildMatch::new).collect());
        let name = without_release(vendor_name);
        let role = Role::of(name);
        let is_noise =
            role == Role::Other && noise.iter().any(|noise| noise.matches(function_stem(name)));
        let per_thread_stream =
            ["_ptsz", "_ptds", "_spt"].iter().any(|suffix| name.contains(suffix));
        Self {
            call: CalledFunction { name: name.into(), role },
            is_noise,
            is_blocking: is_blocking(name),
            per_thread_stream,
            makes_condition: function_stem(name) == "GraphConditionalHandleCreate",
            memory: MemoryCall::of(name),
        }
    }

    /// Passes a call of this function to [`annotate::on_call`] unless it is noise, and returns the
    /// caller's stack.
    #[inline]
    pub fn annotate(&self, start: Nanos, intake: &'static Intake) -> Option<Stack> {
        if self.is_noise { None } else { annotate::on_call(self.call.role, start, intake) }
    }

    /// Returns whether calls of this function are recorded. The last rule in the setting `calls`
    /// that matches decides. If none matches, `host_calls` does.
    pub fn is_wanted(&self, collection: &CollectionSettings) -> bool {
        let rule = collection.calls.iter().rfind(|rule| rule.pattern.matches(&self.call.name));
        if let Some(rule) = rule {
            return rule.record;
        }
        match collection.host_calls {
            HostCalls::Chosen | HostCalls::Records => !self.is_noise,
            HostCalls::All => true,
            HostCalls::None => false,
        }
    }
}

/// The functions of one API, such as CUDA's driver or its runtime, indexed by the vendor's ids.
#[derive(Debug, Default)]
pub struct FunctionRegistry(Vec<Option<ApiFunction>>);

impl FunctionRegistry {
    pub fn new(name_of: impl Fn(u32) -> Option<String>) -> Self {
        let mut functions: Vec<_> =
            (0..MAX_CALL_ID).map(|id| name_of(id).map(|name| ApiFunction::named(&name))).collect();
        functions.truncate(functions.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        Self(functions)
    }

    #[inline]
    pub fn get(&self, id: u32) -> Option<&ApiFunction> {
        self.0.get(id as usize)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &ApiFunction)> {
        (0..).zip(&self.0).filter_map(|(id, function)| Some((id, function.as_ref()?)))
    }

    /// Returns one more than the highest id.
    pub fn id_limit(&self) -> usize {
        self.0.len()
    }

    /// Returns, for each id, whether its calls are recorded.
    pub fn wanted(&self, collection: &CollectionSettings) -> Vec<bool> {
        let is_wanted = |function: &ApiFunction| function.is_wanted(collection);
        self.0.iter().map(|function| function.as_ref().is_some_and(is_wanted)).collect()
    }
}

/// Drops the release that CUPTI appends, as in `_v7000`, but not a revision such as `_v2`.
fn without_release(name: &str) -> &str {
    match name.rsplit_once("_v") {
        Some((stem, digits)) if digits.len() >= 4 && digits.bytes().all(|c| c.is_ascii_digit()) => {
            stem
        }
        _ => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_release_is_stripped() {
        for (vendor_name, ours) in [
            ("cudaLaunchKernel_v7000", "cudaLaunchKernel"),
            ("cudaStreamGetCaptureInfo_v3_v12030", "cudaStreamGetCaptureInfo_v3"),
            ("cuMemcpyHtoD_v2_ptds", "cuMemcpyHtoD_v2_ptds"),
            ("cuMemAlloc_v2", "cuMemAlloc_v2"),
            ("cudaThing_v123", "cudaThing_v123"),
        ] {
            assert_eq!(&*ApiFunction::named(vendor_name).call.name, ours);
        }
    }

    #[test]
    fn roles_and_noise_follow_from_names() {
        use Role::*;
        for (name, role, is_noise) in [
            ("__cudaLaunchKernel_ptsz_v13000", LaunchKernel, false),
            ("cudaLaunchSomethingNew_v15000", LaunchKernel, false),
            ("hipExtModuleLaunchKernel", LaunchKernel, false),
            ("zeCommandListAppendLaunchKernel", LaunchKernel, false),
            ("hipExtLaunchMultiKernelMultiDevice", LaunchKernel, false),
            ("hipDrvLaunchKernelEx", LaunchKernel, false),
            ("hipDrvMemcpy3DAsync", Transfer, false),
            ("hipDrvGraphAddMemcpyNode", Other, false),
            ("cuGraphLaunch_ptsz", LaunchGraph, false),
            ("cudaLaunchHostFunc_v10000", Other, false),
            ("cu64MemsetD2D8Async", Transfer, false),
            ("cudaGraphAddMemcpyNode_v10000", Other, false),
            ("cuCtxSynchronize_v2", SynchronizeDevice, false),
            ("cudaExecutionCtxSynchronize_v13010", SynchronizeDevice, false),
            ("cudaExecutionCtxWaitEvent_v13010", ContextWaitEvent, false),
            ("cuGreenCtxRecordEvent", RecordContextEvent, false),
            ("cuGreenCtxStreamCreate", Other, false),
            ("cudaStreamBeginRecaptureToGraph_v13030", BeginCapture, false),
            ("cuCtxCreate_v4", ChangeContext, false),
            ("cudaMalloc_v3020", Other, false),
            ("cudaGetDevice_v3020", Other, true),
            ("cudaSetDevice_v3020", Other, true),
            ("cudaGetLastError_v3020", Other, true),
            ("cudaEventCreateWithFlags_v3020", Other, true),
            ("cudaEventDestroy_v3020", Other, true),
        ] {
            let function = ApiFunction::named(name);
            assert_eq!((function.call.role, function.is_noise), (role, is_noise), "{name}");
        }
    }
}
