//! Reads the calling thread's own frames out of CPython's memory.
//!
//! This code never takes the GIL, because the GIL's holder may be waiting for a lock that our
//! caller holds. It does not need the GIL either: only this thread changes its frames, and the
//! frames keep their code objects alive.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::hash::{BuildHasher, Hash, Hasher};
use std::slice;

use rustc_hash::{FxBuildHasher, FxHasher};

use super::layout::{self, BytecodePosition, PythonLayout};
use super::string::{self, Characters, StringForm};
use crate::os::library::{Library, c_bytes, function_table};
use crate::os::memory::ForeignObject;
use crate::os::process;

function_table! {
    /// The functions of CPython that we call. They can all be called without the GIL.
    PythonFunctions {
        version = "Py_GetVersion"() -> *const c_char;
        is_initialized = "Py_IsInitialized"() -> c_int;
        own_thread = "PyGILState_GetThisThreadState"() -> Option<ForeignObject>;
        main_interpreter = "PyInterpreterState_Main"() -> Option<ForeignObject>;
        first_thread = "PyInterpreterState_ThreadHead"(ForeignObject) -> Option<ForeignObject>;
        line_at = "PyCode_Addr2Line"(ForeignObject, c_int) -> c_int;
    }
}

/// The CPython in this process, if it is a build whose layout we know.
pub struct Interpreter {
    functions: PythonFunctions,
    pub layout: &'static PythonLayout,
    /// The address of `PyCode_Type`, which tells a code object from other objects.
    pub code_type: usize,
    /// The address of `_PyRuntime`.
    pub runtime: Option<usize>,
}

/// Iterates over the calling thread's frames, innermost first, as `sys._getframe` sees them.
#[derive(Clone)]
pub struct RawFrames<'stack> {
    interpreter: &'stack Interpreter,
    next: Option<ForeignObject>,
}

/// One Python frame of the calling thread.
///
/// `'stack` is one call of [`Interpreter::with_frames`], during which the frame keeps its code
/// object alive. The pointer inside it keeps it from being sent to another thread.
#[derive(Clone, Copy)]
pub struct RawFrame<'stack> {
    interpreter: &'stack Interpreter,
    code: ForeignObject,
    /// How far the frame has come in its bytecode, in bytes.
    offset: c_int,
}

impl Interpreter {
    /// Looks for CPython, and returns `None` if the process has none. The error names a build that
    /// we cannot read.
    ///
    /// Looking in the executable takes the loader's lock, and the answer never changes, so only
    /// the first search does it.
    pub fn find(is_first_search: bool) -> Option<Result<Self, String>> {
        let with_functions =
            |library| Some((PythonFunctions::from_library(&library).ok()?, library));
        let in_executable = if is_first_search { with_functions(Library::program()) } else { None };
        let (functions, library) = in_executable.or_else(|| {
            with_functions(Library::already_loaded(process::mapped_library("libpython3")?)?)
        })?;
        // SAFETY: `Py_GetVersion` returns a static, terminated string.
        let version = String::from_utf8_lossy(unsafe { c_bytes((functions.version)()) });
        let version = version.split(' ').next().unwrap_or_default();
        let code_type = library.address("PyCode_Type")?;
        let runtime = library.address("_PyRuntime");
        // Objects have a longer header in these two kinds of build. Each kind exports a symbol
        // that no other build has.
        Some(if library.has("_Py_DecRefShared") {
            Err(format!("free-threaded Python {version}"))
        } else if library.has("PyModule_Create2TraceRefs") {
            Err(format!("Python {version} built with Py_TRACE_REFS"))
        } else {
            let layout = layout::of_version(version).ok_or_else(|| format!("Python {version}"));
            layout.map(|layout| Self { functions, layout, code_type, runtime })
        })
    }

    /// Returns the address of the main interpreter's state, or `None` before Python is initialized
    /// and once it has begun to shut down. Any thread may call this.
    pub fn main_state(&self) -> Option<usize> {
        // SAFETY: each function only reads one field of static memory.
        unsafe {
            if (self.functions.is_initialized)() == 0 {
                return None;
            }
            (self.functions.main_interpreter)().map(ForeignObject::address)
        }
    }

