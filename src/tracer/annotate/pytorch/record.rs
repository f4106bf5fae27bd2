//! PyTorch's side of an observer: registering one, and reading the records that it is shown.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::num::NonZeroU64;
use std::{ptr, slice};

use super::autograd::Autograd;
use super::build::{self, Layout};
use crate::os;
use crate::os::library::{c_bytes, function_table};
use crate::os::memory::Foreign;
use crate::os::per_process::PerProcess;
use crate::tracer::intake;

static PYTORCH: PerProcess<PyTorch> = PerProcess::empty();

/// The tag of an [`Input`] that is a tensor.
const TENSOR: u32 = 1;
/// A bit of a tensor's `sizes_policy`.
const HAS_CUSTOM_SIZES: u8 = 8;
/// A tensor with more dimensions than this keeps its sizes on the heap.
const MAX_INLINE_SIZES: usize = 5;

/// `at::RecordScope`.
pub mod scope {
    pub const OPERATOR: u8 = 0;
    pub const RECORD_FUNCTION: u8 = 7;
}

/// Is called on the program's threads, which may or may not hold the GIL.
pub trait Observer {
    /// Only while something is being recorded.
    fn on_start(record: &Record, intake: &'static intake::Intake);

    /// For every record that was started for this observer, even after its removal.
    fn on_end(record: &EndingRecord);
}

/// `at::RecordFunctionCallback`.
#[repr(C)]
pub struct Callback {
    /// C++ returns its `unique_ptr` through a hidden first argument.
    start: unsafe extern "C" fn(*mut *mut c_void, Foreign) -> *mut *mut c_void,
    end: unsafe extern "C" fn(Foreign, *mut c_void),
    probability: f64,
    scopes: [bool; 10],
    needs_inputs: bool,
    needs_outputs_and_ids: [bool; 2],
}
const _: () = assert!(size_of::<Callback>() == 40);

/// `c10::IValue`.
#[repr(C)]
struct Input {
    payload: Option<Foreign>,
    tag: u32,
}

function_table! {
    Functions {
        add = "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"(Callback) -> u64;
        remove = "_ZN2at14removeCallbackEm"(u64);
        name = "_ZNK2at14RecordFunction4nameEv"(Foreign) -> *const c_char;
        is_async = "_ZNK2at14RecordFunction7isAsyncEv"(Foreign) -> bool;
        profiler = "_ZN5torch8profiler4impl12profilerTypeEv"() -> i32;
    }
}

pub struct PyTorch {
    pub autograd: Autograd,
    functions: Functions,
    layout: Layout,
    /// The one `TensorImpl` that stands for a missing tensor.
    undefined: Option<usize>,
}

impl PyTorch {
    /// None until PyTorch is imported. The error names a build that we do not know.
    pub fn find() -> Option<Result<&'static Self, String>> {
        Some(build::find()?.and_then(|(library, layout)| {
            let functions = Functions::from_library(&library)?;
            let undefined = library.address("_ZN3c1019UndefinedTensorImpl10_singletonE");
            let autograd = Autograd::new(&library, layout.node)?;
            Ok(PYTORCH.get_or_init(|| Self { autograd, functions, layout, undefined }))
        }))
    }

    #[inline]
    pub fn found() -> Option<&'static Self> {
        PYTORCH.get()
    }

    /// PyTorch's header forbids this while operators run, but its code takes a lock, and each
    /// thread keeps a copy of the list.
    pub fn add<O: Observer>(&self, scopes: &[u8], needs_inputs: bool) -> Option<NonZeroU64> {
        let callback = Callback {
            start: start::<O>,
            end: end::<O>,
            probability: 1.0,
            scopes: std::array::from_fn(|scope| scopes.contains(&(scope as u8))),
            needs_inputs,
            needs_outputs_and_ids: [false; 2],
        };
        // SAFETY: the layout is checked, and our library is never unloaded.
        NonZeroU64::new(unsafe { (self.functions.add)(callback) })
    }

    pub fn remove(&self, handle: NonZeroU64) {
        // SAFETY: any number will do.
        unsafe { (self.functions.remove)(handle.get()) }
    }

    /// Whether the calling thread is under `emit_nvtx`, which gives us every record as a range.
    #[inline]
    pub fn emits_nvtx(&self) -> bool {
        const NVTX: i32 = 3;
        // SAFETY: it only reads a thread-local.
        unsafe { (self.functions.profiler)() == NVTX }
    }
}

/// # Safety
/// Only PyTorch calls this, with a record that is starting.
unsafe extern "C" fn start<O: Observer>(
    context: *mut *mut c_void,
    object: Foreign,
) -> *mut *mut c_void {
    // A forked child inherits its parent's observers.
    if let (Some(pytorch), Some(intake)) = (PYTORCH.get(), intake::recording()) {
        os::contain((), || O::on_start(&Record { pytorch, object }, intake));
    }
    // SAFETY: the caller's promise.
    unsafe { context.write(ptr::null_mut()) };
    context
}

