//! The byte offsets of the fields that we read, in each version of CPython on a 64-bit machine.
//!
//! ```text
//! interpreter state ──► GIL ──► holder
//!   │   └─ collecting
//!   ▼
//! thread state ──► frame ──caller──► frame ──► …
//!   │   │            ├─ position
//!   │   │            └─ code ──► file, name, first line, line table
//!   │   └─ data stack: chunk ──► previous chunk ──► …
//!   ▼
//! next thread state
//! ```

/// The offsets that differ between versions.
pub struct PythonLayout {
    /// The thread state's pointer to its innermost frame, or to a `_PyCFrame`.
    pub top_frame: usize,
    /// The `_PyCFrame`'s pointer to the innermost frame, in the versions that have that struct.
    pub in_c_frame: Option<usize>,
    /// A frame's pointer to its caller.
    pub caller: usize,
    /// A frame's pointer to its code object.
    pub code: usize,
    pub position: BytecodePosition,
    /// A code object's file name. The next four fields are in the code object too.
    pub file: usize,
    /// The function's qualified name. Python 3.9 and 3.10 have only its plain name.
    pub name: usize,
    pub first_line: usize,
    pub line_table: usize,
    pub line_format: LineFormat,
    /// A number that no other code object has had, in the versions that have one.
    pub code_version: Option<usize>,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    pub string_headers: [usize; 2],
    /// The thread state's `pthread_t`. This field and the next two serve to read other threads.
    pub pthread: usize,
    pub frame_storage: FrameStorage,
    pub interpreter: InterpreterLayout,
}

/// The format of a line table, named after the field or the document that defines it.
#[derive(Clone, Copy)]
pub enum LineFormat {
    Lnotab,
    Pep626,
    Locations,
}

/// Where frames lie, which decides how to tell a running frame from one that has returned.
#[derive(Clone, Copy)]
pub enum FrameStorage {
    /// Each frame is an object. While it runs, its byte at `state` has the value `executing`.
    Heap { state: usize, executing: u8 },
    /// A thread pushes its frames, except those of generators, on a stack that is made of chunks.
    /// The thread state points to the current chunk at `chunk`.
    DataStack { chunk: usize },
}

/// The offsets in the interpreter state, which a patch release may move.
#[derive(Clone, Copy)]
pub struct InterpreterLayout {
    pub first_thread: usize,
    pub gil: GilPlace,
    /// The `int` that is set while the garbage collector runs.
    pub collecting: usize,
    pub check: LayoutCheck,
}

#[derive(Clone, Copy)]
pub enum GilPlace {
    /// The GIL lies at this offset in `_PyRuntime`.
    InRuntime(usize),
    /// The interpreter state points to the GIL at this offset.
    BehindPointerAt(usize),
}

/// What a running interpreter offers to check our offsets against.
#[derive(Clone, Copy)]
pub enum LayoutCheck {
    /// The collector's pointer at `youngest` points to its own array at `generations`.
    Collector {
        generations: usize,
        youngest: usize,
    },
    DebugOffsets(DebugOffsets),
}

/// Where `_Py_DebugOffsets`, with which `_PyRuntime` starts, lists the offsets of these names.
#[derive(Clone, Copy)]
pub struct DebugOffsets {
    pub first_thread: usize,
    pub gil_pointer: usize,
    /// The collector's offset in the interpreter state.
    pub collector: usize,
    /// The flag's offset in the collector.
    pub collecting: usize,
    pub top_frame: usize,
    pub pthread: usize,
    pub data_stack_chunk: usize,
    pub caller: usize,
    pub position: usize,
    pub owner: usize,
    pub file: usize,
    pub name: usize,
    pub line_table: usize,
    pub first_line: usize,
    pub bytecode: usize,
}

/// How a frame records which instruction it is running. `at` is the offset of that field.
#[derive(Clone, Copy)]
pub enum BytecodePosition {
    /// The field is an `int` that counts units of `unit` bytes of bytecode.
    Index { at: usize, unit: i32 },
    /// The field points into the bytecode, which starts `bytecode` bytes into the code object.
    /// `owner` is the offset of the frame's field that says what owns the frame.
    Pointer { at: usize, bytecode: usize, owner: usize },
}

/// Every object's pointer to its type.
pub const OBJECT_TYPE: usize = 8;
/// The length of a `str`, of a `bytes`, or of the bytecode inside a code object in 2-byte units.
pub const LENGTH: usize = 16;
pub const STRING_STATE: usize = 32;
/// This bit of a string's state is set if its characters follow its header.
pub const IS_COMPACT: u8 = 1 << 5;
/// This bit of a string's state is set if all its characters are ASCII.
pub const IS_ASCII: u8 = 1 << 6;
pub const BYTES_DATA: usize = 32;
/// How far `_co_firsttraceable` lies before the bytecode.
pub const FIRST_TRACEABLE_BEFORE_BYTECODE: usize = 16;
pub const OWNED_BY_THREAD: u8 = 0;
pub const OWNED_BY_GENERATOR: u8 = 1;
/// A frame whose owner is this number or higher only marks where C called into Python.
pub const OWNED_BY_INTERPRETER: u8 = 3;
/// A thread state's pointer to the one before it in the interpreter's list.
pub const PREVIOUS_THREAD: usize = 0;
pub const NEXT_THREAD: usize = 8;
pub const THREAD_INTERPRETER: usize = 16;
/// How far a thread state's pointer to the top of its data stack lies after that to its chunk.
pub const TOP_AFTER_CHUNK: usize = 8;
/// How far a thread state's pointer to the end of its chunk lies after that to the chunk.
pub const LIMIT_AFTER_CHUNK: usize = 16;
pub const PREVIOUS_CHUNK: usize = 0;
/// Where a thread's outermost frame lies in its oldest chunk.
pub const FIRST_FRAME_IN_CHUNK: usize = 32;
/// The GIL's switch interval, in microseconds.
pub const GIL_INTERVAL: usize = 0;
/// The state of the thread that holds the GIL, or that held it last.
pub const GIL_HOLDER: usize = 8;
pub const GIL_LOCKED: usize = 16;
/// From here to its end, the GIL has two condition variables, each with a mutex.
pub const GIL_COND: usize = 32;

