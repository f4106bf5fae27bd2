//! Reads the calling thread's own frames out of CPython's memory.
//!
//! The GIL is never taken: its holder may be waiting for a lock that we are under. None is needed,
//! since only this thread changes its frames, and they keep their code objects alive.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::slice;

use rustc_hash::FxHasher;

use super::layout::{self, Layout, Position};
use crate::os::library::{Library, c_bytes, function_table};
use crate::os::memory::Foreign;
use crate::os::process;

function_table! {
    /// None of these needs the GIL.
    Functions {
        version = "Py_GetVersion"() -> *const c_char;
        is_initialized = "Py_IsInitialized"() -> c_int;
        own_thread = "PyGILState_GetThisThreadState"() -> Option<Foreign>;
        main_interpreter = "PyInterpreterState_Main"() -> Option<Foreign>;
        first_thread = "PyInterpreterState_ThreadHead"(Foreign) -> Option<Foreign>;
        line_at = "PyCode_Addr2Line"(Foreign, c_int) -> c_int;
    }
}

pub struct Interpreter {
    functions: Functions,
    layout: &'static Layout,
    code_type: usize,
}

/// A frame of the calling thread. It is valid until the thread returns to Python.
#[derive(Clone, Copy)]
pub struct RawFrame {
    code: Foreign,
    /// In bytes of bytecode.
    offset: c_int,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Interpreter {
    /// None if the process has no CPython. The error names a build that we cannot read.
    ///
    /// Asking the executable takes the loader's lock, and what it has never changes. So only the
    /// first search does.
    pub fn find(is_first: bool) -> Option<Result<Self, String>> {
        let with_functions = |library| Some((Functions::from_library(&library).ok()?, library));
        let embedded = || process::mapped_library("libpython3").and_then(Library::already_loaded);
        let (functions, library) = is_first
            .then(Library::program)
            .and_then(with_functions)
            .or_else(|| with_functions(embedded()?))?;
        // SAFETY: the text is static.
        let version = String::from_utf8_lossy(unsafe { c_bytes((functions.version)()) });
        let version = version.split(' ').next().unwrap_or_default();
        let code_type = library.address("PyCode_Type")?;
        // Objects have a longer header in these builds, and only they have these symbols.
        Some(if library.has("_Py_DecRefShared") {
            Err(format!("free-threaded Python {version}"))
        } else if library.has("PyModule_Create2TraceRefs") {
            Err(format!("Python {version} built with Py_TRACE_REFS"))
        } else {
            let layout = layout::of_version(version).ok_or_else(|| format!("Python {version}"));
            layout.map(|layout| Self { functions, layout, code_type })
        })
    }

    /// The calling thread's frames, from the innermost, as `sys._getframe` has them.
    #[inline]
    pub fn frames(&self) -> impl Iterator<Item = RawFrame> {
        // SAFETY: these are the thread's own frames, and the layout is theirs.
        let caller = |frame: &Foreign| unsafe { frame.read(self.layout.caller) };
        // SAFETY: as above.
        let read = |frame| unsafe { self.read_frame(frame) };
        std::iter::successors(self.top_frame(), caller).filter_map(read)
    }

    /// At shutdown, CPython frees the states of daemon threads that are still running, though not
    /// their frames. So what is read from a state counts only if the state was alive afterwards.
    #[inline]
    fn top_frame(&self) -> Option<Foreign> {
        // SAFETY: the function takes nothing, and may be called at any time.
        let thread = unsafe { (self.functions.own_thread)() }.filter(|&it| self.is_alive(it))?;
        let follow = |from: Foreign, offset| {
            // SAFETY: the state was alive a few instructions ago, and the layout is its own.
            unsafe { from.read::<Option<Foreign>>(offset) }.filter(|_| self.is_alive(thread))
        };
        let first = follow(thread, self.layout.top_frame)?;
        self.layout.in_c_frame.map_or(Some(first), |offset| follow(first, offset))
    }

    /// A shutdown first says that it has begun, then unlists the other threads, then frees them.
    #[inline]
    fn is_alive(&self, thread: Foreign) -> bool {
        let Functions { is_initialized, main_interpreter, first_thread, .. } = self.functions;
        // SAFETY: each only reads one field.
        unsafe {
            is_initialized() != 0
                || main_interpreter().and_then(|it| first_thread(it)) == Some(thread)
        }
    }

    /// None for a frame that is the interpreter's own, or has yet to start.
    ///
    /// # Safety
    /// `frame` is one of the calling thread's.
    #[inline]
    unsafe fn read_frame(&self, frame: Foreign) -> Option<RawFrame> {
        // SAFETY: the caller's promise. The code's fields are read once its type is known.
        unsafe {
            let code = || {
                let code = frame.read::<Option<Foreign>>(self.layout.code)?.untagged()?;
                (code.read::<usize>(layout::OBJECT_TYPE) == self.code_type).then_some(code)
            };
            let (code, offset) = match self.layout.position {
                Position::Index { at, unit } => (code()?, frame.read::<c_int>(at) * unit),
                Position::Pointer { at, bytecode, owner } => {
                    let owner = frame.read::<u8>(owner);
                    let code = (owner < layout::OWNED_BY_INTERPRETER).then(code)??;
                    let offset = frame.read::<usize>(at).wrapping_sub(code.address() + bytecode);
                    let first: c_int =
                        code.read(bytecode - layout::FIRST_TRACEABLE_BEFORE_BYTECODE);
                    if (offset as c_int) < first * 2 && owner != layout::OWNED_BY_GENERATOR {
                        return None;
                    }
                    (code, offset as c_int)
                }
            };
            Some(RawFrame { code, offset, _stays_on_its_thread: PhantomData })
        }
    }

    /// Frames with the same fingerprint have the same file, name and line. Addresses would not
    /// do: freed code and strings are often followed by others in the very same places.
    #[inline]
    pub fn fingerprint(&self, RawFrame { code, offset, .. }: RawFrame) -> u64 {
        let (layout, mut hasher) = (self.layout, FxHasher::default());
        // SAFETY: the frame keeps its code alive, and the code its strings and its table.
        unsafe {
            (offset, code.read::<c_int>(layout.first_line)).hash(&mut hasher);
            match layout.code_version.map_or(0, |at| code.read::<u32>(at)) {
                0 => {
                    let table: Foreign = code.read(layout.line_table);
                    hasher.write(table.slice(layout::BYTES_DATA, table.read(layout::LENGTH)));
                    hasher.write(self.characters(code.read(layout.file)).0);
                    hasher.write(self.characters(code.read(layout.name)).0);
                }
                // Each interpreter counts from 1.
                version => (version, code.address()).hash(&mut hasher),
            }
        }
        hasher.finish()
    }

    /// The frame's file, function and line.
    pub fn describe(&self, RawFrame { code, offset, .. }: RawFrame) -> (String, String, u32) {
        // SAFETY: the frame keeps its code alive, and the code its strings.
        unsafe {
            let [file, name] = [self.layout.file, self.layout.name].map(|at| {
                let (bytes, width) = self.characters(code.read(at));
                String::from_iter(bytes.chunks_exact(width).map(character))
            });
            (file, name, (self.functions.line_at)(code, offset).try_into().unwrap_or(0))
        }
    }

    /// A string's characters, and how many bytes each takes.
    ///
    /// # Safety
    /// `string` is a `str` that lives for `'a`.
    #[inline]
    unsafe fn characters<'a>(&self, string: Foreign) -> (&'a [u8], usize) {
        let [ascii_header, header] = self.layout.string_headers;
        // SAFETY: the caller's promise.
        unsafe {
            let state: u8 = string.read(layout::STRING_STATE);
            let width = usize::from(state >> 2 & 7).max(1);
            let len = string.read::<usize>(layout::LENGTH) * width;
            let bytes = match (state & layout::IS_COMPACT != 0, state & layout::IS_ASCII != 0) {
                (true, true) => string.slice(ascii_header, len),
                (true, false) => string.slice(header, len),
                (false, _) => slice::from_raw_parts(string.read(header), len),
            };
            (bytes, width)
        }
    }
}

/// Python keeps the bytes of a path that is not UTF-8 as surrogates, which are no characters.
fn character(little_endian: &[u8]) -> char {
    let number = little_endian.iter().rfold(0, |number, &byte| number << 8 | u32::from(byte));
    char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
}
