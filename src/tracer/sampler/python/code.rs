//! Reads code objects, and caches them without trusting their addresses.
//!
//! A new code object often gets the address of one that was just freed, and so do its strings. So
//! each cached one has its evidence: the memory that it was read from. A stack may use the entry
//! only if that memory was unchanged while the frame was known to be alive.

use std::iter;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::line_table::LineTable;
use super::memory::{Fields, WORD, copy_of, span};
use crate::os::memory_copier::MemoryCopier;
use crate::trace::activity::{Frame, Name, NameCache};
use crate::tracer::annotate::python::Interpreter;
use crate::tracer::annotate::python::layout::{self, BytecodePosition, PythonLayout};
use crate::tracer::annotate::python::string::{self, Characters, StringForm};

/// The cache is emptied when it holds this many bytes.
const CACHE_BUDGET: usize = 4 << 20;
/// No more of a name is read. This is more than a [`Name`] keeps.
const MAX_CHARACTERS: usize = 17 << 10;
/// No more of a line table is read, so the later instructions of such a function have no line.
const MAX_LINE_TABLE: usize = 1 << 20;

/// What a stack needs of a code object.
pub struct Code {
    pub address: usize,
    header: CodeHeader,
    file: Name,
    name: Name,
    lines: LineTable,
    /// The strings and the line table. They are kept only if the header has no version.
    contents: Contents,
}

/// The fields of a code object that do not change as it runs.
#[derive(PartialEq, Eq)]
struct CodeHeader {
    /// This is 0 before Python 3.12, and once the interpreter has run out of numbers.
    version: i32,
    file: usize,
    name: usize,
    line_table: usize,
    first_line: i32,
    /// The offsets in the bytecode at which a frame counts as started.
    started: Range<i32>,
}

/// Ranges of memory, and the bytes that they held.
#[derive(Default)]
struct Contents {
    ranges: Vec<Range<usize>>,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct CodeCache {
    by_address: FxHashMap<usize, Rc<Code>>,
    size: usize,
    names: NameCache,
}

impl CodeCache {
    /// Returns the code object that is at `address`, or one that was there earlier.
    pub fn get(
        &mut self,
        address: usize,
        python: &Interpreter,
        copier: &mut MemoryCopier,
    ) -> Option<Rc<Code>> {
        if let Some(code) = self.by_address.get(&address) {
            return Some(code.clone());
        }
        let code = Rc::new(Code::read(address, python, &mut self.names, copier)?);
        if self.size > CACHE_BUDGET {
            *self = Self::default();
        }
        self.size += code.size();
        self.by_address.insert(address, code.clone());
        Some(code)
    }

    pub fn forget(&mut self, address: usize) {
        if let Some(code) = self.by_address.remove(&address) {
            self.size -= code.size();
        }
    }
}

impl Code {
    fn read(
        address: usize,
        python: &Interpreter,
        names: &mut NameCache,
        copier: &mut MemoryCopier,
    ) -> Option<Self> {
        let layout = python.layout;
        let header = copy_of(span(address, CodeHeader::size(layout)), copier)?;
        let header = CodeHeader::parse(Fields(&header), python)?;
        let mut contents = Contents::default();
        let file = names.get(contents.read_string(header.file, layout, copier)?.as_bytes());
        let name = names.get(contents.read_string(header.name, layout, copier)?.as_bytes());
        let table = contents.read_bytes(header.line_table, copier)?;
        let lines = LineTable::decode(layout.line_format, table, header.first_line);
        if header.version != 0 {
            contents = Contents::default();
        }
        Some(Self { address, header, file, name, lines, contents })
    }

    /// Returns the ranges whose copy [`Self::matches`] needs.
    pub fn evidence(&self, layout: &PythonLayout) -> impl Iterator<Item = Range<usize>> + Clone {
        let header = span(self.address, CodeHeader::size(layout));
        iter::once(header).chain(self.contents.ranges.iter().cloned())
    }

    /// Takes the copy of [`Self::evidence`] from the start of `copy`, and returns whether it shows
    /// this code object, alive.
    pub fn matches(&self, copy: &mut &[u8], python: &Interpreter) -> bool {
        let (header, rest) = copy.split_at(CodeHeader::size(python.layout));
        let (contents, rest) = rest.split_at(self.contents.bytes.len());
        *copy = rest;
        CodeHeader::parse(Fields(header), python).as_ref() == Some(&self.header)
            && contents == self.contents.bytes
    }

