//! Finds the cgroups whose limits apply to this process.

use std::fs;
use std::path::{Path, PathBuf};

/// Version 2 of cgroups has one hierarchy for all controllers, and its name is empty.
pub const UNIFIED: &str = "";

/// Returns the folders of the process's cgroup and of its ancestors, in the hierarchy of this
/// controller. In a container, the cgroup's path may not exist below the root folder. The root is
/// then the container's own cgroup.
pub fn own_and_ancestors(controller: &str) -> Vec<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        if controllers.split(',').any(|name| name == controller) { Some(path) } else { None }
    });
    let root = Path::new("/sys/fs/cgroup").join(controller);
    own.into_iter()
        .flat_map(|own| Path::new(own).ancestors())
        .map(|group| root.join(group))
        .collect()
}

/// Returns the number on the line of `text` whose first word is `key`. The statistics of cgroups
/// have this form, and so has `/proc/self/status`.
pub fn number_after(key: &str, text: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(
        |mut words| if words.next() == Some(key) { words.next()?.parse().ok() } else { None },
    )
}
