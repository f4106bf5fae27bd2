//! Returns the native stack of the calling thread, as addresses in modules.
//!
//! Each thread caches the rule for leaving every call site that it has met, and every stack that it
//! has had. So a known stack costs a few loads for each frame, and takes no lock and no allocation.
//! Only a new call site reads a module's `.eh_frame`, for which it locks the loader's list.
//!
//! Nothing is guessed. A walk ends at code that has no rule, such as a JIT's.

mod call_sites;
mod loader;
mod registers;
mod rule;
mod shortcuts;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub use loader::Loader;

use crate::os::thread;
use crate::trace::activity::{Callsite, Frame, Stack};
use call_sites::{CallSites, Unloaded};
use registers::{LiveStack, Registers};
use shortcuts::{Evidence, Shortcuts};

/// A walk visits no more frames than this, which bounds what a deep recursion costs.
const MAX_DEPTH: usize = 256;
/// A thread empties its cache of stacks when it holds this many different frames.
const MAX_CALLSITES: usize = 16 << 10;
/// PyTorch starts the names of its backward threads so.
const AUTOGRAD_THREAD: &[u8] = b"pt_autograd";

thread_local! {
    /// This is `None` on a thread whose stack cannot be found.
    static UNWINDER: Option<RefCell<Unwinder>> = Unwinder::for_this_thread().map(RefCell::new);
}

/// How to tell where our own frames end, and where those that belong in the stack begin.
#[derive(Clone, Copy)]
pub enum OwnFrames {
    /// A vendor's library has called us, so they end at the first frame in another module.
    InOwnModule,
    /// The program has called us, and may be in one module with us. They end at the frame that
    /// holds this address.
    Below(usize),
}

impl OwnFrames {
    fn boundary(self) -> Option<usize> {
        match self {
            Self::InOwnModule => None,
            Self::Below(address) => Some(address),
        }
    }
}

/// Returns the calling thread's stack. This allocates only for a stack that is new to the thread.
///
/// A thread of autograd's gets none. It runs only PyTorch, so its stacks would cost time and say
/// nothing.
#[inline]
pub fn stack(loader: &Loader, own_frames: OwnFrames) -> Option<Stack> {
    with_unwinder(|it| if it.is_autograd { None } else { it.stack(loader, own_frames) })
}

/// Does what [`stack`] does inside a callback, on a thread of autograd's too.
pub fn stack_of_any_thread(loader: &Loader) -> Option<Stack> {
    with_unwinder(|unwinder| unwinder.stack(loader, OwnFrames::InOwnModule))
}

#[inline]
fn with_unwinder(walk: impl FnOnce(&mut Unwinder) -> Option<Stack>) -> Option<Stack> {
    // The unwinder is gone while the thread ends, and it is already borrowed if a signal handler
    // has interrupted this function.
    let unwind = |unwinder: &Option<RefCell<Unwinder>>| {
        walk(&mut *unwinder.as_ref()?.try_borrow_mut().ok()?)
    };
    UNWINDER.try_with(unwind).ok()?
}

/// One thread's caches.
struct Unwinder {
    is_autograd: bool,
    thread_stack: Range<usize>,
    call_sites: CallSites,
    shortcuts: Shortcuts,
    /// What the latest walk has relied on.
    evidence: Evidence,
    /// The return addresses of the latest walk, innermost first.
    addresses: Vec<usize>,
    /// The stacks that the thread has had, by the hashes of their return addresses.
    stacks: FxHashMap<u64, Stack>,
}

impl Unwinder {
    fn for_this_thread() -> Option<Self> {
        Some(Self {
            is_autograd: thread::current_name().starts_with(AUTOGRAD_THREAD),
            thread_stack: registers::thread_stack()?,
            call_sites: CallSites::default(),
            shortcuts: Shortcuts::default(),
            evidence: Evidence::default(),
            addresses: Vec::new(),
            stacks: FxHashMap::default(),
        })
    }

