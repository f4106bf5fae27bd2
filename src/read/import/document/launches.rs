//! Tells what the calls of a document do, where their names do not say so.

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

use super::model::{Document, EventKind};
use crate::trace::activity::{Api, Role, WorkKind};

/// Gives the role of a launch to each call that has the correlation id of some work, unless a
/// call with that id has a role already.
///
/// With CUDA and HIP, whose launch functions we know, such a call is an exception: an allocator,
/// say, that happened to launch a kernel. With any other API it shows what its function does, so
/// all calls of that name get the role, and one whose work is missing counts as a loss.
pub fn assign_roles(document: &mut Document) {
    let mut roles = FxHashMap::<NonZeroU64, Role>::default();
    for event in &document.events {
        if let (EventKind::Call(Role::Other), Some(id)) = (event.kind, event.correlation) {
            roles.insert(id, Role::Other);
        }
    }
    if roles.is_empty() {
        return;
    }
    for event in &document.events {
        let Some(id) = event.correlation else { continue };
        match event.kind {
            EventKind::Call(Role::Other) => {}
            EventKind::Call(_) => drop(roles.remove(&id)),
            EventKind::Work(work) => match roles.get_mut(&id) {
                Some(role) if document.work(work).kind == WorkKind::Kernel => {
                    *role = Role::LaunchKernel;
                }
                Some(role @ Role::Other) => *role = Role::Transfer,
                _ => {}
            },
            _ => {}
        }
    }
    let goes_by_name = matches!(document.header.api, Some(Api::LevelZero | Api::Custom));
    let mut roles_by_name = FxHashMap::default();
    for event in &mut document.events {
        if event.kind == EventKind::Call(Role::Other)
            && let Some(&role) = event.correlation.and_then(|id| roles.get(&id))
            && role != Role::Other
        {
            event.kind = EventKind::Call(role);
            roles_by_name.entry(event.name).or_insert(role);
        }
    }
    if goes_by_name {
        for event in &mut document.events {
            if event.kind == EventKind::Call(Role::Other)
                && let Some(&role) = roles_by_name.get(&event.name)
            {
                event.kind = EventKind::Call(role);
            }
        }
    }
}

/// Returns the API that a function belongs to, if its prefix tells.
pub fn api_of_function(name: &str) -> Option<Api> {
    if name.starts_with("hip") {
        Some(Api::Hip)
    } else if name.starts_with("cu") {
        Some(Api::Cuda)
    } else {
        None
    }
}
