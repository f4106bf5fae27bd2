//! Finds the functions and the lines of native addresses, in the modules' files on this machine.
//!
//! A trace may name any path. So only regular files are opened, a file counts only if it is the
//! build that was traced, and no more of it is read than a fixed limit.

mod dwarf;
mod elf;
mod files;
mod names;

use std::fs::File;
use std::sync::Arc;
use std::thread;

pub use files::ModuleFinder;

use crate::trace::activity::{CodeAddress, CodeOwner, Frame, Module, Name, Symbols};
use elf::ElfFile;

/// No more modules than this are looked up for one trace.
pub const MAX_MODULES: usize = 256;
/// Reading DWARF recurses for each level of inlining.
const STACK_BYTES: usize = 64 << 20;

/// Returns the names that can be found for those of `addresses` that have none. `open` returns a
/// module's file.
pub fn look_up(addresses: &Symbols, mut open: impl FnMut(&Module) -> Option<File>) -> Symbols {
    let mut found = Symbols::default();
    for (module, offsets) in addresses.modules().take(MAX_MODULES) {
        let unnamed = offsets.iter().filter(|(_, frames)| frames.is_empty());
        let offsets = Vec::from_iter(unnamed.map(|(&offset, _)| offset));
        if offsets.is_empty() {
            continue;
        }
        let Some(file) = open(module) else { continue };
        // If a damaged file makes a parser panic, only that file's names are missing.
        let frames = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(STACK_BYTES);
            builder.spawn_scoped(scope, || frames_at(&offsets, module, file)).ok()?.join().ok()?
        });
        for (&offset, frames) in offsets.iter().zip(frames.unwrap_or_default()) {
            if !frames.is_empty() {
                found.set_frames(CodeAddress { module: Arc::clone(module), offset }, frames);
            }
        }
    }
    found
}

/// Returns the frames at each of `offsets`, which are in ascending order.
fn frames_at(offsets: &[u64], module: &Module, file: File) -> Option<Vec<Vec<Frame>>> {
    let elf = ElfFile::of_module(file, module)?;
    let functions = elf.functions_at(offsets);
    // The lines of a framework say little, and its debug information can take gigabytes.
    let wants_lines = CodeOwner::of_module(module) != CodeOwner::Framework;
    let sections = if wants_lines { dwarf::Sections::read(&elf) } else { None };
    let debug_info = sections.as_ref().and_then(dwarf::Sections::parse);
    let frames_of = |(&offset, function): (&u64, Option<Name>)| {
        let mut frames = debug_info.as_ref().map_or_else(Vec::new, |info| info.frames_at(offset));
        match (frames.last_mut(), function) {
            // DWARF lacks the scopes of some functions, and the symbol table has them.
            (Some(outermost), Some(function)) => outermost.function = function,
            (None, Some(function)) => {
                frames.push(Frame { file: Name::default(), function, line: 0 })
            }
            (_, None) => {}
        }
        frames.retain(|frame| !frame.function.is_empty());
        frames
    };
    Some(offsets.iter().zip(functions).map(frames_of).collect())
}
