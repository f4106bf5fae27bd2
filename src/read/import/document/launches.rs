//! Tells what the calls of a document do, where their names do not say so.

use std::num::NonZeroU64;

use rustc_hash::FxHashMap;

use super::model::{Document, EventKind};
use crate::trace::activity::{Api, Role, WorkKind};

/// Gives the role of a launch to each call that has the correlation id of some work, unless a
/// call with that id has a role already.
///
/// This goes by id and not by name, because a function such as an allocator may launch work only
/// now and then, and its other calls must not count as launches whose work is missing.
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
    for event in &mut document.events {
        if let (EventKind::Call(role @ Role::Other), Some(id)) =
            (&mut event.kind, event.correlation)
            && let Some(&assigned) = roles.get(&id)
        {
            *role = assigned;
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
