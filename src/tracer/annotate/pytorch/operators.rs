//! Records PyTorch's operators as ranges, with the shapes and types of their inputs.
//!
//! Most operators never reach the GPU. So an operator is only put on a thread-local stack when it
//! starts, and is written to the journal once a GPU call is made inside it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::record_function::{PyTorch, StartingRecord, Tensor};
use crate::os::clock;
use crate::trace::activity::{Arg, NameCache, Nanos, name_from_bytes, operator};
use crate::tracer::intake::{Intake, JournalEntry, Operator};

const MAX_DEPTH: usize = 256;
const MAX_TENSORS: usize = 16;
const MAX_DIMENSIONS: usize = 16;
/// This takes the place of the number of dimensions for a tensor whose shape is not recorded.
const NO_SHAPE: i64 = -1;

/// Whether every operator is written as it starts. That is needed if some backend does not tell us
/// of GPU calls as they are made.
pub static KEEPS_ALL: AtomicBool = AtomicBool::new(false);

thread_local! {
    static OPEN: RefCell<OpenOperators> = RefCell::default();
}

/// The operators that one thread is inside.
#[derive(Default)]
struct OpenOperators {
    /// The outermost operator comes first.
    stack: Vec<OpenOperator>,
    /// How many operators at the start of `stack` have been written to the journal.
    written: usize,
    /// The signatures of the operators in `stack`. A signature is the operator's name and a zero
    /// byte, followed for each tensor by its type, its number of dimensions and its sizes, as
    /// `i64`s.
    signatures: Vec<u8>,
    /// The result of [`describe`] for each signature that this thread has written.
    described: NameCache<Arc<Operator>>,
}

struct OpenOperator {
    id: u64,
    start: Nanos,
    /// Where the operator's signature lies in [`OpenOperators::signatures`].
    signature: std::ops::Range<usize>,
}

#[inline]
pub fn on_start(record: &StartingRecord, intake: &'static Intake) {
    let name = record.name();
    if is_view(name) {
        return;
    }
    with_open(|open| {
        open.push(name, record);
        if KEEPS_ALL.load(Ordering::Relaxed) {
            open.write(intake);
        }
    });
}

#[inline]
pub fn on_end(id: u64) {
    with_open(|open| open.end(id));
}

#[inline]
pub fn on_gpu_call(intake: &'static Intake) {
    with_open(|open| open.write(intake));
}

/// Returns whether the operator only makes a view. Those are very common, and never use the GPU.
#[inline]
fn is_view(name: &[u8]) -> bool {
    let name = name.strip_prefix(b"aten::").unwrap_or_default();
    matches!(name, b"as_strided" | b"view" | b"_unsafe_view" | b"t" | b"transpose" | b"permute")
        || matches!(name, b"expand" | b"select" | b"slice" | b"squeeze" | b"unsqueeze" | b"detach")
}

#[inline]
fn with_open(body: impl FnOnce(&mut OpenOperators)) {
    // This fails only as the thread ends.
    let _ = OPEN.try_with(|open| body(&mut open.borrow_mut()));
}

impl OpenOperators {
    #[inline]
    fn push(&mut self, name: &[u8], record: &StartingRecord) {
        if self.stack.len() == MAX_DEPTH || record.is_async() {
            return;
        }
        let start = self.signatures.len();
        self.signatures.extend_from_slice(name);
        self.signatures.push(0);
        for Tensor { dtype, sizes } in record.tensors().take(MAX_TENSORS) {
            let sizes = sizes.filter(|sizes| sizes.len() <= MAX_DIMENSIONS);
            let head = [dtype.into(), sizes.map_or(NO_SHAPE, |sizes| sizes.len() as i64)];
            for word in head.iter().chain(sizes.unwrap_or_default()) {
                self.signatures.extend_from_slice(&word.to_ne_bytes());
            }
        }
        let signature = start..self.signatures.len();
        self.stack.push(OpenOperator { id: record.id(), start: clock::now(), signature });
    }

    /// Writes the beginnings of the open operators that are not in the journal yet.
    #[inline]
    fn write(&mut self, intake: &'static Intake) {
        let emits_nvtx = || PyTorch::found().is_some_and(PyTorch::emits_nvtx);
        if self.written == self.stack.len() || emits_nvtx() {
            return;
        }
        for OpenOperator { id, start, signature } in &self.stack[self.written..] {
            let operator =
                self.described.get_or_make(&self.signatures[signature.clone()], describe);
            intake.write(&[], JournalEntry::OperatorBegin { time: *start, number: *id, operator });
        }
        self.written = self.stack.len();
    }

    #[inline]
    fn end(&mut self, id: u64) {
        let Some(index) = self.stack.iter().rposition(|open| open.id == id) else { return };
        self.signatures.truncate(self.stack[index].signature.start);
        // Also end the operators that are still open inside this one, since this thread would never
        // see them end.
        for open in self.stack[index.min(self.written)..self.written].iter().rev() {
            super::end_scope(open.id);
        }
        self.stack.truncate(index);
        self.written = self.written.min(index);
    }
}

/// Turns a signature into the name and the args that the trace shows.
#[cold]
fn describe(signature: &[u8]) -> Arc<Operator> {
    let mut parts = signature.splitn(2, |&byte| byte == 0);
    let name = parts.next().unwrap_or_default();
    let inputs = parts.next().unwrap_or_default();
    let mut words = inputs.as_chunks().0.iter().map(|&word| i64::from_ne_bytes(word));
    let (mut shapes, mut types) = (Vec::new(), Vec::new());
    while let (Some(dtype), Some(dimensions)) = (words.next(), words.next()) {
        types.push(type_name(dtype));
        shapes.push(match usize::try_from(dimensions) {
            Ok(dimensions) => format!("{:?}", Vec::from_iter(words.by_ref().take(dimensions))),
            Err(_) => "null".to_owned(),
        });
    }
    let list = |name, items: Vec<String>| Arg::new(name, format!("[{}]", items.join(", ")));
    let args = if types.is_empty() {
        None
    } else {
        Some([list(operator::SHAPES, shapes), list(operator::TYPES, types)].into())
    };
    let name = name.strip_prefix(operator::EVALUATION.as_bytes()).unwrap_or(name);
    Arc::new(Operator { name: name_from_bytes(name), args })
}

/// Returns the name of a `c10::ScalarType`. Its numbers never change, because saved models hold
/// them.
fn type_name(dtype: i64) -> String {
    const NAMES: &str = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 \
        complex128 bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 \
        bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64";
    NAMES.split(' ').nth(dtype as usize).map_or_else(|| format!("type {dtype}"), str::to_owned)
}
