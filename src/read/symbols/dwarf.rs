//! Finds the lines and the inlined functions at an address, in a file's debug information.

use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::elf::ElfFile;
use super::names::readable_name;
use crate::trace::activity::{Frame, Symbols, name_from_bytes};

/// A file with more debug information than this gets no lines, which bounds our time and memory.
const MAX_BYTES: u64 = 512 << 20;
/// These sections say where variables are, and what types and macros there are.
const UNUSED: [SectionId; 5] = [
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
    SectionId::DebugTypes,
];

/// The debug sections of one file, in memory.
pub struct Sections(DwarfSections<Vec<u8>>);

/// An index of those sections, which parses a compilation unit when an address first needs it.
pub struct DebugInfo<'a>(addr2line::Context<EndianSlice<'a, LittleEndian>>);

impl Sections {
    pub fn read(elf: &ElfFile) -> Option<Self> {
        let mut room = MAX_BYTES;
        let read = |id: SectionId| match elf.section(id.name()) {
            Some(section) if !UNUSED.contains(&id) => {
                let contents = elf.contents(section, room).ok_or(())?;
                room -= contents.len() as u64;
                Ok::<_, ()>(contents)
            }
            _ => Ok(Vec::new()),
        };
        DwarfSections::load(read).ok().map(Self)
    }

    pub fn parse(&self) -> Option<DebugInfo<'_>> {
        let dwarf = self.0.borrow(|section| EndianSlice::new(section, LittleEndian));
        addr2line::Context::from_dwarf(dwarf).ok().map(DebugInfo)
    }
}

impl DebugInfo<'_> {
    /// Returns the frames at `offset`, innermost first. A function that has no name here gets an
    /// empty one.
    pub fn frames_at(&self, offset: u64) -> Vec<Frame> {
        let mut frames = Vec::new();
        let Ok(mut found) = self.0.find_frames(offset).skip_all_loads() else { return frames };
        while let Ok(Some(addr2line::Frame { function, location, .. })) = found.next() {
            let function = function.map(|function| readable_name(function.name.slice()));
            let place = location.and_then(|location| location.file.zip(location.line));
            let (file, line) = place.unwrap_or_default();
            // The last frame is the function that was not inlined, so it is always kept.
            frames.truncate(Symbols::MAX_FRAMES - 1);
            let file = name_from_bytes(file.as_bytes());
            frames.push(Frame { file, function: function.unwrap_or_default(), line });
        }
        frames
    }
}
