//! Finds the libraries of another process, and their symbols, by reading its memory.
//!
//! Their files are of no use: they may be in another container, or an upgrade may have replaced
//! them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{self, Dyn64, FileHeader64, GnuHashHeader, ProgramHeader64, Sym64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Sym};
use object::{LittleEndian as Le, Pod, U32, pod};

use crate::process::{Mapping, OsProcess};

const PAGE_BYTES: u64 = 4096;

/// The memory of another process, with the mappings that it had when this was opened.
pub struct AddressSpace {
    pub memory: File,
    pub mappings: Vec<Mapping>,
}

/// A shared library or the executable, as it lies in the other process's memory.
pub struct LoadedElf<'a> {
    space: &'a AddressSpace,
    /// The name of its file, without the folder.
    pub name: &'a str,
    /// What the loader added to the addresses in the file.
    load_bias: u64,
    segments: Vec<ProgramHeader64<Le>>,
}

impl AddressSpace {
    /// Opens the memory of `process`, which needs the same permission as ptrace.
    pub fn open(process: &OsProcess) -> io::Result<Self> {
        let memory = File::options().read(true).write(true).open(process.path("mem"))?;
        Ok(Self { memory, mappings: process.mappings()? })
    }

    /// Returns the executable and the libraries that are loaded.
    pub fn modules(&self) -> impl Iterator<Item = LoadedElf<'_>> {
        // Only files with code are read, since reading a device's mapping could have effects.
        let starts_a_module = |first: &&Mapping| {
            let is_its_code =
                |other: &Mapping| other.file == first.file && other.permissions == "r-xp";
            first.offset == 0 && first.file.1 != 0 && self.mappings.iter().any(is_its_code)
        };
        self.mappings.iter().filter(starts_a_module).filter_map(|first| LoadedElf::at(self, first))
    }

    pub fn read_bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    /// Reads element `index` of the array of `T` that starts at `array`.
    fn read<T: Pod>(&self, array: u64, index: u64) -> Option<T> {
        let address = array.checked_add(index.checked_mul(size_of::<T>() as u64)?)?;
        let bytes = self.read_bytes(address, size_of::<T>())?;
        let (value, _) = pod::from_bytes(&bytes).ok()?;
        Some(*value)
    }
}

impl<'a> LoadedElf<'a> {
    /// Reads the headers in a file's first mapping. Returns `None` unless they are those of a
    /// 64-bit, little-endian ELF file.
    fn at(space: &'a AddressSpace, first: &'a Mapping) -> Option<Self> {
        let start = first.addresses.start;
        let header: FileHeader64<Le> = space.read(start, 0)?;
        if !header.is_supported() || !header.is_little_endian() {
            return None;
        }
        let table = start.checked_add(header.e_phoff(Le))?;
        let segments: Vec<ProgramHeader64<Le>> = (0..header.e_phnum(Le))
            .map(|index| space.read(table, index.into()))
            .collect::<Option<_>>()?;
        let lowest = segments.iter().find(|segment| segment.p_type(Le) == elf::PT_LOAD)?;
        let load_bias = start.checked_sub(lowest.p_vaddr(Le) / PAGE_BYTES * PAGE_BYTES)?;
        Some(Self { space, name: first.file_name(), load_bias, segments })
    }

    /// Returns whether this is one of the several libraries that make up glibc.
    pub fn is_glibc(&self) -> bool {
        let stem = self.name.split(['.', '-']).next().unwrap_or_default();
        ["libc", "libpthread", "libdl", "ld"].contains(&stem)
    }

    /// Returns the addresses of its executable segments.
    pub fn code(&self) -> impl Iterator<Item = Range<u64>> {
        let is_code = |segment: &&ProgramHeader64<Le>| {
            segment.p_type(Le) == elf::PT_LOAD && segment.p_flags(Le).contains(elf::PF_X)
        };
        self.segments.iter().filter(is_code).map(|segment| self.addresses_of(segment))
    }

    /// Returns executable memory that nothing uses: the rest of each page in which its code ends.
    pub fn padding(&self) -> impl Iterator<Item = Range<u64>> {
        self.code().map(|code| code.end..code.end.next_multiple_of(PAGE_BYTES))
    }

    /// Returns the address at which it defines the dynamic symbol `name`.
    ///
    /// This walks the GNU hash table itself. `object`'s own lookup needs the section headers,
    /// which the loader does not map.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        let space = self.space;
        let hash_table = self.dynamic_address(elf::DT_GNU_HASH)?;
        let symbols = self.dynamic_address(elf::DT_SYMTAB)?;
        let names = self.dynamic_address(elf::DT_STRTAB)?;

        // The header is followed by a Bloom filter, the buckets, and a hash for each symbol.
        let header: GnuHashHeader<Le> = space.read(hash_table, 0)?;
        let bucket_count = u64::from(header.bucket_count.get(Le));
        let bloom_bytes = u64::from(header.bloom_count.get(Le)) * size_of::<u64>() as u64;
        let buckets = hash_table + size_of_val(&header) as u64 + bloom_bytes;
        let hashes = buckets + bucket_count * size_of::<u32>() as u64;
        let first_hashed_symbol = u64::from(header.symbol_base.get(Le));

        let bucket = u64::from(elf::gnu_hash(name.as_bytes())).checked_rem(bucket_count)?;
        let first_in_bucket = space.read::<U32<Le>>(buckets, bucket)?.get(Le);
        for index in u64::from(first_in_bucket).. {
            // An empty bucket holds 0, which is below the first hashed symbol.
            let hash: U32<Le> = space.read(hashes, index.checked_sub(first_hashed_symbol)?)?;
            let symbol: Sym64<Le> = space.read(symbols, index)?;
            let name_address = names + u64::from(symbol.st_name(Le));
            let its_name = space.read_bytes(name_address, name.len() + 1)?;
            if !symbol.is_undefined(Le) && its_name.strip_suffix(&[0]) == Some(name.as_bytes()) {
                return self.load_bias.checked_add(symbol.st_value(Le));
            }
            let is_last_in_bucket = hash.get(Le) & 1 != 0;
            if is_last_in_bucket {
                break;
            }
        }
        None
    }

    /// Returns the address that the dynamic segment lists under `tag`. The loader has already
    /// added the load bias to it.
    fn dynamic_address(&self, tag: elf::DynamicTag) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.p_type(Le) == elf::PT_DYNAMIC)?;
        let start = self.addresses_of(segment).start;
        for index in 0..segment.p_memsz(Le) / size_of::<Dyn64<Le>>() as u64 {
            let entry: Dyn64<Le> = self.space.read(start, index)?;
            if entry.d_tag(Le) == tag {
                return Some(entry.d_val(Le));
            }
        }
        None
    }

    fn addresses_of(&self, segment: &ProgramHeader64<Le>) -> Range<u64> {
        let start = self.load_bias.wrapping_add(segment.p_vaddr(Le));
        start..start.wrapping_add(segment.p_memsz(Le))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_a_function_where_the_loader_does() {
        let space = AddressSpace::open(&OsProcess::read(std::process::id()).unwrap()).unwrap();
        let glibc = Vec::from_iter(space.modules().filter(LoadedElf::is_glibc));
        let find = |name| glibc.iter().find_map(|module| module.symbol(name));
        let expected = gpufetto::command_line::os::Library::program().address("dlerror");
        assert_eq!(find("dlerror"), Some(expected.unwrap() as u64));
        assert_eq!((find("dlerro"), find("no_such_function")), (None, None));
    }
}
