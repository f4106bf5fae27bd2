//! Reads and changes the tables of the libraries that are loaded in this process.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use object::NativeEndian;
use object::elf::{
    DT_GNU_HASH, DT_HASH, DT_JMPREL, DT_PLTGOT, DT_PLTRELSZ, DT_RELA, DT_RELASZ, DT_STRTAB,
    DT_SYMTAB, Dyn64, DynamicTag, ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID, Rela64, Sym64,
};
use object::read::elf::{NoteIterator, Sym};

use super::library::c_bytes;

const WORD: usize = size_of::<usize>();

/// A loaded library or executable. It is valid only while the loader's list is locked.
pub struct LoadedObject<'a> {
    pub path: &'a Path,
    pub base: usize,
    headers: &'a [Elf64_Phdr],
}

/// Calls `visit` for each loaded object, with the loader's list locked.
pub fn for_each_object<F: FnMut(&LoadedObject<'_>)>(mut visit: F) {
    unsafe extern "C" fn each<F: FnMut(&LoadedObject<'_>)>(
        info: *mut dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes a loaded object, and passes on the pointer given below.
        unsafe {
            let path = Path::new(OsStr::from_bytes(c_bytes((*info).dlpi_name)));
            let headers = slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into());
            (*visit.cast::<F>())(&LoadedObject { path, base: (*info).dlpi_addr as usize, headers });
        }
        0
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(each::<F>), (&raw mut visit).cast()) };
}

/// Returns how many objects have been unloaded so far. This locks the loader's list for a moment.
pub fn unload_count() -> u64 {
    unsafe extern "C" fn first(info: *mut dl_phdr_info, _: usize, count: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and passes on the pointer given below.
        unsafe { *count.cast() = (*info).dlpi_subs };
        1
    }
    let mut count = 0u64;
    // SAFETY: `count` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut count).cast()) };
    count
}

/// Returns the indices of the symbols that are in the bucket of `name`, in a `DT_GNU_HASH` table.
fn gnu_hash_chain(table: &[u8], name: &CStr) -> Option<Range<usize>> {
    const HEADER_WORDS: usize = 4;
    let (bucket_count, first_symbol) = (word_at(table, 0)?, word_at(table, 1)?);
    // A Bloom filter of 64-bit entries lies between the header and the buckets.
    let buckets = HEADER_WORDS + 2 * word_at(table, 2)?;
    let bucket = (object::elf::gnu_hash(name.to_bytes()) as usize).checked_rem(bucket_count)?;
    let start = word_at(table, buckets + bucket)?;
    // Each symbol has a hash after the buckets, whose lowest bit marks the end of a chain.
    let chain = buckets + bucket_count + start.checked_sub(first_symbol)?;
    let last = (chain..).map_while(|index| word_at(table, index)).position(|hash| hash & 1 == 1)?;
    Some(start..start + last + 1)
}

/// Reads one of the 32-bit words of a hash table.
fn word_at(table: &[u8], index: usize) -> Option<usize> {
    Some(u32::from_ne_bytes(*table.get(4 * index..)?.first_chunk()?) as usize)
}

