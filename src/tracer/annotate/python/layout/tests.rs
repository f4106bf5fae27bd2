//! Holds our tables to the files in tests/offsets.

use super::*;

fn offsets(layout: &PythonLayout) -> Vec<(&'static str, usize)> {
    let mut offsets = vec![
        ("object_type", OBJECT_TYPE),
        ("bytes_length", LENGTH),
        ("bytes_data", BYTES_DATA),
        ("string_length", LENGTH),
        ("string_state", STRING_STATE),
        ("is_compact", IS_COMPACT.into()),
        ("is_ascii", IS_ASCII.into()),
        ("ascii_header", layout.string_headers[0]),
        ("compact_header", layout.string_headers[1]),
        ("file", layout.file),
        ("first_line", layout.first_line),
        ("name", layout.name),
        ("line_table", layout.line_table),
        ("top_frame", layout.top_frame),
        ("caller", layout.caller),
        ("code", layout.code),
    ];
    match layout.position {
        BytecodePosition::Index { at, .. } => offsets.push(("position", at)),
        BytecodePosition::Pointer { at, bytecode, owner } => offsets.extend([
            ("position", at),
            ("bytecode", bytecode),
            ("first_traceable", bytecode - FIRST_TRACEABLE_BEFORE_BYTECODE),
            ("owner", owner),
            ("owned_by_generator", OWNED_BY_GENERATOR.into()),
            ("first_owner_without_code", OWNED_BY_INTERPRETER.into()),
        ]),
    }
    if let Some(at) = layout.in_c_frame {
        offsets.push(("in_c_frame", at));
    }
    if let Some(at) = layout.code_version {
        offsets.push(("code_version", at));
    }
    offsets.extend(thread_offsets(layout));
    offsets.extend(interpreter_offsets(layout.interpreter));
    offsets
}

fn thread_offsets(layout: &PythonLayout) -> Vec<(&'static str, usize)> {
    let mut offsets = vec![
        ("first_thread", layout.interpreter.first_thread),
        ("previous_thread", PREVIOUS_THREAD),
        ("next_thread", NEXT_THREAD),
        ("thread_interpreter", THREAD_INTERPRETER),
        ("pthread", layout.pthread),
    ];
    match layout.frame_storage {
        FrameStorage::Heap { state, executing } => {
            offsets.extend([("frame_state", state), ("executing", executing.into())]);
        }
        FrameStorage::DataStack { chunk } => offsets.extend([
            ("data_stack_chunk", chunk),
            ("data_stack_top", chunk + TOP_AFTER_CHUNK),
            ("data_stack_limit", chunk + LIMIT_AFTER_CHUNK),
            ("previous_chunk", PREVIOUS_CHUNK),
            ("first_frame_in_chunk", FIRST_FRAME_IN_CHUNK),
            ("owned_by_thread", OWNED_BY_THREAD.into()),
            ("code_length", LENGTH),
        ]),
    }
    offsets
}

fn interpreter_offsets(layout: InterpreterLayout) -> Vec<(&'static str, usize)> {
    let mut offsets = vec![
        match layout.gil {
            GilPlace::InRuntime(at) => ("gil_in_runtime", at),
            GilPlace::BehindPointerAt(at) => ("gil_pointer", at),
        },
        ("gil_interval", GIL_INTERVAL),
        ("gil_holder", GIL_HOLDER),
        ("gil_locked", GIL_LOCKED),
        ("gil_cond", GIL_COND),
        ("collecting", layout.collecting),
    ];
    match layout.check {
        LayoutCheck::Collector { generations, youngest } => {
            offsets.extend([("generations", generations), ("youngest_generation", youngest)]);
        }
        LayoutCheck::DebugOffsets(debug) => offsets.extend([
            ("debug_first_thread", debug.first_thread),
            ("debug_gil_pointer", debug.gil_pointer),
            ("debug_collector", debug.collector),
            ("debug_collecting", debug.collecting),
            ("debug_top_frame", debug.top_frame),
            ("debug_pthread", debug.pthread),
            ("debug_data_stack_chunk", debug.data_stack_chunk),
            ("debug_caller", debug.caller),
            ("debug_position", debug.position),
            ("debug_owner", debug.owner),
            ("debug_file", debug.file),
            ("debug_name", debug.name),
            ("debug_line_table", debug.line_table),
            ("debug_first_line", debug.first_line),
            ("debug_bytecode", debug.bytecode),
        ]),
    }
    offsets
}

/// tests/test_offsets.py compares each of these files with the real headers.
#[test]
fn the_offsets_are_those_that_the_headers_give() {
    for minor in 0..100 {
        let ours = of_version(&format!("3.{minor}.0")).map(|layout| {
            String::from_iter(offsets(layout).iter().map(|(name, at)| format!("{name} {at}\n")))
        });
        let path = format!("{}/tests/offsets/python-3.{minor}.txt", env!("CARGO_MANIFEST_DIR"));
        assert_eq!(ours, std::fs::read_to_string(path).ok(), "Python 3.{minor}");
    }
}
