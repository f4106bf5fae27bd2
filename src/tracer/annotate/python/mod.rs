//! Returns the Python stack of the calling thread, from a cache of the stacks that it has had.

mod interpreter;
pub mod layout;
pub mod string;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub use interpreter::Interpreter;

use crate::trace::activity::{Callsite, Frame, MAX_FRAMES, NameCache, Stack};
use interpreter::RawFrames;

/// A thread empties its cache when it holds this many different frames, which take about 2 MiB.
const MAX_CALLSITES: usize = 16 << 10;

thread_local! {
    static CACHE: RefCell<StackCache> = RefCell::default();
}

/// Returns the calling thread's stack, or `None` if the thread has no Python frames. This
/// allocates only for a stack that is new to the thread.
#[inline]
pub fn stack(interpreter: &Interpreter) -> Option<Stack> {
    interpreter.with_frames(|frames| {
        let hash = hash_of(frames.clone())?;
        // The cache is gone while the thread ends, and it is already borrowed if a signal handler
        // has interrupted this function.
        CACHE.try_with(|cache| cache.try_borrow_mut().ok()?.get_or_insert(hash, frames)).ok()?
    })
}

/// Returns a hash of all that a stack with these `frames` would show, or `None` if there are none.
#[inline]
fn hash_of(frames: RawFrames<'_>) -> Option<u64> {
    let (mut hash, mut count) = (0, 0);
    for frame in frames {
        count += 1;
        if count == MAX_FRAMES {
            break;
        }
        hash = FxBuildHasher.hash_one(hash ^ frame.fingerprint());
    }
    if count == 0 { None } else { Some(hash.wrapping_add(count as u64)) }
}

/// The stacks that one thread has had. It holds no pointer into Python's memory.
#[derive(Default)]
struct StackCache {
    /// The key is from [`hash_of`].
    stacks: FxHashMap<u64, Stack>,
    /// Stacks share their callers through this. The key is the address of the caller's stack, and
    /// the frame's fingerprint.
    callsites: FxHashMap<(usize, u64), Stack>,
    names: NameCache,
}

impl StackCache {
    /// Returns the stack that consists of `frames`, which come innermost first.
    #[inline]
    fn get_or_insert(&mut self, hash: u64, frames: RawFrames<'_>) -> Option<Stack> {
        self.stacks.get(&hash).cloned().or_else(|| self.insert(hash, frames))
    }

    #[cold]
    fn insert(&mut self, hash: u64, mut frames: RawFrames<'_>) -> Option<Stack> {
        let innermost_first = Vec::from_iter(frames.by_ref().take(MAX_FRAMES - 1));
        if self.callsites.len() + innermost_first.len() > MAX_CALLSITES {
            self.stacks.clear();
            self.callsites.clear();
        }
        let mut stack = None;
        if frames.next().is_some() {
            let outer_frames = || Callsite::new(None, Frame::outer_frames());
            stack = Some(self.callsites.entry((0, 0)).or_insert_with(outer_frames).clone());
        }
        for frame in innermost_first.into_iter().rev() {
            let caller = stack.as_ref().map_or(0, |stack| Arc::as_ptr(stack).addr());
            let callsite =
                self.callsites.entry((caller, frame.fingerprint())).or_insert_with(|| {
                    let (file, function, line) = frame.describe();
                    let file = self.names.get(file.as_bytes());
                    let function = self.names.get(function.as_bytes());
                    Callsite::new(stack, Frame { file, function, line })
                });
            stack = Some(callsite.clone());
        }
        Some(self.stacks.entry(hash).insert_entry(stack?).get().clone())
    }
}