    #[inline(never)]
    fn stack(&mut self, loader: &Loader, own_frames: OwnFrames) -> Option<Stack> {
        let mut saved_fp = 0;
        let frame = Registers::here(&mut saved_fp);
        let memory = LiveStack::above(&frame, &self.thread_stack)?;
        if self.call_sites.is_stale(loader) {
            self.start_over(loader);
        }
        let start = (frame.sp, own_frames.boundary());
        if let Some(stack) = self.shortcuts.find(start, &memory, loader) {
            return Some(stack.clone());
        }
        let is_whole = match self.walk(frame, &memory, loader, own_frames) {
            Ok(is_whole) => is_whole,
            Err(Unloaded) => {
                self.start_over(loader);
                self.walk(frame, &memory, loader, own_frames).ok()?
            }
        };
        // The walk has read this through its address, so it must not be freed before now.
        std::hint::black_box(&saved_fp);
        if self.addresses.is_empty() {
            return None;
        }
        let hash = self.addresses.iter().rfold(is_whole.into(), hash_inside);
        let stack = self.stacks.get(&hash).cloned().or_else(|| self.insert(is_whole))?;
        self.shortcuts.add(start, &self.evidence, &stack);
        Some(stack)
    }

    /// Forgets all addresses, since another module may have those of one that was unloaded.
    #[cold]
    fn start_over(&mut self, loader: &Loader) {
        self.call_sites = CallSites::new(loader);
        self.shortcuts = Shortcuts::default();
        self.stacks.clear();
    }

    /// Fills `self.addresses` and `self.evidence`, and returns whether the walk reached the
    /// thread's outermost frame.
    #[inline(never)]
    fn walk(
        &mut self,
        mut frame: Registers,
        memory: &LiveStack,
        loader: &Loader,
        own_frames: OwnFrames,
    ) -> Result<bool, Unloaded> {
        let Evidence { words, modules } = &mut self.evidence;
        words.clear();
        modules.clear();
        self.addresses.clear();
        self.call_sites.begin_walk();
        let mut read = |address| {
            let value = memory.read(address)?;
            words.push((address, value));
            Some(value)
        };
        let mut is_own = true;
        for _ in 0..MAX_DEPTH {
            let Some((kind, rule)) = self.call_sites.next(frame.pc, loader, modules)? else {
                break;
            };
            let caller = rule.caller_of(&frame, &mut read);
            is_own = is_own
                && match own_frames {
                    OwnFrames::InOwnModule => kind.holds_this_code,
                    OwnFrames::Below(address) => caller.is_some_and(|caller| caller.sp <= address),
                };
            if !is_own && !kind.is_tracer {
                self.addresses.push(frame.pc);
            }
            match caller {
                Some(caller) => frame = caller,
                None => return Ok(rule.is_outermost()),
            }
        }
        Ok(false)
    }

    /// Caches the stack that is in `self.addresses`, and the stack of each of its callers.
    #[cold]
    fn insert(&mut self, is_whole: bool) -> Option<Stack> {
        if self.stacks.len() + self.addresses.len() > MAX_CALLSITES {
            self.stacks.clear();
        }
        let mut stack =
            if is_whole { None } else { Some(Callsite::new(None, Frame::outer_frames())) };
        let mut hash = is_whole.into();
        for return_address in self.addresses.iter().rev() {
            hash = hash_inside(hash, return_address);
            let address = self.call_sites.code_address(*return_address)?;
            let callsite = self.stacks.entry(hash).or_insert_with(|| {
                Callsite::at_address(stack, address.unnamed_frame(), Some(address))
            });
            stack = Some(callsite.clone());
        }
        stack
    }
}

/// Returns the hash of the stack that has one more frame than the stack with the hash `caller`.
#[inline]
fn hash_inside(caller: u64, return_address: &usize) -> u64 {
    FxBuildHasher.hash_one((caller, return_address))
}
