//! Operators, with their inputs' shapes and types.
//!
//! Most operators never reach the GPU. So each is only noted as it starts, and written once a GPU
//! call is made inside it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::record::{Record, Tensor};
use crate::os::clock;
use crate::trace::activity::{Arg, NameCache, Nanos, name_from_bytes, operator};
use crate::tracer::intake::{Entry, Intake, Operator};

const MAX_DEPTH: usize = 256;
const MAX_TENSORS: usize = 16;
const MAX_DIMENSIONS: usize = 16;
/// In place of a tensor's number of dimensions.
const NO_SHAPE: i64 = -1;

/// Set where no backend tells us of GPU calls as they are made.
pub static KEEPS_ALL: AtomicBool = AtomicBool::new(false);

thread_local! {
    static OPEN: RefCell<OpenOperators> = RefCell::default();
}

#[derive(Default)]
struct OpenOperators {
    /// From the outermost.
    stack: Vec<Open>,
    /// How many of them are in the journal.
    written: usize,
    /// For each: its name, a zero, and for each input words for its type, dimensions and sizes.
    bytes: Vec<u8>,
    described: NameCache<Arc<Operator>>,
}

struct Open {
    id: u64,
    start: Nanos,
    bytes: std::ops::Range<usize>,
}

#[inline]
pub fn on_start(record: &Record, intake: &'static Intake) {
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

/// These are very common, and never use the GPU.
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
    fn push(&mut self, name: &[u8], record: &Record) {
        if self.stack.len() == MAX_DEPTH || record.is_async() {
            return;
        }
        let start = self.bytes.len();
        self.bytes.extend_from_slice(name);
        self.bytes.push(0);
        for Tensor { dtype, sizes } in record.tensors().take(MAX_TENSORS) {
            let sizes = sizes.filter(|sizes| sizes.len() <= MAX_DIMENSIONS);
            let head = [dtype.into(), sizes.map_or(NO_SHAPE, |sizes| sizes.len() as i64)];
            for word in head.iter().chain(sizes.unwrap_or_default()) {
                self.bytes.extend_from_slice(&word.to_ne_bytes());
            }
        }
        let bytes = start..self.bytes.len();
        self.stack.push(Open { id: record.id(), start: clock::now(), bytes });
    }

    #[inline]
    fn write(&mut self, intake: &'static Intake) {
        let emits_nvtx = || super::PyTorch::found().is_some_and(|it| it.emits_nvtx());
        if self.written == self.stack.len() || emits_nvtx() {
            return;
        }
        for Open { id, start, bytes } in &self.stack[self.written..] {
            let operator = self.described.get_or_make(&self.bytes[bytes.clone()], describe);
            intake.write(&[], Entry::OperatorBegin { time: *start, number: *id, operator });
        }
        self.written = self.stack.len();
    }

    #[inline]
    fn end(&mut self, id: u64) {
        let Some(index) = self.stack.iter().rposition(|open| open.id == id) else { return };
        self.bytes.truncate(self.stack[index].bytes.start);
        // Any that are still open inside it would never be ended on this thread.
        for open in self.stack[index.min(self.written)..self.written].iter().rev() {
            super::end_scope(open.id);
        }
        self.stack.truncate(index);
        self.written = self.written.min(index);
    }
}

#[cold]
fn describe(bytes: &[u8]) -> Arc<Operator> {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let [name, inputs] = [(); 2].map(|()| parts.next().unwrap_or_default());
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
    let args = (!types.is_empty())
        .then(|| [list(operator::SHAPES, shapes), list(operator::TYPES, types)].into());
    let name = name.strip_prefix(operator::EVALUATION.as_bytes()).unwrap_or(name);
    Arc::new(Operator { name: name_from_bytes(name), args })
}

/// For a `c10::ScalarType`, whose numbers never change since saved models have them.
fn type_name(dtype: i64) -> String {
    const NAMES: &str = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 \
        complex128 bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 \
        bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64";
    NAMES.split(' ').nth(dtype as usize).map_or_else(|| format!("type {dtype}"), str::to_owned)
}
