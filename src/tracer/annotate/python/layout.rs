//! The byte offsets of the fields that we read, in each version of CPython on a 64-bit machine.
//!
//! ```text
//! thread state ──► frame ──caller──► frame ──► …
//!                    ├─ position
//!                    └─ code ──► file, name, first line, line table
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
    /// A number that no other code object has had, in the versions that have one.
    pub code_version: Option<usize>,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    pub string_headers: [usize; 2],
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
/// The length of a `str` or of a `bytes`.
pub const LENGTH: usize = 16;
pub const STRING_STATE: usize = 32;
/// This bit of a string's state is set if its characters follow its header.
pub const IS_COMPACT: u8 = 1 << 5;
/// This bit of a string's state is set if all its characters are ASCII.
pub const IS_ASCII: u8 = 1 << 6;
pub const BYTES_DATA: usize = 32;
/// How far `_co_firsttraceable` lies before the bytecode.
pub const FIRST_TRACEABLE_BEFORE_BYTECODE: usize = 16;
pub const OWNED_BY_GENERATOR: u8 = 1;
/// A frame whose owner is this number or higher only marks where C called into Python.
pub const OWNED_BY_INTERPRETER: u8 = 3;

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
    code_version: None,
    string_headers: [48, 72],
};
const V3_10: PythonLayout =
    PythonLayout { position: BytecodePosition::Index { at: 96, unit: 2 }, ..V3_9 };
const V3_11: PythonLayout = PythonLayout {
    top_frame: 56,
    in_c_frame: Some(8),
    caller: 48,
    position: BytecodePosition::Pointer { at: 56, bytecode: 184, owner: 69 },
    file: 112,
    name: 128,
    first_line: 72,
    line_table: 136,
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
    ..V3_11
};
const V3_13: PythonLayout = PythonLayout {
    top_frame: 72,
    in_c_frame: None,
    position: BytecodePosition::Pointer { at: 56, bytecode: 200, owner: 70 },
    ..V3_12
};
const V3_14: PythonLayout = PythonLayout {
    position: BytecodePosition::Pointer { at: 56, bytecode: 208, owner: 74 },
    ..V3_13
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
        _ => None,
    }
}

#[cfg(test)]
mod tests {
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
}
