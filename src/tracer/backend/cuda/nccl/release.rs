//! Finds out which release of NCCL the program uses, since that decides the order of its launches.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

use crate::os::library::Library;
use crate::os::process;
use crate::tracer::backend::collectives::CommunicatorOrder;

/// These are releases 2.26 and 2.27, as `ncclGetVersion` writes them.
const FIRST_THAT_SORTS: u32 = 22600;
const FIRST_WITH_OUR_PLUGIN: u32 = 22700;

/// The program's NCCL is at least this new. It is 0 while nothing is known.
static VERSION: AtomicU32 = AtomicU32::new(0);

/// Asks the library for its version, unless that is known. This takes the loader's lock, so it is
/// for calls that make a communicator, in which NCCL loads libraries itself.
pub fn look_up() {
    if VERSION.load(Ordering::Relaxed) == 0
        && let Some(version) = version_of_shared_library()
    {
        VERSION.fetch_max(version, Ordering::Relaxed);
    }
}

/// Notes that NCCL has loaded our plugin, which is all that tells of a statically linked copy.
pub fn note_plugin() {
    VERSION.fetch_max(FIRST_WITH_OUR_PLUGIN, Ordering::Relaxed);
}

pub fn communicator_order() -> CommunicatorOrder {
    match VERSION.load(Ordering::Relaxed) {
        0 => CommunicatorOrder::ByIdOrCall,
        FIRST_THAT_SORTS.. => CommunicatorOrder::ById,
        _ => CommunicatorOrder::ByCall,
    }
}

fn version_of_shared_library() -> Option<u32> {
    type GetVersion = unsafe extern "C" fn(&mut u32) -> u32;
    let library = Library::already_loaded(process::mapped_library("libnccl.so")?)?;
    let mut version = 0;
    // SAFETY: the function has this signature, and only writes a constant.
    let status = unsafe { library.function::<GetVersion>("ncclGetVersion").ok()?(&mut version) };
    if status == 0 { Some(version) } else { None }
}
