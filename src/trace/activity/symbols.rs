//! The addresses in native stacks, and the functions and lines that they stand for.
//!
//! The job records only addresses. Their names are found outside it, and come at the end of a
//! trace.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Frame, Name};

/// An executable or a shared library.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Module {
    /// The path of the file, as the traced process saw it.
    pub path: Name,
    /// The hash by which the linker tells builds apart. It is empty if the file has none.
    pub build_id: Box<[u8]>,
    /// Where the code is in the file, and what must be added to that to give its address. Only
    /// Perfetto's own symbolizer needs these two.
    pub code_offset: u64,
    pub load_bias: u64,
}

impl Module {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// A place in native code, which is the same in every process that loads the module.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CodeAddress {
    pub module: Arc<Module>,
    /// The address as the module's file counts it. It lies inside a call instruction.
    pub offset: u64,
}

impl CodeAddress {
    /// Returns the frame to show while the address has no name, such as `libcuda.so.1+0x2f1c`.
    pub fn unnamed_frame(&self) -> Frame {
        let function = format!("{}+{:#x}", self.module.file_name(), self.offset);
        Frame { file: self.module.path.clone(), function: function.into(), line: 0 }
    }
}

/// Some addresses by module and offset, each with its frames if they are known.
///
/// An address has several frames if functions were inlined there, and the innermost comes first. A
/// frame has no file and no line if its module has no debug information.
#[derive(Clone, Debug, Default)]
pub struct Symbols(BTreeMap<Arc<Module>, BTreeMap<u64, Vec<Frame>>>);

impl Symbols {
    /// An address keeps this many frames.
    pub const MAX_FRAMES: usize = 64;

    /// Adds an address that has no frames yet. Returns whether it is new.
    pub fn add(&mut self, address: &CodeAddress) -> bool {
        let offsets = self.0.entry(address.module.clone()).or_default();
        let count_before = offsets.len();
        offsets.entry(address.offset).or_default();
        offsets.len() > count_before
    }

    pub fn set_frames(&mut self, address: CodeAddress, frames: Vec<Frame>) {
        self.0.entry(address.module).or_default().insert(address.offset, frames);
    }

    /// Returns no frames for an address that has no name.
    pub fn frames(&self, address: &CodeAddress) -> &[Frame] {
        let offsets = self.0.get(&address.module);
        offsets.and_then(|offsets| offsets.get(&address.offset)).map_or(&[], Vec::as_slice)
    }

    /// Adds the addresses to which `other` gives frames.
    pub fn add_named(&mut self, other: &Self) {
        for (module, offsets) in other.modules() {
            for (&offset, frames) in offsets.iter().filter(|(_, frames)| !frames.is_empty()) {
                self.set_frames(CodeAddress { module: module.clone(), offset }, frames.clone());
            }
        }
    }

    pub fn modules(&self) -> impl Iterator<Item = (&Arc<Module>, &BTreeMap<u64, Vec<Frame>>)> {
        self.0.iter()
    }

    /// Returns the module with this path and build id, if one of the addresses is in it.
    pub fn module(&self, path: Name, build_id: Box<[u8]>) -> Option<&Arc<Module>> {
        let least = Module { path, build_id, ..Module::default() };
        let (module, _) = self.0.range::<Module, _>(&least..).next()?;
        if module.path == least.path && module.build_id == least.build_id {
            Some(module)
        } else {
            None
        }
    }
}
