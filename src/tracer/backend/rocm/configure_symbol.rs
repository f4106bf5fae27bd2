//! Hides our `rocprofiler_configure` from the loader once it has done its job.
//!
//! Every tool exports a function of that name. Ours is preloaded, so that the register library
//! hands out its tables and the SDK finds us. While it can be looked up, it does two kinds of harm:
//!
//! - The SDK searches the file of every loaded library for more tools. Older versions parse each
//!   file whole, which takes seconds.
//! - A tool that is loaded later gets our function when it takes the address of its own. It passes
//!   that to `rocprofiler_force_configure`, and so it is never configured.
//!
//! The register library and the SDK both have a weak reference to the function, which the loader
//! binds as it loads them. So they keep our address after the symbol is hidden.

use std::ffi::CStr;

use super::locate::SDK;
use crate::os::library::is_named;
use crate::os::loaded_object::{LoadedObject, for_each_object};
use crate::os::log::log;

const NAME: &CStr = c"rocprofiler_configure";

/// Returns whether the process has loaded another tool, or another copy of gpufetto.
pub fn is_exported_by_another_library() -> bool {
    let mut is_exported = false;
    for_each_object(|object| is_exported |= !is_ours(object) && object.exports(NAME));
    is_exported
}

/// Hides the symbol ahead of the SDK's start, if the SDK will then still find every tool.
pub fn hide_if_the_sdk_needs_no_search() {
    let mut bound_address = None;
    for_each_object(|object| {
        if is_named(object.path, SDK)
            && let Some(slot) = object.import_slot_of(NAME)
        {
            bound_address = object.words_in(slot..slot + size_of::<usize>()).next();
        }
    });
    let Some((_, function)) = bound_address else { return };
    let mut sdk_has_ours = false;
    for_each_object(|object| sdk_has_ours |= is_ours(object) && object.contains(function));
    if sdk_has_ours && !is_exported_by_another_library() {
        hide();
    }
}

pub fn hide() {
    for_each_object(|object| {
        if is_ours(object)
            && let Err(error) = object.hide_export(NAME)
        {
            log!(DEBUG, "rocprofiler_configure stays visible: {error}");
        }
    });
}

fn is_ours(object: &LoadedObject<'_>) -> bool {
    object.contains(NAME.as_ptr().addr())
}
