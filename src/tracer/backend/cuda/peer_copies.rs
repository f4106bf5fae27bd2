//! Asks CUPTI for the records of copies between GPUs, but only once the process can make one.
//!
//! Those records make every graph node cost more, even after they have gone off again. Most
//! processes on a machine with several GPUs never use a second one. So the callbacks watch for the
//! first call that maps another GPU's memory or may copy to it, and switch the records on before
//! that call goes ahead.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::callbacks::CallData;
use super::client::KindSwitch;
use super::cupti::CuptiError;
use super::driver::Driver;
use super::layout::kind;
use crate::os::per_process::PerProcess;
use crate::os::{self, lock};
use crate::trace::activity::{Role, function_stem};
use crate::tracer::backend::collectives::communicators;
use crate::tracer::backend::registry::ApiFunction;
use crate::tracer::intake::{self, Intake};

/// The functions that give access to other GPUs' memory, or that put a copy whose addresses we do not
/// read into a graph, have one of these in their names.
const SIGNS: [&str; 7] = [
    "Peer",
    "IpcOpenMem",
    "Import",
    "Multicast",
    "MemcpyNode",
    "GraphAddNode",
    "GraphNodeSetParams",
];

static IS_WATCHING: AtomicBool = AtomicBool::new(false);
/// Whether the process has made such a call, in any session.
static HAS_SEEN_SIGN: AtomicBool = AtomicBool::new(false);
static WATCH: PerProcess<Mutex<Watch>> = PerProcess::empty();

/// The state of one session's watch.
#[derive(Default)]
enum Watch {
    #[default]
    Stopped,
    Waiting(KindSwitch),
    SwitchedOn,
}

/// What a function's name says about copies between GPUs.
#[derive(Debug, PartialEq, Eq)]
enum PeerUse {
    Never,
    /// The function's first two parameters are the destination and the source of a copy.
    ByAddresses,
    Possible,
}

impl PeerUse {
    #[inline]
    fn of(function: &ApiFunction) -> Self {
        if function.is_noise || !matches!(function.call.role, Role::Transfer | Role::Other) {
            return Self::Never;
        }
        match function_stem(&function.call.name).trim_end_matches("Async") {
            "Memcpy" | "MemcpyDtoD" => Self::ByAddresses,
            "MemcpyHtoD" | "MemcpyDtoH" => Self::Never,
            stem if stem.starts_with("Memcpy") => Self::Possible,
            stem if SIGNS.iter().any(|sign| stem.contains(sign)) => Self::Possible,
            _ => Self::Never,
        }
    }
}

/// Returns whether the watch needs callbacks for `function`.
pub fn is_watched(function: &ApiFunction) -> bool {
    PeerUse::of(function) != PeerUse::Never
}

/// Returns whether a process that is already running is known to use other GPUs. The graphs that
/// it has made may then copy between them, and no callback would show that.
pub fn is_known_to_have_peers() -> bool {
    HAS_SEEN_SIGN.load(SeqCst)
        || Driver::known().is_some_and(|driver| driver.devices_in_use().count() > 1)
        || communicators::table().has_peers()
}

pub fn watch(switch: KindSwitch) {
    let mut watch = lock(WATCH.get_or_init(Mutex::default));
    if matches!(*watch, Watch::Stopped) {
        *watch = Watch::Waiting(switch);
        IS_WATCHING.store(true, SeqCst);
    }
}

/// Ends the watch, and returns whether it has switched the records on.
pub fn stop_watching() -> bool {
    IS_WATCHING.store(false, SeqCst);
    WATCH.get().is_some_and(|watch| matches!(std::mem::take(&mut *lock(watch)), Watch::SwitchedOn))
}

/// Switches the records on if the call that the thread is entering may lead to a copy between GPUs.
///
/// # Safety
/// CUPTI passed `data` to the running callback, for the entry of a call of `function`.
#[inline]
pub unsafe fn on_entry(function: &ApiFunction, data: &CallData) {
    if !IS_WATCHING.load(SeqCst) {
        return;
    }
    let is_sign = match PeerUse::of(function) {
        PeerUse::Never => false,
        PeerUse::ByAddresses => {
            // SAFETY: the parameters of these functions start with two addresses.
            let addresses = unsafe { data.parameters.cast::<[u64; 2]>().as_ref() };
            addresses.is_some_and(|&addresses| os::thread::as_ours(|| spans_gpus(addresses)))
        }
        PeerUse::Possible => true,
    };
    if is_sign {
        switch_on();
    }
}

fn spans_gpus([destination, source]: [u64; 2]) -> bool {
    let Some(driver) = Driver::known() else { return false };
    driver
        .gpu_of(destination)
        .is_some_and(|to| driver.gpu_of(source).is_some_and(|from| from != to))
}

#[cold]
fn switch_on() {
    HAS_SEEN_SIGN.store(true, SeqCst);
    let Some(mut watch) = WATCH.get().map(lock) else { return };
    if let Watch::Waiting(switch) = *watch {
        *watch = match switch.set(kind::PEER_COPY, true) {
            Ok(()) => Watch::SwitchedOn,
            Err(why) => {
                intake::current().inspect(|intake| report_refusal(intake, &why));
                Watch::Stopped
            }
        };
    }
    // This comes last, so that other threads' copies wait for the lock until the records are on.
    IS_WATCHING.store(false, SeqCst);
}

pub fn report_refusal(intake: &Intake, why: &CuptiError) {
    intake.report_gap(format!("copies between GPUs are not recorded: {why}"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_functions_name_says_whether_it_may_lead_to_a_copy_between_gpus() {
        use PeerUse::*;
        for (name, expected) in [
            ("cudaMemcpyAsync_ptsz_v7000", ByAddresses),
            ("cuMemcpyDtoD_v2", ByAddresses),
            ("cuMemcpyHtoDAsync_v2", Never),
            ("cudaMemsetAsync_v3020", Never),
            ("cudaDeviceCanAccessPeer_v4000", Never),
            ("cudaMalloc_v3020", Never),
            ("cudaMemcpyPeerAsync_v4000", Possible),
            ("cuMemcpyBatchAsync_v2", Possible),
            ("cudaDeviceEnablePeerAccess_v4000", Possible),
            ("cuIpcOpenMemHandle_v2", Possible),
            ("cuMemImportFromShareableHandle", Possible),
            ("cuGraphAddMemcpyNode", Possible),
        ] {
            assert_eq!(PeerUse::of(&ApiFunction::named(name)), expected, "{name}");
        }
    }
}
