//! Makes the other libraries in the process call our function in place of a shared library's.
//!
//! Only pointers are changed, each in one atomic store, and never any code.
#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem, ptr, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};
use object::NativeEndian;
use object::elf::{DT_PLTGOT, DT_PLTRELSZ, Dyn64, Rela64};

use super::library::{c_bytes, is_named};

const WORD: usize = size_of::<usize>();

/// The addresses of a library's function, and of the one that is to be called in its place.
#[derive(Clone, Copy)]
pub struct Redirection {
    pub from: usize,
    pub to: usize,
}

/// A loaded library or executable. It is valid only while the loader's list is locked.
struct LoadedObject<'a> {
    path: &'a Path,
    base: usize,
    headers: &'a [Elf64_Phdr],
}

/// Redirects each function by changing its entry in its library's symbol table, which all later
/// lookups use, and the pointers to it that the loader has already bound in other libraries.
///
/// A library whose file name begins with one of `callers` may also have saved such a pointer
/// itself, so all its writable data is searched.
///
/// # Safety
/// The two functions of each redirection have the same signature, and neither is ever unloaded.
pub unsafe fn redirect(redirections: &[Redirection], callers: &[&str]) -> io::Result<()> {
    // The loader lists a library before it has bound it, and we must not make a page read-only
    // while the loader still writes to it. Looking up a symbol waits for the loader, so every
    // library that was listed before the lookup is fully bound after it.
    let mut bound = Vec::new();
    for_each_object(|object| bound.push(object.base));
    let symbols = Vec::from_iter(
        redirections
            .iter()
            .filter_map(|redirection| Some((symbol_of(redirection.from)?, redirection))),
    );
    let mut result = Ok(());
    for_each_object(|object| {
        if !bound.contains(&object.base) {
            return;
        }
        let mut add_to_word = |address, amount| {
            // SAFETY: the word is an aligned word of this object that leads to a `from` function.
            // Afterwards it leads to the `to` function, which has the same signature.
            if let Err(error) = unsafe { object.add_to_word(address, amount) } {
                result = Err(error);
            }
        };
        let mut defines_functions = false;
        for (symbol, redirection) in &symbols {
            if object.segments(libc::PT_LOAD).any(|(range, _)| range.contains(symbol)) {
                add_to_word(symbol + mem::offset_of!(Elf64_Sym, st_value), redirection.distance());
                defines_functions = true;
            }
        }
        if defines_functions {
            return;
        }
        // Reading the data of every library would bring hundreds of megabytes in from the disk.
        let is_caller = callers.iter().any(|caller| is_named(object.path, caller));
        let segments = object.segments(if is_caller { libc::PT_LOAD } else { libc::PT_GNU_RELRO });
        for range in segments.map(|(range, _)| range).chain(object.jump_slots()) {
            for (address, value) in object.words_in(range) {
                if let Some(redirection) =
                    redirections.iter().find(|candidate| candidate.from == value)
                {
                    add_to_word(address, redirection.distance());
                }
            }
        }
    });
    result
}

impl Redirection {
    fn distance(self) -> usize {
        self.to.wrapping_sub(self.from)
    }
}

/// Returns the address of the dynamic symbol table's entry for the function at `function`.
fn symbol_of(function: usize) -> Option<usize> {
    const RTLD_DL_SYMENT: c_int = 1;
    let mut symbol = ptr::null_mut();
    // SAFETY: `Dl_info` is plain pointers, and `dladdr1` only compares the address.
    let start = unsafe {
        let mut info = mem::zeroed::<libc::Dl_info>();
        libc::dladdr1(ptr::without_provenance(function), &mut info, &mut symbol, RTLD_DL_SYMENT);
        info.dli_saddr
    };
    if start.addr() == function && !symbol.is_null() {
        Some(symbol.expose_provenance())
    } else {
        None
    }
}

/// Calls `visit` for each loaded object, with the loader's list locked.
fn for_each_object<F: FnMut(&LoadedObject<'_>)>(mut visit: F) {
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

impl LoadedObject<'_> {
    /// Returns the addresses and the flags of the object's segments of one type.
    fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    /// Returns where the loader keeps the addresses of the functions that the object imports. These
    /// slots are inside `PT_GNU_RELRO` only if the object was linked with `-z now`.
    fn jump_slots(&self) -> Option<Range<usize>> {
        const RESERVED_SLOTS: usize = 3;
        let (table, _) = self.segments(libc::PT_DYNAMIC).next()?;
        let first = ptr::with_exposed_provenance::<Dyn64<NativeEndian>>(table.start);
        let count = table.len() / size_of::<Dyn64<NativeEndian>>();
        // SAFETY: the dynamic segment is a loaded array of these entries.
        let entries = unsafe { slice::from_raw_parts(first, count) };
        let value_of = |tag| {
            let entry = entries.iter().find(|entry| entry.d_tag.get(NativeEndian) == tag)?;
            Some(entry.d_val.get(NativeEndian) as usize)
        };
        // The loader has already added the object's base to `DT_PLTGOT`.
        let start = value_of(DT_PLTGOT)?;
        let imports = value_of(DT_PLTRELSZ)? / size_of::<Rela64<NativeEndian>>();
        Some(start..start + (RESERVED_SLOTS + imports) * WORD)
    }

    /// Returns the address and the value of each word that is both in `part` and in a writable
    /// segment.
    fn words_in(&self, part: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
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

    /// Adds `amount` to the word at `address`, even if its page is read-only.
    ///
    /// # Safety
    /// `address` is that of an aligned word of this object, and the sum is a valid value for it.
    unsafe fn add_to_word(&self, address: usize, amount: usize) -> io::Result<()> {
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
            let word = AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address));
            word.fetch_add(amount, Ordering::SeqCst);
            protect(protection)
        }
    }
}
