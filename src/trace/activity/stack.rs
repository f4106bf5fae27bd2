//! Where in a program's source a call was made.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{CodeAddress, Name};

/// A stack has no more frames than this. Python's own limit is 1,000, unless a program raises it.
pub const MAX_FRAMES: usize = 2048;

/// One function call in a stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    /// The source file, which is empty for a frame that has none, such as a node of autograd's.
    /// A native frame whose line is unknown has the path of its module here, and 0 for its line.
    pub file: Name,
    pub function: Name,
    pub line: u32,
}

impl Frame {
    /// Returns the frame that stands for the outer part of a stack, where that part is not known.
    pub fn outer_frames() -> Self {
        Self { file: Name::default(), function: "(outer frames)".into(), line: 0 }
    }
}

/// A call stack, known by its innermost frame. Stacks that start alike share their outer frames.
pub type Stack = Arc<Callsite>;

/// A frame, together with the stack that it was called from.
#[derive(Debug)]
pub struct Callsite {
    pub frame: Frame,
    /// Where a native frame is. Its `frame` then only shows this address.
    pub address: Option<CodeAddress>,
    pub caller: Option<Stack>,
    /// How many frames the stack has up to and including this one.
    pub depth: usize,
}

impl Callsite {
    pub fn new(caller: Option<Stack>, frame: Frame) -> Stack {
        Self::at_address(caller, frame, None)
    }

    pub fn at_address(caller: Option<Stack>, frame: Frame, address: Option<CodeAddress>) -> Stack {
        let depth = caller.as_ref().map_or(0, |caller| caller.depth) + 1;
        Arc::new(Self { frame, address, caller, depth })
    }

    /// Returns this callsite and its callers, from the innermost to the outermost.
    pub fn callsites(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |site| site.caller.as_deref())
    }

    /// Returns the stack's frames, from the innermost to the outermost.
    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.callsites().map(|site| &site.frame)
    }

    /// Returns the frame to point the user to: the innermost of those whose [`CodeOwner`] ranks
    /// first.
    pub fn user_frame(&self) -> &Frame {
        let owner = |site: &&Self| match &site.address {
            Some(address) => CodeOwner::of_module(&address.module),
            None => CodeOwner::of(&site.frame.file),
        };
        &self.callsites().min_by_key(owner).unwrap_or(self).frame
    }
}

impl Drop for Callsite {
    /// Frees the callers in a loop, since a thread of the program's may have little stack to
    /// recurse on.
    fn drop(&mut self) {
        while let Some(mut caller) = self.caller.take().and_then(Arc::into_inner) {
            self.caller = caller.caller.take();
        }
    }
}

/// A bounded cache that makes equal stacks one allocation, so that others can know them by address.
#[derive(Default)]
pub struct Callsites {
    /// The key is the caller's address and the frame. The value keeps the caller alive, so its
    /// address cannot be used again.
    known: FxHashMap<(usize, Frame), Stack>,
}

impl Callsites {
    const CAPACITY: usize = 32 << 10;

    /// Returns `caller` with `frame` added inside it, or `caller` alone if it has [`MAX_FRAMES`]
    /// already.
    pub fn inside(&mut self, caller: Option<&Stack>, frame: &Frame) -> Stack {
        if let Some(full) = caller.filter(|caller| caller.depth >= MAX_FRAMES) {
            return full.clone();
        }
        if self.known.len() == Self::CAPACITY {
            self.known.clear();
        }
        let make = || Callsite::new(caller.cloned(), frame.clone());
        self.known.entry(Self::key(caller, frame)).or_insert_with(make).clone()
    }

    /// Returns `caller` with `frame` inside it, if the cache has that stack.
    pub fn get(&self, caller: Option<&Stack>, frame: &Frame) -> Option<&Stack> {
        self.known.get(&Self::key(caller, frame))
    }

    fn key(caller: Option<&Stack>, frame: &Frame) -> (usize, Frame) {
        (caller.map_or(0, |caller| Arc::as_ptr(caller).addr()), frame.clone())
    }
}

