//! Recognizes a stack that the thread has had, without walking it again.
//!
//! A walk depends only on the stack pointer at which it starts, and on the words that it reads. If
//! those are as they were, so is the stack. Comparing them is several times as fast as a walk, in
//! which each read has to wait for the one before.

use rustc_hash::FxHashMap;

use super::loader::{Fingerprint, Loader};
use super::registers::LiveStack;
use crate::trace::activity::Stack;

/// Further stacks are walked each time. The first limit bounds the time of a search, and the second
/// keeps a thread's shortcuts under 1 MiB.
const MAX_PER_START: usize = 8;
const MAX_WORDS: usize = 16 << 10;

/// The stack pointer at which a walk starts, and the address below which the frames are our own.
pub type Start = (usize, Option<usize>);

/// All that one walk has relied on.
#[derive(Clone, Default)]
pub struct Evidence {
    /// The address and the value of each word that it read.
    pub words: Vec<(usize, usize)>,
    /// Each module that might be unloaded, with a return address in it.
    pub modules: Vec<(Fingerprint, usize)>,
}

#[derive(Default)]
pub struct Shortcuts {
    by_start: FxHashMap<Start, Vec<(Evidence, Stack)>>,
    words: usize,
}

impl Shortcuts {
    #[inline]
    pub fn find(&self, start: Start, memory: &LiveStack, loader: &Loader) -> Option<&Stack> {
        let holds = |Evidence { words, modules }: &Evidence| {
            // Stacks differ in the program's frames, which are the outer ones.
            words.iter().rev().all(|&(address, value)| memory.read(address) == Some(value))
                && modules.iter().all(|(module, address)| loader.is_loaded(module, *address))
        };
        let (_, stack) = self.by_start.get(&start)?.iter().find(|(evidence, _)| holds(evidence))?;
        Some(stack)
    }

    pub fn add(&mut self, start: Start, evidence: &Evidence, stack: &Stack) {
        if self.words >= MAX_WORDS {
            return;
        }
        let known = self.by_start.entry(start).or_default();
        if known.len() < MAX_PER_START {
            known.push((evidence.clone(), stack.clone()));
            self.words += evidence.words.len();
        }
    }
}
