//! Registers an observer with PyTorch, and reads the `RecordFunction`s that PyTorch shows it.
//!
//! The offsets and struct layouts here are those of the release that PyTorch's `version.py` names.
//! Tests compare them with the releases' headers, but they are not checked at run time, so a build
//! whose classes were patched would break them. By default only [`RecordFunctionCallback`] is
//! relied on. The fields of records and tensors are read only with `operators=on`.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_void};
use std::num::NonZeroU64;
use std::{ptr, slice};

use super::autograd::Autograd;
use super::layout::{self, PyTorchLayout};
use crate::os;
use crate::os::library::{c_bytes, function_table};
use crate::os::memory::ForeignObject;
use crate::os::per_process::PerProcess;
use crate::tracer::intake;

static PYTORCH: PerProcess<PyTorch> = PerProcess::empty();

/// The tag of an [`IValue`] that is a tensor.
const TENSOR: u32 = 1;
/// This bit of a tensor's `sizes_policy` is set if a subclass computes the sizes.
const HAS_CUSTOM_SIZES: u8 = 8;
/// A tensor with more dimensions than this keeps its sizes on the heap.
const MAX_INLINE_SIZES: usize = 5;

/// The values of `at::RecordScope`, which says what kind of thing a record stands for.
pub mod scope {
    pub const OPERATOR: u8 = 0;
    pub const RECORD_FUNCTION: u8 = 7;
}

/// Receives PyTorch's records. It is called on the program's threads, which may or may not hold the
/// GIL. An observer has no `self`, because PyTorch takes plain function pointers.
pub trait Observer {
    /// Is called when a record starts, but only while a session is recording.
    fn on_start(record: &StartingRecord, intake: &'static intake::Intake);

    /// Is called when a record ends that started while this observer was registered, even if the
    /// observer has been removed since.
    fn on_end(record: &EndingRecord);
}

/// Mirrors `at::RecordFunctionCallback`, which describes an observer to PyTorch.
#[repr(C)]
pub struct RecordFunctionCallback {
    /// C++ returns its `unique_ptr` through a hidden first argument.
    start: unsafe extern "C" fn(*mut *mut c_void, ForeignObject) -> *mut *mut c_void,
    end: unsafe extern "C" fn(ForeignObject, *mut c_void),
    probability: f64,
    scopes: [bool; 10],
    needs_inputs: bool,
    needs_outputs_and_ids: [bool; 2],
}
const _: () = assert!(size_of::<RecordFunctionCallback>() == 40);

/// Mirrors `c10::IValue`, which holds one input of an operator.
#[repr(C)]
struct IValue {
    payload: Option<ForeignObject>,
    tag: u32,
}

function_table! {
    /// The functions of PyTorch that an observer calls.
    ObserverFunctions {
        add = "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"
            (RecordFunctionCallback) -> u64;
        remove = "_ZN2at14removeCallbackEm"(u64);
        name = "_ZNK2at14RecordFunction4nameEv"(ForeignObject) -> *const c_char;
        is_async = "_ZNK2at14RecordFunction7isAsyncEv"(ForeignObject) -> bool;
        profiler = "_ZN5torch8profiler4impl12profilerTypeEv"() -> i32;
    }
}

/// The PyTorch in this process, if it is a release whose layout we know.
pub struct PyTorch {
    pub autograd: Autograd,
    functions: ObserverFunctions,
    layout: PyTorchLayout,
    /// The address of the one `TensorImpl` that stands for every missing tensor.
    undefined: Option<usize>,
}

impl PyTorch {
    /// Looks for PyTorch, and returns `None` if it has not been imported. The error names a build
    /// that we do not know.
    pub fn find() -> Option<Result<&'static Self, String>> {
        Some(layout::find()?.and_then(|(library, layout)| {
            let functions = ObserverFunctions::from_library(&library)?;
            let undefined = library.address("_ZN3c1019UndefinedTensorImpl10_singletonE");
            let autograd = Autograd::new(&library, layout.node)?;
            Ok(PYTORCH.get_or_init(|| Self { autograd, functions, layout, undefined }))
        }))
    }

    /// Returns the PyTorch that [`Self::find`] has found.
    #[inline]
    pub fn found() -> Option<&'static Self> {
        PYTORCH.get()
    }

    /// Registers `O` for the records of these `scopes` on all threads, and returns its handle.
    pub fn add<O: Observer>(&self, scopes: &[u8], needs_inputs: bool) -> Option<NonZeroU64> {
        let callback = RecordFunctionCallback {
            start: start::<O>,
            end: end::<O>,
            probability: 1.0,
            scopes: std::array::from_fn(|scope| scopes.contains(&(scope as u8))),
            needs_inputs,
            needs_outputs_and_ids: [false; 2],
        };
        // SAFETY: `callback` has the release's layout, and its functions stay valid because our
        // library is never unloaded.
        //
        // Other threads may be running operators, and PyTorch's header says that adding or removing
        // an observer is not thread-safe then. We rely on its implementation instead: the list is
        // changed under a mutex, and each thread runs from its own copy, which it takes under the
        // same mutex. There is no documented way to observe threads that are already running. Check
        // that `GlobalCallbackManager` still works so before adding a release.
        NonZeroU64::new(unsafe { (self.functions.add)(callback) })
    }

    pub fn remove(&self, handle: NonZeroU64) {
        // SAFETY: PyTorch only looks the handle up, under the mutex that `add` describes. A record
        // that has already started has its own copy of our functions, which stay valid.
        unsafe { (self.functions.remove)(handle.get()) }
    }

    /// Returns whether the calling thread is under `emit_nvtx`. Every record then reaches us as an
    /// NVTX range, and must not be recorded a second time.
    #[inline]
    pub fn emits_nvtx(&self) -> bool {
        const NVTX: i32 = 3;
        // SAFETY: the function takes no arguments, and only reads a thread-local.
        unsafe { (self.functions.profiler)() == NVTX }
    }
}

