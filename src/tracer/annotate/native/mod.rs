//! Returns the native stack of the calling thread, as addresses in modules.
//!
//! Each thread caches the rule for leaving every call site that it has met, and every stack that it
//! has had. So a known stack costs one look-up for each frame, and takes no lock and no allocation.
//! Only a new call site reads a module's `.eh_frame`, for which it locks the loader's list.
//!
//! Nothing is guessed. A walk ends at code that has no rule, such as a JIT's.

mod call_sites;
mod loader;
mod registers;
mod rule;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap};

pub use loader::Loader;

use crate::os::thread;
use crate::trace::activity::{Callsite, Frame, Stack};
use call_sites::{CallSites, ModuleKind, StaleCache};
use registers::{LiveStack, Registers};

/// A walk visits no more frames than this, which bounds what a deep recursion costs.
const MAX_DEPTH: usize = 256;
/// A thread empties its cache of stacks when it holds this many different frames.
const MAX_CALLSITES: usize = 16 << 10;
/// PyTorch starts the names of its backward threads so.
const AUTOGRAD_THREAD: &[u8] = b"pt_autograd";

thread_local! {
    /// This is `None` on a thread that gets no native stacks.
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

/// Returns the calling thread's stack. This allocates only for a stack that is new to the thread.
#[inline]
pub fn stack(loader: &Loader, own_frames: OwnFrames) -> Option<Stack> {
    // The unwinder is gone while the thread ends, and it is already borrowed if a signal handler
    // has interrupted this function.
    let unwind = |unwinder: &Option<RefCell<Unwinder>>| {
        unwinder.as_ref()?.try_borrow_mut().ok()?.stack(loader, own_frames)
    };
    UNWINDER.try_with(unwind).ok()?
}

/// One thread's caches.
struct Unwinder {
    thread_stack: Range<usize>,
    call_sites: CallSites,
    /// The return addresses of the latest walk, innermost first.
    addresses: Vec<usize>,
    /// The stacks that the thread has had, by the hashes of their return addresses.
    stacks: FxHashMap<u64, Stack>,
}

impl Unwinder {
    fn for_this_thread() -> Option<Self> {
        // Such a thread runs only PyTorch, so its stacks would cost time and say nothing.
        if thread::current_name().starts_with(AUTOGRAD_THREAD) {
            return None;
        }
        Some(Self {
            thread_stack: registers::thread_stack()?,
            call_sites: CallSites::default(),
            addresses: Vec::new(),
            stacks: FxHashMap::default(),
        })
    }

    #[inline]
    fn stack(&mut self, loader: &Loader, own_frames: OwnFrames) -> Option<Stack> {
        let is_whole = match self.walk(loader, own_frames) {
            Ok(is_whole) => is_whole,
            // Another module may have the addresses of the one that was unloaded.
            Err(StaleCache) => {
                self.call_sites = CallSites::default();
                self.stacks.clear();
                self.walk(loader, own_frames).ok()?
            }
        };
        if self.addresses.is_empty() {
            return None;
        }
        let hash = self.addresses.iter().rfold(is_whole.into(), hash_inside);
        self.stacks.get(&hash).cloned().or_else(|| self.insert(is_whole))
    }

    /// Fills `self.addresses`, and returns whether the walk reached the thread's outermost frame.
    #[inline(never)]
    fn walk(&mut self, loader: &Loader, own_frames: OwnFrames) -> Result<bool, StaleCache> {
        self.addresses.clear();
        self.call_sites.begin_walk(loader)?;
        let mut frame = Registers::here();
        let Some(memory) = LiveStack::above(&frame, &self.thread_stack) else { return Ok(false) };
        let mut is_own = true;
        for _ in 0..MAX_DEPTH {
            let Some((kind, rule)) = self.call_sites.get(frame.pc, loader)? else { break };
            let caller = rule.caller_of(&frame, &memory);
            is_own = is_own
                && match own_frames {
                    OwnFrames::InOwnModule => kind == ModuleKind::Own,
                    OwnFrames::Below(address) => caller.is_some_and(|caller| caller.sp <= address),
                };
            if !is_own && kind != ModuleKind::Tracing {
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