    /// Returns whether a frame that is `offset` bytes into the bytecode has yet to start.
    pub fn is_in_prologue(&self, offset: i32) -> bool {
        offset < self.header.started.start
    }

    /// Returns whether a frame of this code can be `offset` bytes into the bytecode. A new frame
    /// may be one instruction before the first.
    pub fn has_offset(&self, offset: i32) -> bool {
        (-2..self.header.started.end).contains(&offset)
    }

    pub fn frame_at(&self, offset: i32) -> Frame {
        Frame { file: self.file.clone(), function: self.name.clone(), line: self.line_at(offset) }
    }

    pub fn line_at(&self, offset: i32) -> u32 {
        self.lines.line_at(offset)
    }

    fn size(&self) -> usize {
        let names = self.file.len() + self.name.len();
        size_of::<Self>() + names + self.lines.heap_size() + self.contents.bytes.capacity()
    }
}

impl CodeHeader {
    fn size(layout: &PythonLayout) -> usize {
        match layout.position {
            BytecodePosition::Index { .. } => layout.line_table + WORD,
            BytecodePosition::Pointer { bytecode, .. } => bytecode,
        }
    }

    /// Returns `None` unless `object` is a live code object.
    fn parse(object: Fields<'_>, python: &Interpreter) -> Option<Self> {
        let layout = python.layout;
        if object.word(layout::OBJECT_TYPE) != python.code_type || is_freed(object) {
            return None;
        }
        let started = match layout.position {
            BytecodePosition::Index { .. } => i32::MIN..i32::MAX,
            BytecodePosition::Pointer { bytecode, .. } => {
                let first = object.int(bytecode - layout::FIRST_TRACEABLE_BEFORE_BYTECODE);
                let len = i32::try_from(object.word(layout::LENGTH)).ok()?;
                first.checked_mul(2)?..len.checked_mul(2)?
            }
        };
        Some(Self {
            version: layout.code_version.map_or(0, |at| object.int(at)),
            file: object.word(layout.file),
            name: object.word(layout.name),
            line_table: object.word(layout.line_table),
            first_line: object.int(layout.first_line),
            started,
        })
    }
}

/// An object starts with its reference count, which takes 32 bits and may have flags in the top 16.
/// The count is zero while the object is destroyed, and the allocator then puts a pointer there.
fn is_freed(object: Fields<'_>) -> bool {
    let count = object.word(0);
    count == 0 || count >> 32 & 0xffff != 0
}

impl Contents {
    fn read_string(
        &mut self,
        address: usize,
        layout: &PythonLayout,
        copier: &mut MemoryCopier,
    ) -> Option<String> {
        // The evidence leaves out the reference count and the type, which come before the length.
        let header = span(address, layout::STRING_STATE + 1);
        let header = Fields(self.read(header.start + layout::LENGTH..header.end, copier)?);
        let form = StringForm::of(header.byte(layout::STRING_STATE - layout::LENGTH), layout);
        let len = header.word(0).min(MAX_CHARACTERS) * form.width;
        let start = match form.characters {
            Characters::At(offset) => address + offset,
            Characters::BehindPointerAt(offset) => {
                Fields(self.read(span(address + offset, WORD), copier)?).word(0)
            }
        };
        let characters = self.read(span(start, len), copier)?;
        Some(string::decode(characters, form.width))
    }

    fn read_bytes(&mut self, address: usize, copier: &mut MemoryCopier) -> Option<&[u8]> {
        let len = Fields(self.read(span(address.checked_add(layout::LENGTH)?, WORD), copier)?);
        let len = len.word(0).min(MAX_LINE_TABLE);
        self.read(span(address + layout::BYTES_DATA, len), copier)
    }

    fn read(&mut self, range: Range<usize>, copier: &mut MemoryCopier) -> Option<&[u8]> {
        let start = self.bytes.len();
        self.bytes.extend(copy_of(range.clone(), copier)?);
        self.ranges.push(range);
        Some(&self.bytes[start..])
    }
}