    /// Calls `read` with the calling thread's frames.
    ///
    /// Those frames cannot end before this function returns, because they are its callers. `read`
    /// has to accept any lifetime, so it cannot keep a frame for longer than that.
    #[inline]
    pub fn with_frames<T>(&self, read: impl for<'stack> FnOnce(RawFrames<'stack>) -> T) -> T {
        read(RawFrames { interpreter: self, next: self.top_frame() })
    }

    /// Returns the calling thread's innermost frame.
    #[inline]
    fn top_frame(&self) -> Option<ForeignObject> {
        // SAFETY: the function takes no arguments, and may be called at any time.
        let thread = unsafe { (self.functions.own_thread)() }?;
        if !self.is_alive(thread) {
            return None;
        }
        let follow = |from: ForeignObject, offset| {
            // SAFETY: `from` is the thread's state, or the `_PyCFrame` that the state points to,
            // and this version has a pointer at `offset` in it.
            //
            // It is not guaranteed that the state is still allocated. At shutdown, CPython frees
            // the states (but not the frames) of daemon threads that are still running, and only
            // the GIL could prevent that. If the shutdown gets that far between the last
            // `is_alive` and this read, one word of freed memory is read. The check below then
            // discards the word, so the read does harm only if the allocator has also unmapped
            // the page, which would crash the exiting process.
            let pointer = unsafe { from.read::<Option<ForeignObject>>(offset) }?;
            if self.is_alive(thread) { Some(pointer) } else { None }
        };
        let first = follow(thread, self.layout.top_frame)?;
        self.layout.in_c_frame.map_or(Some(first), |offset| follow(first, offset))
    }

    /// Returns whether CPython has not yet freed the state `thread`.
    ///
    /// A shutdown first clears the flag behind `Py_IsInitialized`, then takes the other threads off
    /// the interpreter's list, and only then frees their states. The thread that is shutting down
    /// stays on the list.
    #[inline]
    fn is_alive(&self, thread: ForeignObject) -> bool {
        let PythonFunctions { is_initialized, main_interpreter, first_thread, .. } = self.functions;
        // SAFETY: each function only reads one field. The first two read static memory, and so
        // does the third from Python 3.11 on. Before 3.11 the interpreter is freed at the very end
        // of a shutdown, so the third has the same race as the read in `top_frame`.
        unsafe {
            is_initialized() != 0
                || main_interpreter().and_then(|main| first_thread(main)) == Some(thread)
        }
    }

    /// Returns the code object that `frame` runs, or `None` if it holds some other object.
    ///
    /// # Safety
    /// `frame` is a live frame of the calling thread, and is not owned by the interpreter.
    #[inline]
    unsafe fn code_of(&self, frame: ForeignObject) -> Option<ForeignObject> {
        // SAFETY: a live frame has this field, and holds a reference to the object in it. Every
        // object has a type.
        unsafe {
            let code = frame.read::<Option<ForeignObject>>(self.layout.code)?.untagged()?;
            if code.read::<usize>(layout::OBJECT_TYPE) != self.code_type {
                return None;
            }
            Some(code)
        }
    }

    /// Returns `None` for a frame that is the interpreter's own, or that has not started yet.
    ///
    /// # Safety
    /// `frame` is a frame of the calling thread, and stays alive for `'stack`.
    #[inline(always)]
    unsafe fn read_frame<'stack>(&'stack self, frame: ForeignObject) -> Option<RawFrame<'stack>> {
        // SAFETY: the frame is alive, and the offsets are those of this version. The fields of its
        // code are read only after `code_of` has checked the object's type.
        unsafe {
            let (code, offset) = match self.layout.position {
                BytecodePosition::Index { at, unit } => {
                    (self.code_of(frame)?, frame.read::<c_int>(at) * unit)
                }
                BytecodePosition::Pointer { at, bytecode, owner } => {
                    let owner = frame.read::<u8>(owner);
                    if owner >= layout::OWNED_BY_INTERPRETER {
                        return None;
                    }
                    let code = self.code_of(frame)?;
                    let offset = frame.read::<usize>(at).wrapping_sub(code.address() + bytecode);
                    let first: c_int =
                        code.read(bytecode - layout::FIRST_TRACEABLE_BEFORE_BYTECODE);
                    if (offset as c_int) < first * 2 && owner != layout::OWNED_BY_GENERATOR {
                        return None;
                    }
                    (code, offset as c_int)
                }
            };
            Some(RawFrame { interpreter: self, code, offset })
        }
    }

    /// Returns a string's characters, and how many bytes each character takes.
    ///
    /// # Safety
    /// `string` is a `str` that lives for `'a`.
    #[inline]
    unsafe fn characters<'a>(&self, string: ForeignObject) -> (&'a [u8], usize) {
        // SAFETY: the string lives for `'a` and never changes. Its state says where its characters
        // are and how wide they are.
        unsafe {
            let StringForm { characters, width } =
                StringForm::of(string.read(layout::STRING_STATE), self.layout);
            let len = string.read::<usize>(layout::LENGTH) * width;
            let bytes = match characters {
                Characters::At(offset) => string.slice(offset, len),
                Characters::BehindPointerAt(at) => slice::from_raw_parts(string.read(at), len),
            };
            (bytes, width)
        }
    }
}