impl LoadedObject<'_> {
    /// Returns the addresses and the flags of the object's segments of one type.
    pub fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    /// Returns where the loader keeps the addresses of the functions that the object imports. These
    /// slots are inside `PT_GNU_RELRO` only if the object was linked with `-z now`.
    pub fn jump_slots(&self) -> Option<Range<usize>> {
        const RESERVED_SLOTS: usize = 3;
        let start = self.dynamic_value(DT_PLTGOT)?;
        let imports = self.dynamic_value(DT_PLTRELSZ)? / size_of::<Rela64<NativeEndian>>();
        Some(start..start + (RESERVED_SLOTS + imports) * WORD)
    }

    /// Returns the address of the slot through which the object calls the function `name`. That is
    /// among the ordinary relocations if the object was compiled with `-fno-plt`.
    pub fn import_slot_of(&self, name: &CStr) -> Option<usize> {
        self.slot_among(DT_JMPREL, DT_PLTRELSZ, name)
            .or_else(|| self.slot_among(DT_RELA, DT_RELASZ, name))
    }

    /// Searches the relocations whose address and size the dynamic segment has under these tags.
    fn slot_among(&self, table: DynamicTag, size: DynamicTag, name: &CStr) -> Option<usize> {
        let relocations = self.dynamic_value(table)?;
        let count = self.dynamic_value(size)? / size_of::<Rela64<NativeEndian>>();
        let symbols = ptr::with_exposed_provenance::<Elf64_Sym>(self.dynamic_value(DT_SYMTAB)?);
        let names = ptr::with_exposed_provenance::<c_char>(self.dynamic_value(DT_STRTAB)?);
        // A loader that leaves these addresses relative to the base gives ones outside the object.
        if ![relocations, symbols.addr(), names.addr()].iter().all(|&table| self.contains(table)) {
            return None;
        }
        // SAFETY: these are the loaded tables from which the loader binds the slots. Each
        // relocation has the index of a symbol, and each symbol has the offset of a name that ends
        // in a NUL.
        unsafe {
            let first = ptr::with_exposed_provenance::<Rela64<NativeEndian>>(relocations);
            let relocation = slice::from_raw_parts(first, count).iter().find(|relocation| {
                let symbol = &*symbols.add(relocation.r_sym(NativeEndian, false) as usize);
                CStr::from_ptr(names.add(symbol.st_name as usize)) == name
            })?;
            Some(self.base.wrapping_add(relocation.r_offset.get(NativeEndian) as usize))
        }
    }

    /// Returns whether the object itself defines and exports `name`. Unlike `dlopen` and `dlsym`,
    /// this never runs the constructors of an object that is still being loaded.
    pub fn exports(&self, name: &CStr) -> bool {
        self.exported_symbol(name).is_some()
    }

    /// Makes every later lookup of `name` pass over this object. Addresses that have already been
    /// looked up stay valid.
    pub fn hide_export(&self, name: &CStr) -> io::Result<()> {
        let Some(symbol) = self.exported_symbol(name) else { return Ok(()) };
        let value = symbol + mem::offset_of!(Elf64_Sym, st_value);
        // SAFETY: this is an aligned word of the object's symbol table, and the loader takes a
        // symbol whose value is 0 to be undefined.
        unsafe { self.change_word(value, |word| word.store(0, Ordering::SeqCst)) }
    }

    /// Returns the address of the entry that defines `name` in the dynamic symbol table.
    fn exported_symbol(&self, name: &CStr) -> Option<usize> {
        let table = |tag| self.bytes_from(self.dynamic_value(tag)?);
        let (symbols, names) = (table(DT_SYMTAB)?, table(DT_STRTAB)?);
        let (symbols, _) = object::slice_from_bytes::<Sym64<NativeEndian>>(
            symbols,
            symbols.len() / size_of::<Elf64_Sym>(),
        )
        .ok()?;
        let candidates = match table(DT_GNU_HASH) {
            Some(hashes) => gnu_hash_chain(hashes, name)?,
            // The second word of the older hash table is the number of symbols.
            None => 0..word_at(table(DT_HASH)?, 1)?,
        };
        let symbol = symbols.get(candidates)?.iter().find(|symbol| {
            let text = names.get(symbol.st_name(NativeEndian) as usize..).unwrap_or_default();
            !symbol.is_undefined(NativeEndian)
                && symbol.st_value(NativeEndian) != 0
                && text.starts_with(name.to_bytes_with_nul())
        })?;
        Some(ptr::from_ref(symbol).addr())
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(libc::PT_LOAD).any(|(range, _)| range.contains(&address))
    }

    /// Returns the bytes from `address` to the end of its segment, if that segment can be read.
    /// The caller must look only at constant data in them.
    pub fn bytes_from(&self, address: usize) -> Option<&[u8]> {
        let mut readable =
            self.segments(libc::PT_LOAD).filter(|(_, flags)| flags & libc::PF_R != 0);
        let (segment, _) = readable.find(|(range, _)| range.contains(&address))?;
        // SAFETY: the segment is mapped for reading, and stays so while the object is loaded.
        Some(unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(address), segment.end - address)
        })
    }

    /// Returns the program header of the object's first segment of code.
    pub fn code_segment(&self) -> Option<&Elf64_Phdr> {
        self.headers
            .iter()
            .find(|header| header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_X != 0)
    }

    /// Returns the object's build id, which is empty if the linker gave it none.
    pub fn build_id(&self) -> &[u8] {
        let in_segment = |header: &Elf64_Phdr| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            let bytes = self.bytes_from(start)?.get(..header.p_memsz as usize)?;
            let notes =
                NoteIterator::<FileHeader64<_>>::new(NativeEndian, header.p_align, bytes).ok()?;
            let note = notes.map_while(Result::ok).find(|note| {
                note.name() == ELF_NOTE_GNU && note.n_type(NativeEndian) == NT_GNU_BUILD_ID
            })?;
            Some(note.desc())
        };
        let mut segments = self.headers.iter().filter(|header| header.p_type == libc::PT_NOTE);
        segments.find_map(in_segment).unwrap_or_default()
    }

    /// Returns a value of the dynamic segment. The loader has added the base to each address in it.
    fn dynamic_value(&self, tag: DynamicTag) -> Option<usize> {
        let (table, _) = self.segments(libc::PT_DYNAMIC).next()?;
        let first = ptr::with_exposed_provenance::<Dyn64<NativeEndian>>(table.start);
        let count = table.len() / size_of::<Dyn64<NativeEndian>>();
        // SAFETY: the dynamic segment is a loaded array of these entries.
        let entries = unsafe { slice::from_raw_parts(first, count) };
        let entry = entries.iter().find(|entry| entry.d_tag.get(NativeEndian) == tag)?;
        Some(entry.d_val.get(NativeEndian) as usize)
    }

    /// Returns the address and the value of each word that is both in `part` and in a writable
    /// segment.
    pub fn words_in(&self, part: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let data = self.segments(libc::PT_LOAD).filter(|(_, flags)| flags & libc::PF_W != 0);
        let words = data.flat_map(move |(range, _)| {
            range.start.max(part.start).div_ceil(WORD)..range.end.min(part.end) / WORD
        });
        words.map(|index| {
            // SAFETY: the word is in a loaded segment. Other threads may write it meanwhile.
            (index * WORD, unsafe {
                ptr::with_exposed_provenance::<usize>(index * WORD).read_volatile()
            })
        })
    }

    /// Returns the permissions that the loader has given the page at the address `page`.
    fn protection(&self, page: usize, page_size: usize) -> c_int {
        // After relocation, the loader makes every whole page of `PT_GNU_RELRO` read-only.
        let is_sealed = self.segments(libc::PT_GNU_RELRO).any(|(range, _)| {
            (range.start / page_size..range.end / page_size).contains(&(page / page_size))
        });
        let overlaps = |range: &Range<usize>| range.start < page + page_size && page < range.end;
        let flags = self.segments(libc::PT_LOAD).filter(|(range, _)| overlaps(range));
        let flags = flags.fold(0, |all, (_, flags)| all | flags);
        let mut protection = libc::PROT_READ;
        if flags & libc::PF_W != 0 && !is_sealed {
            protection |= libc::PROT_WRITE;
        }
        if flags & libc::PF_X != 0 {
            protection |= libc::PROT_EXEC;
        }
        protection
    }

    /// Lets `change` write to the word at `address`, even if its page is read-only.
    ///
    /// # Safety
    /// `address` is that of an aligned word of this object, and `change` leaves a valid value in
    /// it.
    pub unsafe fn change_word(
        &self,
        address: usize,
        change: impl FnOnce(&AtomicUsize),
    ) -> io::Result<()> {
        let page_size = rustix::param::page_size();
        let page = address / page_size * page_size;
        let protection = self.protection(page, page_size);
        // SAFETY: the word is aligned and belongs to this object. Other threads can go on using its
        // page, because the page never loses a permission that it had.
        unsafe {
            let protect = |protection| match libc::mprotect(
                ptr::with_exposed_provenance_mut(page),
                page_size,
                protection,
            ) {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            };
            protect(protection | libc::PROT_WRITE)?;
            change(AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)));
            protect(protection)
        }
    }
}