/// Whose code a file holds. The owner that a user would most like to be pointed to comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CodeOwner {
    User,
    /// The file belongs to an installed package, such as `transformers`.
    Library,
    /// The file only passes calls on. It belongs to a language's runtime, a GPU's vendor, PyTorch
    /// or JAX, or they generated it.
    Framework,
    /// The frame has no file.
    Nobody,
}

/// PyTorch's profiler cuts the folder of installed packages from paths. So these packages are known
/// by name, as are the standard modules that lie beneath most stacks.
const LIBRARIES: &str = "accelerate deepspeed diffusers flash_attn flashinfer lightning peft \
                         pytorch_lightning ray sglang timm torchvision tqdm transformers vllm";
const STANDARD: &str =
    "asyncio concurrent contextlib.py functools.py multiprocessing runpy.py threading.py";
const FRAMEWORKS: &str = "cuda cupy gpufetto jax jaxlib numba torch triton";

impl CodeOwner {
    pub fn of(file: &str) -> Self {
        let is_in = |names: &str, path: &str| {
            names.split(' ').any(|name| path.split('/').next() == Some(name))
        };
        let installed = ["/site-packages/", "/dist-packages/"]
            .into_iter()
            .find_map(|folder| Some(file.rsplit_once(folder)?.1));
        let is_generated =
            ["<frozen ", "<class '", "<eval_with_key>", "/torchinductor_", "/inductor_cache/"]
                .into_iter()
                .any(|mark| file.contains(mark))
                || is_inductors_output(file);
        // Such a file starts a package's command, or a process that `multiprocessing` has spawned.
        let is_starter = file == "<string>" || file.contains("/bin/") && !file.ends_with(".py");
        match installed {
            _ if file.is_empty() => Self::Nobody,
            Some(path) if is_in(FRAMEWORKS, path) => Self::Framework,
            Some(_) => Self::Library,
            None if is_generated || file.contains("/lib/python3") => Self::Framework,
            None if file.contains("/lib64/python3") => Self::Framework,
            None if is_in(FRAMEWORKS, file) || is_in(STANDARD, file) => Self::Framework,
            None if is_starter || is_in(LIBRARIES, file) => Self::Library,
            None => Self::User,
        }
    }
}

/// Inductor's cache may lie anywhere. Each file in it is named "c" and a long hash, in a folder
/// that has the hash's first two characters.
fn is_inductors_output(file: &str) -> bool {
    let mut parts = file.rsplit('/');
    let hash = parts.next().and_then(|name| name.strip_prefix('c')?.strip_suffix(".py"));
    hash.is_some_and(|hash| hash.len() == 51 && hash.get(..2) == parts.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_owner_follows_from_its_path() {
        for (file, owner) in [
            ("/home/me/torch/train.py", CodeOwner::User),
            ("model/layers.py", CodeOwner::User),
            ("<string>", CodeOwner::Library),
            ("/venv/bin/vllm", CodeOwner::Library),
            ("/venv/lib/python3.12/site-packages/transformers/utils.py", CodeOwner::Library),
            ("vllm/engine.py", CodeOwner::Library),
            ("/usr/lib/python3/dist-packages/torch/nn/functional.py", CodeOwner::Framework),
            ("torch/nn/functional.py", CodeOwner::Framework),
            ("/usr/lib64/python3.9/threading.py", CodeOwner::Framework),
            ("<frozen runpy>", CodeOwner::Framework),
            ("/tmp/torchinductor_me/ab/cab.py", CodeOwner::Framework),
            (
                "/cache/jd/cjdgz24loonzogavmftyws3rirnx5viptqnpxeazl7kjwuelz3cz.py",
                CodeOwner::Framework,
            ),
            ("", CodeOwner::Nobody),
        ] {
            assert_eq!(CodeOwner::of(file), owner, "{file}");
        }
    }

    #[test]
    fn a_deep_stack_is_dropped_on_a_small_thread() {
        let frame = Frame { file: "a.py".into(), function: "f".into(), line: 1 };
        let stack = (0..100_000).fold(None, |caller, _| Some(Callsite::new(caller, frame.clone())));
        let held = Arc::downgrade(stack.as_ref().unwrap());
        let thread = std::thread::Builder::new().stack_size(32 << 10).spawn(|| drop(stack));
        thread.unwrap().join().unwrap();
        assert!(held.upgrade().is_none());
    }
}