impl<'stack> Iterator for RawFrames<'stack> {
    type Item = RawFrame<'stack>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        while let Some(frame) = self.next {
            // SAFETY: `frame` is the calling thread's top frame or one of its callers, and those
            // stay alive for `'stack`. Each points to its own caller at this offset.
            unsafe {
                self.next = frame.read(self.interpreter.layout.caller);
                if let Some(frame) = self.interpreter.read_frame(frame) {
                    return Some(frame);
                }
            }
        }
        None
    }
}

impl RawFrame<'_> {
    /// Returns a hash that is equal only for frames with the same file, function and line.
    ///
    /// Addresses alone would not do, because a new code object or string often gets the address of
    /// one that was just freed.
    #[inline(always)]
    pub fn fingerprint(self) -> u64 {
        let Self { interpreter, code, offset } = self;
        // SAFETY: the frame keeps its code alive.
        match interpreter.layout.code_version.map_or(0, |at| unsafe { code.read::<u32>(at) }) {
            0 => self.fingerprint_of_contents(),
            // Each subinterpreter numbers its code from 1, so the address is needed too.
            version => FxBuildHasher.hash_one((offset, self.first_line(), version, code.address())),
        }
    }

    /// Does what [`Self::fingerprint`] does, for code that has no version. This is long, and would
    /// spread the loop over the frames across many cache lines.
    #[inline(never)]
    fn fingerprint_of_contents(self) -> u64 {
        let Self { interpreter, code, offset } = self;
        let (layout, mut hasher) = (interpreter.layout, FxHasher::default());
        (offset, self.first_line()).hash(&mut hasher);
        // SAFETY: the frame keeps its code alive, and the code keeps its strings and its line
        // table alive.
        unsafe {
            let table: ForeignObject = code.read(layout.line_table);
            hasher.write(table.slice(layout::BYTES_DATA, table.read(layout::LENGTH)));
            hasher.write(interpreter.characters(code.read(layout.file)).0);
            hasher.write(interpreter.characters(code.read(layout.name)).0);
        }
        hasher.finish()
    }

    #[inline(always)]
    fn first_line(self) -> c_int {
        // SAFETY: the frame keeps its code alive.
        unsafe { self.code.read(self.interpreter.layout.first_line) }
    }

    /// Returns the frame's file, function and line.
    pub fn describe(self) -> (String, String, u32) {
        let Self { interpreter, code, offset } = self;
        // SAFETY: the frame keeps its code alive, and the code keeps its strings alive.
        unsafe {
            let [file, name] = [interpreter.layout.file, interpreter.layout.name].map(|at| {
                let (bytes, width) = interpreter.characters(code.read(at));
                string::decode(bytes, width)
            });
            (file, name, (interpreter.functions.line_at)(code, offset).try_into().unwrap_or(0))
        }
    }
}
