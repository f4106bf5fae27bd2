//! Finds which release of PyTorch the process has, and the offsets of the fields that we read in
//! it.
//!
//! Only releases whose headers were checked are known. Before adding one, run tests/test_offsets.py
//! and tests/test_pytorch.py on it. The default settings use only the offsets in a node, which
//! `node_check` confirms at run time. The others serve `--operators`, and are chosen by the version
//! alone.

use std::fs;
use std::path::PathBuf;

use crate::os::library::{Library, is_named};
use crate::os::process;

/// The minor versions of PyTorch 2 whose layouts we know.
const KNOWN_RELEASES: std::ops::RangeInclusive<u32> = 4..=16;

/// The offset of a `RecordFunction`'s scope, which is the same in every known release.
pub const SCOPE: usize = 96;

/// The byte offsets that differ between releases. They hold for release builds on x86-64.
#[derive(Clone, Copy)]
pub struct PyTorchLayout {
    /// A `RecordFunction`'s pointer to its inputs, which is followed by their number.
    pub inputs: usize,
    /// A `TensorImpl`'s number of dimensions, which is followed by its sizes or a pointer to them.
    pub sizes: usize,
    /// A `TensorImpl`'s element type.
    pub dtype: usize,
    /// The byte of a `TensorImpl` that says whether a subclass computes its sizes.
    pub sizes_policy: usize,
    pub node: NodeLayout,
}

/// The byte offsets in one of autograd's `Node`s.
#[derive(Clone, Copy)]
pub struct NodeLayout {
    /// The node's number among those that its thread has made.
    pub sequence: usize,
    /// PyTorch's id of the thread that made the node.
    pub thread: usize,
    /// Whether a `shared_ptr` holds the node, and not an `intrusive_ptr`. That decides its base
    /// class, and so both offsets.
    pub has_control_block: bool,
}

impl PyTorchLayout {
    /// Returns the layout of PyTorch 2.`minor`.
    pub fn of_release(minor: u32, has_cxx11_abi: bool) -> Self {
        // The older ABI's `std::string` is 24 bytes shorter.
        let inputs = if has_cxx11_abi { 208 } else { 184 };
        let (sizes, sequence) = if minor < 13 { (64, 24) } else { (56, 16) };
        let node = NodeLayout { sequence, thread: sequence + 24, has_control_block: minor < 13 };
        Self { inputs, sizes, dtype: sizes + 104, sizes_policy: sizes + 110, node }
    }
}

/// Returns PyTorch's library and its layout, or `None` if PyTorch has not been imported. The error
/// names a build that we do not know.
pub fn find() -> Option<Result<(Library, PyTorchLayout), String>> {
    let module = process::mapped_files().into_iter().find(|file| {
        is_named(file, "_C.cpython")
            && file.parent().is_some_and(|folder| folder.ends_with("torch"))
    })?;
    let library = Library::already_loaded("libtorch_cpu.so")?;
    Some(layout_of(module, &library).map(|layout| (library, layout)))
}

/// Chooses the layout from the `version.py` that lies beside PyTorch's extension `module`.
fn layout_of(module: PathBuf, library: &Library) -> Result<PyTorchLayout, String> {
    const REPLACED: &str = "a PyTorch whose files have changed since it was imported";
    // The kernel appends " (deleted)" to the path of a file that an upgrade has replaced. The
    // `version.py` on disk then describes another build than the one that is running.
    if !module.exists() {
        return Err(REPLACED.to_owned());
    }
    let version_file = fs::read_to_string(module.with_file_name("version.py")).or(Err(REPLACED))?;
    let value = |name| version_file.lines().find_map(|line| line.strip_prefix(name));
    let version = value("__version__ = ").unwrap_or_default().trim_matches(['\'', '"']);
    let minor = minor_release(version).filter(|minor| KNOWN_RELEASES.contains(minor));
    let minor = minor.ok_or_else(|| format!("PyTorch {version}"))?;
    if value("debug = ") != Some("False") {
        return Err(format!("a debug build of PyTorch {version}"));
    }
    if !cfg!(target_arch = "x86_64") {
        return Err("PyTorch on this processor".to_owned());
    }
    // The C++ ABI shows in the names of symbols that return a `std::string`.
    let has_cxx11_abi = library.has("_ZN2at11show_configB5cxx11Ev");
    if !has_cxx11_abi && !library.has("_ZN2at11show_configEv") {
        return Err(format!("PyTorch {version} with this C++ library"));
    }
    Ok(PyTorchLayout::of_release(minor, has_cxx11_abi))
}

/// Returns the minor version of a release, such as the 11 of "2.11.0+cu130". A build from between
/// releases, such as "2.12.0a0+git1f2", gets `None`.
fn minor_release(version: &str) -> Option<u32> {
    let (minor, patch) = version.split('+').next()?.strip_prefix("2.")?.split_once('.')?;
    // conda-forge appends ".post" and a number to the version of a rebuilt release.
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