const V3_9: PythonLayout = PythonLayout {
    top_frame: 24,
    in_c_frame: None,
    caller: 24,
    code: 32,
    position: BytecodePosition::Index { at: 104, unit: 1 },
    file: 104,
    name: 112,
    first_line: 40,
    line_table: 120,
    line_format: LineFormat::Lnotab,
    code_version: None,
    string_headers: [48, 72],
    pthread: 176,
    frame_storage: FrameStorage::Heap { state: 116, executing: 1 },
    interpreter: InterpreterLayout {
        first_thread: 8,
        gil: GilPlace::InRuntime(352),
        collecting: 816,
        check: LayoutCheck::Collector { generations: 640, youngest: 712 },
    },
};
const V3_10: PythonLayout = PythonLayout {
    position: BytecodePosition::Index { at: 96, unit: 2 },
    line_format: LineFormat::Pep626,
    frame_storage: FrameStorage::Heap { state: 108, executing: 0 },
    ..V3_9
};
const V3_11: PythonLayout = PythonLayout {
    top_frame: 56,
    in_c_frame: Some(8),
    caller: 48,
    position: BytecodePosition::Pointer { at: 56, bytecode: 184, owner: 69 },
    file: 112,
    name: 128,
    first_line: 72,
    line_table: 136,
    line_format: LineFormat::Locations,
    pthread: 152,
    frame_storage: FrameStorage::DataStack { chunk: 296 },
    interpreter: InterpreterLayout {
        first_thread: 16,
        gil: GilPlace::InRuntime(360),
        collecting: 848,
        check: LayoutCheck::Collector { generations: 672, youngest: 744 },
    },
    ..V3_10
};
const V3_12: PythonLayout = PythonLayout {
    in_c_frame: Some(0),
    caller: 8,
    code: 0,
    position: BytecodePosition::Pointer { at: 56, bytecode: 192, owner: 70 },
    first_line: 68,
    code_version: Some(92),
    string_headers: [40, 56],
    pthread: 136,
    frame_storage: FrameStorage::DataStack { chunk: 232 },
    interpreter: InterpreterLayout {
        first_thread: 72,
        gil: GilPlace::BehindPointerAt(384),
        collecting: 312,
        check: LayoutCheck::Collector { generations: 136, youngest: 208 },
    },
    ..V3_11
};
const V3_13: PythonLayout = PythonLayout {
    top_frame: 72,
    in_c_frame: None,
    position: BytecodePosition::Pointer { at: 56, bytecode: 200, owner: 70 },
    pthread: 152,
    interpreter: InterpreterLayout {
        first_thread: 7344,
        gil: GilPlace::BehindPointerAt(16),
        collecting: 7600,
        check: LayoutCheck::DebugOffsets(DebugOffsets {
            first_thread: 72,
            gil_pointer: 112,
            collector: 80,
            collecting: 576,
            top_frame: 184,
            pthread: 192,
            data_stack_chunk: 208,
            caller: 232,
            position: 248,
            owner: 264,
            file: 280,
            name: 296,
            line_table: 304,
            first_line: 312,
            bytecode: 344,
        }),
    },
    ..V3_12
};
const V3_14: PythonLayout = PythonLayout {
    position: BytecodePosition::Pointer { at: 56, bytecode: 208, owner: 74 },
    interpreter: InterpreterLayout {
        check: LayoutCheck::DebugOffsets(DebugOffsets {
            first_thread: 72,
            gil_pointer: 120,
            collector: 88,
            collecting: 656,
            top_frame: 208,
            pthread: 216,
            data_stack_chunk: 232,
            caller: 256,
            position: 272,
            owner: 288,
            file: 320,
            name: 336,
            line_table: 344,
            first_line: 352,
            bytecode: 384,
        }),
        ..V3_13.interpreter
    },
    ..V3_13
};
const V3_15: PythonLayout = PythonLayout {
    pthread: 176,
    frame_storage: FrameStorage::DataStack { chunk: 256 },
    interpreter: InterpreterLayout {
        first_thread: 7336,
        collecting: 7512,
        check: LayoutCheck::DebugOffsets(DebugOffsets {
            first_thread: 72,
            gil_pointer: 120,
            collector: 88,
            collecting: 760,
            top_frame: 208,
            pthread: 240,
            data_stack_chunk: 256,
            caller: 320,
            position: 336,
            owner: 352,
            file: 384,
            name: 400,
            line_table: 408,
            first_line: 416,
            bytecode: 448,
        }),
        ..V3_14.interpreter
    },
    ..V3_14
};

/// Returns the layout of a release such as "3.12.1". Alphas and betas get `None`, because their
/// layouts may differ.
pub fn of_version(version: &str) -> Option<&'static PythonLayout> {
    let (major_minor, patch) = version.rsplit_once('.')?;
    if patch.contains(['a', 'b']) {
        return None;
    }
    match major_minor {
        "3.9" => Some(&V3_9),
        "3.10" => Some(&V3_10),
        "3.11" => Some(&V3_11),
        "3.12" => Some(&V3_12),
        "3.13" => Some(&V3_13),
        "3.14" => Some(&V3_14),
        "3.15" => Some(&V3_15),
        _ => None,
    }
}

#[cfg(test)]
mod tests;
