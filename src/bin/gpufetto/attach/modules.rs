//! The libraries in another process, read from its memory. Their files may be in another
//! container, or may have been replaced by an upgrade.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::process::{Mapping, Process};

const PAGE: u64 = 4096;
/// ELF, 64 bits, little-endian.
const MAGIC: [u8; 6] = *b"\x7fELF\x02\x01";
const SEGMENT_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

pub struct AddressSpace {
    pub memory: File,
    pub mappings: Vec<Mapping>,
}

/// A library, or the executable.
pub struct Module<'a> {
    space: &'a AddressSpace,
    pub name: &'a str,
    /// What is added to the addresses in its file.
    bias: u64,
    segments: Vec<Segment>,
}

struct Segment {
    kind: u32,
    flags: u32,
    addresses: Range<u64>,
}

impl AddressSpace {
    /// Needs the same permission as ptrace.
    pub fn open(process: &Process) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(process.path("mem"))?;
        Ok(Self { memory, mappings: process.mappings()? })
    }

    pub fn modules(&self) -> impl Iterator<Item = Module<'_>> {
        // Reading the mapping of a device could have effects.
        let has_code = |first: &Mapping| {
            self.mappings.iter().any(|it| it.file == first.file && it.permissions == "r-xp")
        };
        let firsts = self.mappings.iter().filter(|it| it.offset == 0 && it.file.1 != 0);
        firsts.filter(move |it| has_code(it)).filter_map(|it| Module::at(self, it))
    }

    fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    fn u16(&self, address: u64) -> Option<u16> {
        self.read(address).map(u16::from_le_bytes)
    }

    fn u32(&self, address: u64) -> Option<u32> {
        self.read(address).map(u32::from_le_bytes)
    }

    fn u64(&self, address: u64) -> Option<u64> {
        self.read(address).map(u64::from_le_bytes)
    }
}

impl<'a> Module<'a> {
    fn at(space: &'a AddressSpace, first: &'a Mapping) -> Option<Self> {
        let header = first.addresses.start;
        space.read(header).filter(|magic| *magic == MAGIC)?;
        let (table, count) =
            (header.checked_add(space.u64(header + 32)?)?, space.u16(header + 56)?);
        let segment = |index: u16| {
            let entry = table.checked_add(u64::from(index) * SEGMENT_BYTES)?;
            let (kind, flags) = (space.u32(entry)?, space.u32(entry + 4)?);
            let (start, size) = (space.u64(entry + 16)?, space.u64(entry + 40)?);
            Some(Segment { kind, flags, addresses: start..start.checked_add(size)? })
        };
        let segments = (0..count).map(segment).collect::<Option<Vec<_>>>()?;
        let lowest = segments.iter().find(|it| it.kind == libc::PT_LOAD)?.addresses.start;
        let bias = header.checked_sub(lowest / PAGE * PAGE)?;
        Some(Self { space, name: first.file_name(), bias, segments })
    }

    /// Whether it is one of the parts that the C library comes in.
    pub fn is_glibc(&self) -> bool {
        let stem = self.name.split(['.', '-']).next().unwrap_or_default();
        ["libc", "libpthread", "libdl", "ld"].contains(&stem)
    }

    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        let is_code = |it: &&Segment| it.kind == libc::PT_LOAD && it.flags & libc::PF_X != 0;
        self.segments.iter().filter(is_code).map(|it| self.placed(&it.addresses))
    }

    /// Executable memory that nothing uses: the rest of the page in which its code ends.
    pub fn padding(&self) -> impl Iterator<Item = Range<u64>> {
        self.code().map(|code| code.end..code.end.next_multiple_of(PAGE))
    }

    /// Where it defines the dynamic symbol `name`, by its GNU hash table.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        let space = self.space;
        let (table, symbols, names) =
            (self.dynamic(DT_GNU_HASH)?, self.dynamic(DT_SYMTAB)?, self.dynamic(DT_STRTAB)?);
        let word = |address| space.u32(address).map(u64::from);
        let (bucket_count, first_hashed) = (word(table)?, word(table + 4)?);
        let buckets = table + 16 + 8 * word(table + 8)?;
        let chains = buckets + 4 * bucket_count;
        let hash =
            name.bytes().fold(5381u32, |hash, it| hash.wrapping_mul(33).wrapping_add(it.into()));
        let first = word(buckets + 4 * u64::from(hash).checked_rem(bucket_count)?)?;
        for index in first.. {
            let link = space.u32(chains + 4 * index.checked_sub(first_hashed)?)?;
            let symbol = symbols + index * SYMBOL_BYTES;
            let mut its_name = vec![0; name.len() + 1];
            space.memory.read_exact_at(&mut its_name, names + word(symbol)?).ok()?;
            let is_defined = space.u16(symbol + 6)? != 0;
            if is_defined && its_name.strip_suffix(&[0]) == Some(name.as_bytes()) {
                return self.bias.checked_add(space.u64(symbol + 8)?);
            }
            let is_last_in_bucket = link & 1 != 0;
            if is_last_in_bucket {
                break;
            }
        }
        None
    }

    /// The address that its dynamic section has under `tag`, which the loader has made absolute.
    fn dynamic(&self, tag: u64) -> Option<u64> {
        let section = self.segments.iter().find(|it| it.kind == libc::PT_DYNAMIC)?;
        let entries = self.placed(&section.addresses).step_by(16);
        let mut tags = entries.map_while(|entry| Some((entry, self.space.u64(entry)?)));
        self.space.u64(tags.find(|&(_, it)| it == tag)?.0 + 8)
    }

    fn placed(&self, addresses: &Range<u64>) -> Range<u64> {
        self.bias.wrapping_add(addresses.start)..self.bias.wrapping_add(addresses.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_function_where_the_loader_does() {
        let space = AddressSpace::open(&Process::read(std::process::id()).unwrap()).unwrap();
        let find = |name| space.modules().filter(Module::is_glibc).find_map(|it| it.symbol(name));
        let loaders = gpufetto::internal::os::library::Library::program().address("dlerror");
        assert_eq!(find("dlerror"), Some(loaders.unwrap() as u64));
        assert_eq!((find("dlerro"), find("no_such_function")), (None, None));
    }
}
