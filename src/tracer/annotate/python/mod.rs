//! Returns the Python stack of the calling thread, from a cache of the stacks that it has had.

mod interpreter;
pub mod layout;
pub mod string;

use std::cell::RefCell;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub use interpreter::Interpreter;

use crate::trace::activity::{Callsite, Frame, MAX_FRAMES, NameCache, Stack};
use interpreter::RawFrame;

/// A thread empties its cache when it holds this many different frames, which take 2 MiB.
const MAX_CALLSITES: usize = 16 << 10;

thread_local! {
    static CACHE: RefCell<StackCache> = RefCell::default();
}

/// Returns the calling thread's stack, or `None` if the thread has no Python frames. This
/// allocates only for a stack that is new to the thread.
#[inline]
pub fn stack(interpreter: &Interpreter) -> Option<Stack> {
    interpreter.with_frames(|frames| {
        let mut frames = frames.peekable();
        frames.peek()?;
        // The cache is gone while the thread ends, and it is already borrowed if a signal handler
        // has interrupted this function.
        CACHE.try_with(|cache| cache.try_borrow_mut().ok()?.get_or_insert(frames)).ok()?
    })
}

/// The stacks that one thread has had, by their hashes. It holds no pointer into Python's memory.
#[derive(Default)]
struct StackCache {
    /// A buffer for the stack being looked up. For each frame, innermost first, it has the hash of
    /// that frame together with all its callers.
    hashes: Vec<u64>,
    stacks: FxHashMap<u64, Stack>,
    names: NameCache,
}

impl StackCache {
    /// Returns the stack that consists of `frames`, which come innermost first.
    #[inline]
    fn get_or_insert<'stack>(
        &mut self,
        frames: impl Iterator<Item = RawFrame<'stack>> + Clone,
    ) -> Option<Stack> {
        let mut unread = frames.clone();
        self.hashes.clear();
        self.hashes.extend(unread.by_ref().take(MAX_FRAMES - 1).map(RawFrame::fingerprint));
        let is_truncated = unread.next().is_some();
        // Replace each frame's fingerprint with the hash of the stack that ends in that frame.
        let mut hash = u64::from(is_truncated);
        for slot in self.hashes.iter_mut().rev() {
            hash = FxBuildHasher.hash_one((hash, *slot));
            *slot = hash;
        }
        self.stacks.get(&hash).cloned().or_else(|| self.insert(frames, is_truncated))
    }

    /// Caches the stack whose hashes are in `self.hashes`, and the stack of each of its callers.
    #[cold]
    fn insert<'stack>(
        &mut self,
        frames: impl Iterator<Item = RawFrame<'stack>>,
        is_truncated: bool,
    ) -> Option<Stack> {
        if self.stacks.len() + self.hashes.len() > MAX_CALLSITES {
            self.stacks.clear();
        }
        let mut stack = None;
        if is_truncated {
            stack = Some(Callsite::new(None, Frame::outer_frames()));
        }
        let innermost_first = Vec::from_iter(self.hashes.iter().zip(frames));
        for (&hash, frame) in innermost_first.into_iter().rev() {
            let callsite = self.stacks.entry(hash).or_insert_with(|| {
                let (file, function, line) = frame.describe();
                let file = self.names.get(file.as_bytes());
                let function = self.names.get(function.as_bytes());
                Callsite::new(stack, Frame { file, function, line })
            });
            stack = Some(callsite.clone());
        }
        stack
    }
}
