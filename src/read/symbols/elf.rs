//! Reads the parts of an ELF file that name addresses.
//!
//! The file is read and not mapped, since a mapped file that shrinks would kill us with a signal.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use flate2::read::ZlibDecoder;
use object::elf::{self, CompressionHeader64, FileHeader64, SectionHeader64, Sym64};
use object::read::elf::{CompressionHeader, FileHeader, NoteIterator, SectionHeader, Sym};
use object::{LittleEndian as LE, Pod};

use super::names::readable_name;
use crate::trace::activity::{Module, Name};

/// No larger symbol table is read. This is enough for ten million symbols.
const MAX_SYMBOL_TABLE_BYTES: u64 = 256 << 20;
/// This limits the other small parts, such as a note or the names of the sections.
const MAX_PART_BYTES: u64 = 4 << 20;
const MAX_SYMBOL_BYTES: usize = 16 << 10;

type Header = FileHeader64<LE>;
pub type Section = SectionHeader64<LE>;

/// A 64-bit, little-endian ELF file whose section headers have been read.
pub struct ElfFile {
    file: File,
    size: u64,
    sections: Vec<Section>,
    section_names: Vec<u8>,
}

impl ElfFile {
    /// Returns `None` unless `file` is an ELF file with the build id of `module`.
    pub fn of_module(file: File, module: &Module) -> Option<Self> {
        let size = file.metadata().ok()?.len();
        let mut elf = Self { file, size, sections: Vec::new(), section_names: Vec::new() };
        let header = elf.read(0, size_of::<Header>() as u64)?;
        let header = Header::parse(&*header).ok()?;
        header.endian().ok()?;
        let table_size = u64::from(header.e_shnum(LE)) * size_of::<Section>() as u64;
        elf.sections = table(&elf.read(header.e_shoff(LE), table_size)?)?.to_vec();
        let names = elf.sections.get(usize::from(header.e_shstrndx(LE).0))?;
        elf.section_names = elf.contents(names, MAX_PART_BYTES)?;
        if *elf.build_id().unwrap_or_default() == *module.build_id { Some(elf) } else { None }
    }

    fn build_id(&self) -> Option<Vec<u8>> {
        let section = self.section(".note.gnu.build-id").or(self.section(".note"))?;
        let notes = self.contents(section, MAX_PART_BYTES)?;
        let notes = NoteIterator::<Header>::new(LE, section.sh_addralign(LE), &notes).ok()?;
        let mut notes = notes.map_while(Result::ok);
        let note = notes.find(|note| {
            note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
        })?;
        Some(note.desc().to_vec())
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| {
            let names = self.section_names.get(section.sh_name(LE) as usize..).unwrap_or_default();
            names.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(&[0]))
        })
    }

    /// Returns what a section holds, unless that is more than `max_bytes` or cannot be read.
    pub fn contents(&self, section: &Section, max_bytes: u64) -> Option<Vec<u8>> {
        let (offset, size) = section.file_range(LE)?;
        if size > max_bytes {
            return None;
        }
        let bytes = self.read(offset, size)?;
        if !section.sh_flags(LE).contains(elf::SHF_COMPRESSED) {
            return Some(bytes);
        }
        let (header, packed) = object::from_bytes::<CompressionHeader64<LE>>(&bytes).ok()?;
        let unpacker: Box<dyn Read> = match header.ch_type(LE) {
            _ if header.ch_size(LE) > max_bytes => return None,
            elf::ELFCOMPRESS_ZLIB => Box::new(ZlibDecoder::new(packed)),
            elf::ELFCOMPRESS_ZSTD => Box::new(zstd::Decoder::new(packed).ok()?),
            _ => return None,
        };
        let mut unpacked = Vec::new();
        unpacker.take(header.ch_size(LE)).read_to_end(&mut unpacked).ok()?;
        Some(unpacked)
    }

    /// Returns the name of the function that covers each of `offsets`, which are in ascending
    /// order. A stripped library lists only the functions that it exports, so the nearest symbol
    /// would often be the wrong one.
    pub fn functions_at(&self, offsets: &[u64]) -> Vec<Option<Name>> {
        let with_type = |kind| self.sections.iter().find(|section| section.sh_type(LE) == kind);
        let symbols = with_type(elf::SHT_SYMTAB).or(with_type(elf::SHT_DYNSYM));
        let found = symbols.and_then(|symbols| self.functions_in(symbols, offsets));
        found.unwrap_or_else(|| vec![None; offsets.len()])
    }

    /// Goes through the symbols once, and reads only the names that are needed.
    fn functions_in(&self, section: &Section, offsets: &[u64]) -> Option<Vec<Option<Name>>> {
        let (names, names_size) =
            self.sections.get(section.sh_link(LE) as usize)?.file_range(LE)?;
        let symbols = self.contents(section, MAX_SYMBOL_TABLE_BYTES)?;
        // For each offset, this has the last function that starts between the offset before and it.
        let mut nearest: Vec<Option<&Sym64<LE>>> = vec![None; offsets.len()];
        // Of the names for one function, a global one is the best known.
        let rank = |symbol: &Sym64<LE>| (symbol.st_value(LE), !symbol.is_local());
        for symbol in table::<Sym64<LE>>(&symbols)? {
            if symbol.st_type() == elf::STT_FUNC
                && symbol.st_size(LE) > 0
                && !symbol.is_undefined(LE)
            {
                let index = offsets.partition_point(|&offset| offset < symbol.st_value(LE));
                if let Some(slot) = nearest.get_mut(index)
                    && slot.is_none_or(|other| rank(symbol) > rank(other))
                {
                    *slot = Some(symbol);
                }
            }
        }
        let mut latest = None;
        let name_at = |(&offset, nearest): (&u64, Option<&Sym64<LE>>)| {
            latest = nearest.copied().or(latest);
            let symbol = latest?;
            if offset - symbol.st_value(LE) >= symbol.st_size(LE) {
                return None;
            }
            let start = u64::from(symbol.st_name(LE));
            let size = names_size.checked_sub(start)?.min(MAX_SYMBOL_BYTES as u64);
            let bytes = self.read(names.checked_add(start)?, size)?;
            Some(readable_name(bytes.split(|&byte| byte == 0).next()?))
        };
        Some(offsets.iter().zip(nearest).map(name_at).collect())
    }

    fn read(&self, offset: u64, size: u64) -> Option<Vec<u8>> {
        if offset.checked_add(size)? > self.size {
            return None;
        }
        let mut bytes = vec![0; size as usize];
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}

fn table<T: Pod>(bytes: &[u8]) -> Option<&[T]> {
    object::slice_from_all_bytes(bytes).ok()
}
