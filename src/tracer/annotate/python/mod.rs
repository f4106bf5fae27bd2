//! The Python stack of the calling thread.

mod interpreter;
mod layout;

use std::cell::RefCell;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub use interpreter::Interpreter;

use crate::trace::activity::{Callsite, Frame, MAX_FRAMES, NameCache, Stack};
use interpreter::RawFrame;

/// A thread forgets its stacks when they have this many different frames, which take 2 MiB.
const MAX_CALLSITES: usize = 16 << 10;
/// The outermost frame of a stack that was too deep.
const CUT: &str = "(outer frames)";

thread_local! {
    static WALKER: RefCell<Walker> = RefCell::default();
}

/// None if the thread has no Python frames. Allocates only for a stack that is new to the thread.
#[inline]
pub fn stack(interpreter: &Interpreter) -> Option<Stack> {
    let mut frames = interpreter.frames().peekable();
    frames.peek()?;
    // These fail as the thread ends, and in a signal handler that interrupted a walk.
    WALKER.try_with(|walker| walker.try_borrow_mut().ok()?.walk(interpreter, frames)).ok()?
}

#[derive(Default)]
struct Walker {
    /// From the outermost, each with the hash of the stack that ends in it.
    frames: Vec<(RawFrame, u64)>,
    stacks: FxHashMap<u64, Stack>,
    names: NameCache,
}

impl Walker {
    #[inline]
    fn walk(
        &mut self,
        interpreter: &Interpreter,
        mut frames: impl Iterator<Item = RawFrame>,
    ) -> Option<Stack> {
        self.frames.clear();
        self.frames.extend(frames.by_ref().take(MAX_FRAMES - 1).map(|frame| (frame, 0)));
        self.frames.reverse();
        let is_cut = frames.next().is_some();
        let mut hash = u64::from(is_cut);
        for (frame, hash_so_far) in &mut self.frames {
            hash = FxBuildHasher.hash_one((hash, interpreter.fingerprint(*frame)));
            *hash_so_far = hash;
        }
        self.stacks.get(&hash).cloned().or_else(|| self.learn(interpreter, is_cut))
    }

    #[cold]
    fn learn(&mut self, interpreter: &Interpreter, is_cut: bool) -> Option<Stack> {
        if self.stacks.len() + self.frames.len() > MAX_CALLSITES {
            self.stacks.clear();
        }
        let cut = || Callsite::new(None, Frame { file: "".into(), function: CUT.into(), line: 0 });
        let mut stack = is_cut.then(cut);
        for &(frame, hash) in &self.frames {
            let site = self.stacks.entry(hash).or_insert_with(|| {
                let (file, function, line) = interpreter.describe(frame);
                let [file, function] = [file, function].map(|it| self.names.get(it.as_bytes()));
                Callsite::new(stack, Frame { file, function, line })
            });
            stack = Some(site.clone());
        }
        stack
    }
}