/// # Safety
/// Only PyTorch calls this, with a record that is ending.
unsafe extern "C" fn end<O: Observer>(object: Foreign, _: *mut c_void) {
    os::contain((), || O::on_end(&EndingRecord(object)));
}

/// An `at::RecordFunction`, while its observer is told of its end. Its inputs are gone by then.
pub struct EndingRecord(Foreign);

impl EndingRecord {
    /// It is the same as [`Record::id`] was at the start.
    pub fn id(&self) -> u64 {
        self.0.address() as u64
    }

    pub fn scope(&self) -> u8 {
        // SAFETY: the record is alive, and the layout is checked.
        unsafe { self.0.read(build::SCOPE) }
    }
}

/// An `at::RecordFunction`, while its observer is told of its start.
pub struct Record {
    pub pytorch: &'static PyTorch,
    object: Foreign,
}

pub struct Tensor<'a> {
    /// A `c10::ScalarType`.
    pub dtype: u16,
    /// None for a tensor without one shape, such as a nested one.
    pub sizes: Option<&'a [i64]>,
}

impl Record {
    /// No other record has it until this one has ended.
    pub fn id(&self) -> u64 {
        self.object.address() as u64
    }

    pub fn scope(&self) -> u8 {
        // SAFETY: the record is alive, and the layout is checked.
        unsafe { self.object.read(build::SCOPE) }
    }

    pub fn name(&self) -> &[u8] {
        // SAFETY: the record is alive, and holds its name.
        unsafe { c_bytes((self.pytorch.functions.name)(self.object)) }
    }

    /// Whether it will end with a future, and so not in turn with its thread's other records.
    pub fn is_async(&self) -> bool {
        // SAFETY: the record is alive.
        unsafe { (self.pytorch.functions.is_async)(self.object) }
    }

    /// The inputs that are tensors. They are read from memory, since asking a tensor for its
    /// sizes can throw, or call into Python.
    #[inline]
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        let at = self.pytorch.layout.inputs;
        // SAFETY: the inputs are valid during the start, and the layout is checked.
        let inputs = unsafe {
            let start = self.object.read::<Option<Foreign>>(at);
            start.map_or(&[][..], |start| start.slice::<Input>(0, self.object.read(at + 8)))
        };
        let tensors = inputs.iter().filter(|input| input.tag == TENSOR).filter_map(|it| it.payload);
        let defined = tensors.filter(|tensor| Some(tensor.address()) != self.pytorch.undefined);
        // SAFETY: the input holds a reference to its tensor.
        defined.map(|tensor| unsafe { self.tensor(tensor) })
    }

    /// # Safety
    /// `tensor` is a `TensorImpl` that lives as long as the record.
    #[inline]
    unsafe fn tensor(&self, tensor: Foreign) -> Tensor<'_> {
        let Layout { sizes, dtype, sizes_policy, .. } = self.pytorch.layout;
        // SAFETY: the caller's promise, and the layout is checked.
        unsafe {
            let sizes = match tensor.read(sizes) {
                _ if tensor.read::<u8>(sizes_policy) & HAS_CUSTOM_SIZES != 0 => None,
                len @ ..=MAX_INLINE_SIZES => Some(tensor.slice(sizes + 8, len)),
                len => Some(slice::from_raw_parts(tensor.read(sizes + 8), len)),
            };
            Tensor { dtype: tensor.read(dtype), sizes }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use super::*;

    /// tests/test_offsets.py compares each of these files with the real headers.
    #[test]
    fn the_offsets_are_those_that_the_headers_give() {
        insta::glob!("../../../../tests/offsets", "pytorch-2.*.txt", |path| {
            let name = path.file_stem().unwrap().to_str().unwrap();
            let (release, abi) = name.strip_prefix("pytorch-2.").unwrap().split_once('-').unwrap();
            let layout = Layout::of_release(release.parse().unwrap(), abi == "cxx11");
            let offsets = [
                ("scope", build::SCOPE),
                ("inputs", layout.inputs),
                ("operator_scope", scope::OPERATOR.into()),
                ("record_function_scope", scope::RECORD_FUNCTION.into()),
                ("callback_size", size_of::<Callback>()),
                ("callback_end", offset_of!(Callback, end)),
                ("callback_probability", offset_of!(Callback, probability)),
                ("callback_scopes", offset_of!(Callback, scopes)),
                ("callback_needs_inputs", offset_of!(Callback, needs_inputs)),
                ("input_size", size_of::<Input>()),
                ("input_tag", offset_of!(Input, tag)),
                ("tensor_tag", TENSOR as usize),
                ("sizes", layout.sizes),
                ("max_inline_sizes", MAX_INLINE_SIZES),
                ("dtype", layout.dtype),
                ("sizes_policy", layout.sizes_policy),
                ("has_custom_sizes", HAS_CUSTOM_SIZES.into()),
                ("node_sequence", layout.node.sequence),
                ("node_thread", layout.node.thread),
                ("node_has_control_block", layout.node.has_control_block.into()),
            ];
            let ours = offsets.map(|(name, offset)| format!("{name} {offset}\n")).concat();
            assert_eq!(ours, std::fs::read_to_string(path).unwrap(), "{name}");
        });
    }
}
