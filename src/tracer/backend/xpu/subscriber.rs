//! Lets PTI see SYCL's calls.
//!
//! SYCL reports its calls to XPTI subscribers, which it takes from the environment once, before it
//! starts Level Zero. SYCL cannot load the PTI of Intel's wheels, which does not find its own
//! dependencies. So our library is the subscriber. It loads PTI, and forwards the start of each
//! stream of events.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::path::Path;

use super::locate::{self, DISPATCHER};
use super::{loader, pti};
use crate::os::library::{self, Library};
use crate::os::log::log;
use crate::os::per_process::PerProcess;
use crate::os::process;
use crate::tracer::backend::vendor::Injection;

/// The name under which our library is given to SYCL. PTI ignores SYCL unless the subscriber's name
/// contains "libpti".
pub const LINK_NAME: &str = "libpti_gpufetto.so";

const SUBSCRIBERS: &str = "XPTI_SUBSCRIBERS";
const FRAMEWORK: &str = "XPTI_FRAMEWORK_DISPATCHER";
const ENABLE: &str = "XPTI_TRACE_ENABLE";
const LAYERS: &str = "UR_ENABLE_LAYERS";
pub const VARIABLES: [&str; 4] = [SUBSCRIBERS, FRAMEWORK, ENABLE, LAYERS];

/// PTI's entry points as a subscriber.
pub struct PtiSubscriber {
    pub init: unsafe extern "C" fn(u32, u32, *const c_char, *const c_char),
    pub query_detail: Option<unsafe extern "C" fn(*const c_char, *mut c_void) -> bool>,
}

/// Sets the variables that make SYCL load us as its subscriber, unless they name another tool.
/// `links` is the folder that has our library under [`LINK_NAME`].
pub fn subscribe(injection: &mut Injection, links: &Path) {
    const TRACING: &str = "UR_LAYER_TRACING";
    let other = injection.get(SUBSCRIBERS);
    if !other.is_empty() && !other.contains("libpti") {
        let warning = format!("{SUBSCRIBERS} has {other}, so SYCL's own calls are not recorded");
        injection.warnings.push(warning);
        return;
    }
    injection.set(SUBSCRIBERS, links.join(LINK_NAME).to_string_lossy().into_owned());
    injection.set(FRAMEWORK, DISPATCHER.to_owned());
    injection.set(ENABLE, "1".to_owned());
    match injection.get(LAYERS) {
        layers if layers.is_empty() => injection.set(LAYERS, TRACING.to_owned()),
        layers if !layers.contains(TRACING) => injection.set(LAYERS, format!("{layers},{TRACING}")),
        _ => {}
    }
}

/// Loads PTI without starting it. If that fails, the backend says so when a session starts.
pub fn load_once(setting: Option<&Path>) -> Option<&'static PtiSubscriber> {
    static SUBSCRIBER: PerProcess<Option<PtiSubscriber>> = PerProcess::empty();
    let load_or_log = || match load(setting) {
        Ok(subscriber) => Some(subscriber),
        Err(why) => {
            log!(DEBUG, "{why}");
            None
        }
    };
    SUBSCRIBER.get_or_init(load_or_log).as_ref()
}

fn load(setting: Option<&Path>) -> Result<PtiSubscriber, String> {
    load_level_zero_as_sycl_would();
    let pti = pti::load_library(setting)?;
    // SAFETY: these are the signatures in XPTI's header.
    unsafe {
        Ok(PtiSubscriber {
            init: pti.function("xptiTraceInit")?,
            query_detail: pti.function("xptiQuerySubscriberStreamDetailLevel").ok(),
        })
    }
}

/// PTI is about to load Level Zero, and must get the copy that SYCL would have got. After
/// `LD_LIBRARY_PATH`, SYCL looks in its own folder, where PTI does not.
fn load_level_zero_as_sycl_would() {
    let sycl = process::mapped_library("libsycl.so");
    let beside_sycl = sycl.and_then(|sycl| sycl.parent().map(Path::to_owned));
    if loader::loaded().is_none()
        && let Some(path) =
            locate::file(library::search_path().chain(beside_sycl), &[loader::LIBRARY_NAME])
    {
        // If this fails, PTI searches for the loader in its own way.
        let _ = Library::load(&path);
    }
}
