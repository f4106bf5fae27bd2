//! Checks our offsets against the running interpreter, before any of them is trusted.

use super::memory::{Fields, ReadAhead, WORD};
use crate::tracer::annotate::python::Interpreter;
use crate::tracer::annotate::python::layout::{
    self, BytecodePosition, DebugOffsets, FrameStorage, GilPlace, InterpreterLayout, LayoutCheck,
    PythonLayout,
};

/// `_Py_DebugOffsets` starts with these bytes.
const COOKIE: &[u8] = b"xdebugpy";
/// A switch interval is shorter than this many microseconds, which is 12 days. Most pointers are
/// larger.
const MAX_INTERVAL: usize = 1 << 40;

/// Returns the offsets in the interpreter state at `main`. The error names the part that is not
/// where we expect it.
pub fn checked_layout(
    python: &Interpreter,
    main: usize,
    memory: &mut ReadAhead<'_>,
) -> Result<InterpreterLayout, &'static str> {
    let mut offsets = python.layout.interpreter;
    match offsets.check {
        LayoutCheck::Collector { generations, youngest } => {
            if memory.word(main, youngest) != Some(main + generations) {
                return Err("garbage collector");
            }
        }
        LayoutCheck::DebugOffsets(entries) => {
            // The flag's entry is the last of those that we read.
            let table = python.runtime.and_then(|at| memory.read(at, entries.collecting + WORD));
            let table = table.filter(|table| table.0.starts_with(COOKIE)).ok_or("debug offsets")?;
            if !agrees(python.layout, entries, table) {
                return Err("frames");
            }
            offsets.first_thread = table.word(entries.first_thread);
            offsets.gil = GilPlace::BehindPointerAt(table.word(entries.gil_pointer));
            offsets.collecting =
                table.word(entries.collector).wrapping_add(table.word(entries.collecting));
        }
    }
    if !matches!(memory.int(main, offsets.collecting), Some(0 | 1)) {
        return Err("garbage collector");
    }
    let gil = find_gil(python, main, offsets.gil, memory).ok_or("GIL")?;
    if memory.word(gil, layout::GIL_INTERVAL).is_none_or(|interval| interval > MAX_INTERVAL)
        || !matches!(memory.int(gil, layout::GIL_LOCKED), Some(0 | 1))
        || memory.word(gil, layout::GIL_HOLDER).is_none_or(|holder| holder % WORD != 0)
    {
        return Err("GIL");
    }
    Ok(offsets)
}

/// Returns the address of the GIL of the interpreter at `main`.
pub fn find_gil(
    python: &Interpreter,
    main: usize,
    place: GilPlace,
    memory: &mut ReadAhead<'_>,
) -> Option<usize> {
    match place {
        GilPlace::InRuntime(offset) => Some(python.runtime? + offset),
        GilPlace::BehindPointerAt(offset) => memory.word(main, offset),
    }
}

/// Returns whether the interpreter's `table` has our offsets for threads, frames and code.
fn agrees(layout: &PythonLayout, entries: DebugOffsets, table: Fields<'_>) -> bool {
    let (BytecodePosition::Pointer { at, bytecode, owner }, FrameStorage::DataStack { chunk }) =
        (layout.position, layout.frame_storage)
    else {
        return false;
    };
    let pairs = [
        (entries.top_frame, layout.top_frame),
        (entries.pthread, layout.pthread),
        (entries.data_stack_chunk, chunk),
        (entries.caller, layout.caller),
        (entries.position, at),
        (entries.owner, owner),
        (entries.file, layout.file),
        (entries.name, layout.name),
        (entries.line_table, layout.line_table),
        (entries.first_line, layout.first_line),
        (entries.bytecode, bytecode),
    ];
    pairs.into_iter().all(|(entry, ours)| table.word(entry) == ours)
}