/// # Safety
/// Only PyTorch calls this, with a record that is starting.
unsafe extern "C" fn start<O: Observer>(
    context: *mut *mut c_void,
    object: ForeignObject,
) -> *mut *mut c_void {
    // A forked child inherits its parent's observer, but not its `PYTORCH` or its intake.
    if let (Some(pytorch), Some(intake)) = (PYTORCH.get(), intake::recording()) {
        os::catch_panic((), || O::on_start(&StartingRecord { pytorch, object }, intake));
    }
    // SAFETY: `context` points to room for the `unique_ptr` that we return. Null is an empty one.
    unsafe { context.write(ptr::null_mut()) };
    context
}

/// # Safety
/// Only PyTorch calls this, with a record that is ending.
unsafe extern "C" fn end<O: Observer>(object: ForeignObject, _: *mut c_void) {
    os::catch_panic((), || O::on_end(&EndingRecord(object)));
}

/// An `at::RecordFunction`, while its observer is told of its end. Its inputs are gone by then.
pub struct EndingRecord(ForeignObject);

impl EndingRecord {
    /// Returns the id that [`StartingRecord::id`] gave when this record started.
    pub fn id(&self) -> u64 {
        self.0.address() as u64
    }

    pub fn scope(&self) -> u8 {
        // SAFETY: the record is alive during the callback, and the release has its scope here.
        unsafe { self.0.read(layout::SCOPE) }
    }
}

/// An `at::RecordFunction`, while its observer is told of its start.
pub struct StartingRecord {
    pub pytorch: &'static PyTorch,
    object: ForeignObject,
}

/// The type and the shape of one input of an operator.
pub struct Tensor<'a> {
    /// A `c10::ScalarType`.
    pub dtype: u16,
    /// This is `None` for a tensor that has no single shape, such as a nested tensor.
    pub sizes: Option<&'a [i64]>,
}

impl StartingRecord {
    /// Returns a number that no other record has until this one has ended.
    pub fn id(&self) -> u64 {
        self.object.address() as u64
    }

    pub fn scope(&self) -> u8 {
        // SAFETY: the record is alive during the callback, and the release has its scope here.
        unsafe { self.object.read(layout::SCOPE) }
    }

    pub fn name(&self) -> &[u8] {
        // SAFETY: the record is alive, and holds its name.
        unsafe { c_bytes((self.pytorch.functions.name)(self.object)) }
    }

    /// Returns whether the record ends when a future completes. It then does not nest with its
    /// thread's other records.
    pub fn is_async(&self) -> bool {
        // SAFETY: the record is alive.
        unsafe { (self.pytorch.functions.is_async)(self.object) }
    }

    /// Returns the inputs that are tensors. They are read from memory, since asking a tensor for
    /// its sizes can throw, or call into Python.
    #[inline]
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        let at = self.pytorch.layout.inputs;
        // SAFETY: the inputs are valid while a record starts, and the release has their address and
        // their number at these offsets.
        let inputs = unsafe {
            let start = self.object.read::<Option<ForeignObject>>(at);
            start.map_or(&[][..], |start| start.slice::<IValue>(0, self.object.read(at + 8)))
        };
        let tensors =
            inputs.iter().filter(|input| input.tag == TENSOR).filter_map(|input| input.payload);
        let defined = tensors.filter(|tensor| Some(tensor.address()) != self.pytorch.undefined);
        // SAFETY: the input holds a reference to its tensor.
        defined.map(|tensor| unsafe { self.tensor(tensor) })
    }

    /// # Safety
    /// `tensor` is a `TensorImpl` that lives as long as the record.
    #[inline]
    unsafe fn tensor(&self, tensor: ForeignObject) -> Tensor<'_> {
        let PyTorchLayout { sizes, dtype, sizes_policy, .. } = self.pytorch.layout;
        // SAFETY: the tensor lives as long as the record, and these are the release's offsets. The
        // number of dimensions says whether the sizes are inline or behind a pointer.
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
            let layout = PyTorchLayout::of_release(release.parse().unwrap(), abi == "cxx11");
            let offsets = [
                ("scope", layout::SCOPE),
                ("inputs", layout.inputs),
                ("operator_scope", scope::OPERATOR.into()),
                ("record_function_scope", scope::RECORD_FUNCTION.into()),
                ("callback_size", size_of::<RecordFunctionCallback>()),
                ("callback_end", offset_of!(RecordFunctionCallback, end)),
                ("callback_probability", offset_of!(RecordFunctionCallback, probability)),
                ("callback_scopes", offset_of!(RecordFunctionCallback, scopes)),
                ("callback_needs_inputs", offset_of!(RecordFunctionCallback, needs_inputs)),
                ("input_size", size_of::<IValue>()),
                ("input_tag", offset_of!(IValue, tag)),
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
