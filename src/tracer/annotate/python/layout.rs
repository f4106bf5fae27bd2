//! Where each CPython keeps what we read, as byte offsets on a 64-bit machine.
//!
//! ```text
//! thread state ──► frame ──caller──► frame ──► …
//!                    ├─ position
//!                    └─ code ──► file, name, first line, line table
//! ```

pub struct Layout {
    pub top_frame: usize,
    /// Where the thread state points to a `_PyCFrame`, the top frame's place in that.
    pub in_c_frame: Option<usize>,
    pub caller: usize,
    pub code: usize,
    pub position: Position,
    pub file: usize,
    /// The qualified name, which 3.9 and 3.10 do not have: there it is the plain one.
    pub name: usize,
    pub first_line: usize,
    pub line_table: usize,
    /// A number that no other code object has had.
    pub code_version: Option<usize>,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    pub string_headers: [usize; 2],
}

#[derive(Clone, Copy)]
pub enum Position {
    /// An `int`, in units of this many bytes of bytecode.
    Index { at: usize, unit: i32 },
    /// A pointer into the bytecode, which lies inside the code object.
    Pointer { at: usize, bytecode: usize, owner: usize },
}

pub const OBJECT_TYPE: usize = 8;
/// Of a string, and of `bytes`.
pub const LENGTH: usize = 16;
pub const STRING_STATE: usize = 32;
/// These are bits of a string's state.
pub const IS_COMPACT: u8 = 1 << 5;
pub const IS_ASCII: u8 = 1 << 6;
pub const BYTES_DATA: usize = 32;
/// How far `_co_firsttraceable` lies before the bytecode.
pub const FIRST_TRACEABLE_BEFORE_BYTECODE: usize = 16;
pub const OWNED_BY_GENERATOR: u8 = 1;
/// From this owner on, a frame only marks where C called into Python.
pub const OWNED_BY_INTERPRETER: u8 = 3;

const V3_9: Layout = Layout {
    top_frame: 24,
    in_c_frame: None,
    caller: 24,
    code: 32,
    position: Position::Index { at: 104, unit: 1 },
    file: 104,
    name: 112,
    first_line: 40,
    line_table: 120,
    code_version: None,
    string_headers: [48, 72],
};
const V3_10: Layout = Layout { position: Position::Index { at: 96, unit: 2 }, ..V3_9 };
const V3_11: Layout = Layout {
    top_frame: 56,
    in_c_frame: Some(8),
    caller: 48,
    position: Position::Pointer { at: 56, bytecode: 184, owner: 69 },
    file: 112,
    name: 128,
    first_line: 72,
    line_table: 136,
    ..V3_10
};
const V3_12: Layout = Layout {
    in_c_frame: Some(0),
    caller: 8,
    code: 0,
    position: Position::Pointer { at: 56, bytecode: 192, owner: 70 },
    first_line: 68,
    code_version: Some(92),
    string_headers: [40, 56],
    ..V3_11
};
const V3_13: Layout = Layout {
    top_frame: 72,
    in_c_frame: None,
    position: Position::Pointer { at: 56, bytecode: 200, owner: 70 },
    ..V3_12
};
const V3_14: Layout =
    Layout { position: Position::Pointer { at: 56, bytecode: 208, owner: 74 }, ..V3_13 };

/// For a release such as "3.12.1". Alphas and betas may have other layouts.
pub fn of_version(version: &str) -> Option<&'static Layout> {
    match version.rsplit_once('.').filter(|(_, patch)| !patch.contains(['a', 'b']))?.0 {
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

    fn offsets(layout: &Layout) -> Vec<(&'static str, usize)> {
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
            Position::Index { at, .. } => offsets.push(("position", at)),
            Position::Pointer { at, bytecode, owner } => offsets.extend([
                ("position", at),
                ("bytecode", bytecode),
                ("first_traceable", bytecode - FIRST_TRACEABLE_BEFORE_BYTECODE),
                ("owner", owner),
                ("owned_by_generator", OWNED_BY_GENERATOR.into()),
                ("first_owner_without_code", OWNED_BY_INTERPRETER.into()),
            ]),
        }
        offsets.extend(layout.in_c_frame.map(|at| ("in_c_frame", at)));
        offsets.extend(layout.code_version.map(|at| ("code_version", at)));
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
