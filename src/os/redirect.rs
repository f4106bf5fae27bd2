//! Makes the other libraries in the process call our function in place of a shared library's.
//!
//! Only pointers are changed, each in one atomic store, and never any code.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, mem, ptr};

use libc::Elf64_Sym;

use super::library::is_named;
use super::loaded_object::for_each_object;

/// The addresses of a library's function, and of the one that is to be called in its place.
#[derive(Clone, Copy)]
pub struct Redirection {
    pub from: usize,
    pub to: usize,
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
            let add = |word: &AtomicUsize| _ = word.fetch_add(amount, Ordering::SeqCst);
            // SAFETY: the word is an aligned word of this object that leads to a `from` function.
            // Afterwards it leads to the `to` function, which has the same signature.
            if let Err(error) = unsafe { object.change_word(address, add) } {
                result = Err(error);
            }
        };
        let mut defines_functions = false;
        for (symbol, redirection) in &symbols {
            if object.contains(*symbol) {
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

/// The pointer through which one library calls one function of another. Changing it affects no
/// other caller.
pub struct ImportSlot(usize);

impl ImportSlot {
    /// Finds the slot for `function` in the library that has the code at `code_in_library`.
    ///
    /// # Safety
    /// That library is fully loaded, and stays loaded for as long as the slot is used.
    pub unsafe fn find(code_in_library: usize, function: &CStr) -> Option<Self> {
        let mut slot = None;
        for_each_object(|object| {
            if object.contains(code_in_library) {
                slot = object.import_slot_of(function);
            }
        });
        slot.map(Self)
    }

    /// Returns the address that the library calls. Before its first call, that may be a stub which
    /// binds the slot and then goes on to the function.
    pub fn target(&self) -> usize {
        // SAFETY: the slot is an aligned word of a library that stays loaded, as `find` requires.
        unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(self.0)) }
            .load(Ordering::SeqCst)
    }

    /// Makes the library call the function at `target`.
    ///
    /// # Safety
    /// That function has the signature of the imported one, and is never unloaded.
    pub unsafe fn set_target(&self, target: usize) -> io::Result<()> {
        let mut result = Ok(());
        for_each_object(|object| {
            if object.contains(self.0) {
                let store = |word: &AtomicUsize| word.store(target, Ordering::SeqCst);
                // SAFETY: the slot is an aligned word of this object, and will hold `target`.
                result = unsafe { object.change_word(self.0, store) };
            }
        });
        result
    }
}
