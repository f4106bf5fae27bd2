//! Which PyTorch the process has, and where that build keeps what we read.
//!
//! Only releases whose headers were checked are known. Before adding one, run tests/test_offsets.py
//! and tests/test_pytorch.py on it. The default settings use only the offsets in a node, which
//! `node_check` confirms at run time. The others serve `--operators`, and rest on the version.

use std::fs;
use std::path::PathBuf;

use crate::os::library::{Library, is_named};
use crate::os::process;

const KNOWN_RELEASES: std::ops::RangeInclusive<u32> = 4..=16;

/// Where every known release has a `RecordFunction`'s scope.
pub const SCOPE: usize = 96;

/// Byte offsets, for release builds on x86-64.
#[derive(Clone, Copy)]
pub struct Layout {
    /// In a `RecordFunction`.
    pub inputs: usize,
    /// In a `TensorImpl`.
    pub sizes: usize,
    pub dtype: usize,
    pub sizes_policy: usize,
    pub node: NodeLayout,
}

/// In one of autograd's `Node`s.
#[derive(Clone, Copy)]
pub struct NodeLayout {
    pub sequence: usize,
    pub thread: usize,
    /// Whether a `shared_ptr` holds the node, and not an `intrusive_ptr`. That decides its base
    /// class, and so both offsets.
    pub has_control_block: bool,
}

impl Layout {
    /// Returns the layout of PyTorch 2.`minor`.
    pub fn of_release(minor: u32, has_cxx11_abi: bool) -> Self {
        // The older ABI's `std::string` is 24 bytes shorter.
        let inputs = if has_cxx11_abi { 208 } else { 184 };
        let (sizes, sequence) = if minor < 13 { (64, 24) } else { (56, 16) };
        let node = NodeLayout { sequence, thread: sequence + 24, has_control_block: minor < 13 };
        Self { inputs, sizes, dtype: sizes + 104, sizes_policy: sizes + 110, node }
    }
}

/// None until PyTorch is imported. The error names a build that we do not know.
pub fn find() -> Option<Result<(Library, Layout), String>> {
    let module = process::mapped_files().into_iter().find(|file| {
        is_named(file, "_C.cpython") && file.parent().is_some_and(|it| it.ends_with("torch"))
    })?;
    let library = Library::already_loaded("libtorch_cpu.so")?;
    Some(layout_of(module, &library).map(|layout| (library, layout)))
}

fn layout_of(module: PathBuf, library: &Library) -> Result<Layout, String> {
    // The kernel appends " (deleted)" to the path of a file that an upgrade has replaced.
    let about = (module.exists().then(|| fs::read_to_string(module.with_file_name("version.py"))))
        .and_then(Result::ok)
        .ok_or("a PyTorch whose files have changed since it was imported")?;
    let value = |name| about.lines().find_map(|line| line.strip_prefix(name));
    let version = value("__version__ = ").unwrap_or_default().trim_matches(['\'', '"']);
    let minor = minor_release(version).filter(|minor| KNOWN_RELEASES.contains(minor));
    let minor = minor.ok_or_else(|| format!("PyTorch {version}"))?;
    if value("debug = ") != Some("False") {
        return Err(format!("a debug build of PyTorch {version}"));
    }
    // The C++ ABI shows in the names of symbols that return a `std::string`.
    let has_cxx11_abi = match ["_ZN2at11show_configB5cxx11Ev", "_ZN2at11show_configEv"] {
        _ if !cfg!(target_arch = "x86_64") => return Err("PyTorch on this processor".to_owned()),
        [newer, _] if library.has(newer) => true,
        [_, older] if library.has(older) => false,
        _ => return Err(format!("PyTorch {version} with this C++ library")),
    };
    Ok(Layout::of_release(minor, has_cxx11_abi))
}

/// The 11 of "2.11.0+cu130". None for a build from between releases, such as "2.12.0a0+git1f2".
fn minor_release(version: &str) -> Option<u32> {
    let (minor, patch) = version.split('+').next()?.strip_prefix("2.")?.split_once('.')?;
    // conda-forge marks its rebuilds so.
    patch.split(".post").next()?.parse::<u32>().ok()?;
    minor.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_release_has_a_number() {
        let releases = ["2.11.0+cu130", "2.9.1", "2.5.1.post108"];
        assert_eq!(releases.map(minor_release), [Some(11), Some(9), Some(5)]);
        let others = ["2.12.0a0+git1f2", "2.12.0.dev20260101+cu130", "3.4.0", ""];
        assert_eq!(others.map(minor_release), [None; 4]);
    }
}
