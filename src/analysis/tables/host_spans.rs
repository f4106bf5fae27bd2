//! What a trace says about the host's time beside its calls and ranges: the calls of
//! functions that other profilers record, and the time that the tracer itself took.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

use super::call_tree::SourceLine;
use super::meanings::Meanings;
use crate::trace::activity::{CodeOwner, Frame, Interval, Name, Place, Slice, category};
use crate::trace::correlate::parse_python_call;

/// One call of a function of Python or of the operating system. Only long ones are kept.
#[derive(Clone, Copy)]
pub struct FunctionCallRow {
    pub time: Interval,
    pub function: u32,
    pub thread: u32,
}

/// What all the calls of one function have in common.
pub struct Function {
    /// This has the line of the `def`. A built-in function has none.
    pub source: Option<SourceLine>,
    pub meanings: Meanings,
    /// This is true for a function that only passes calls on, and so says nothing about a stall.
    pub is_plumbing: bool,
}

/// The functions of a trace, by the names of their slices.
pub type Functions = IndexMap<Name, Function, FxBuildHasher>;

impl Function {
    pub fn new(name: &str) -> Self {
        let Some(Frame { file, function, line }) = parse_python_call(name) else {
            let is_plumbing = name.starts_with("<built-in") && !name.contains("sleep");
            return Self { source: None, meanings: Meanings::of_range(name), is_plumbing };
        };
        Self {
            meanings: Meanings::of_function(&file, &function),
            is_plumbing: CodeOwner::of(&file) == CodeOwner::Framework,
            source: Some(SourceLine { file, line, function }),
        }
    }
}

/// A time in which the vendor's tracing library says that it, or the driver, held the host up.
#[derive(Clone, Copy)]
pub struct OverheadRow {
    pub time: Interval,
    /// This is an index into the tables' names of overheads.
    pub name: u32,
    /// This is true if the driver loaded or compiled code, as it would in an untraced program too.
    pub is_module_load: bool,
}

/// Returns `None` unless `slice` is an overhead. Otherwise returns whether it loads a module.
pub fn classify_overhead(slice: &Slice) -> Option<bool> {
    let is_overhead = matches!(slice.place, Place::Overhead(_))
        || slice.category.as_deref() == Some(category::OVERHEAD);
    if !is_overhead {
        return None;
    }
    let name = slice.name.to_ascii_lowercase();
    // The host waits for a full command buffer only because it is far ahead of the GPU.
    if name.contains("command buffer full") {
        return None;
    }
    Some(["loading", "compil", "jit"].iter().any(|word| name.contains(word)))
}
