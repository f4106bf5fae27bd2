//! Reads the stack of a thread that does not stop for it.
//!
//! A Python call can take less time than reading one frame from another core. So one walk often
//! pairs a caller's line with a callee of another moment, and even two walks can agree on such a
//! pair. A read therefore has three steps:
//!
//! 1. A walk along the pointers finds a [`Chain`], which is only a guess.
//! 2. The [passes](super::passes) confirm the part of it that lasts for some microseconds.
//! 3. That alone would miss most short calls. So the rest of the guess is believed too, as far as
//!    an earlier read has confirmed the very same stack.
//!
//! A call that neither step accepts counts for the line that made it.

use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use super::code::{Code, CodeCache};
use super::frames::{Chain, FrameFields, FrameKind};
use super::memory::ReadAhead;
use super::passes::{PassPlan, confirmed_depth, with_agreed_line};
use super::threads::PythonThread;
use crate::os::memory_copier::MemoryCopier;
use crate::trace::activity::{Callsites, Frame, MAX_FRAMES, Stack};
use crate::tracer::annotate::python::Interpreter;
use crate::tracer::annotate::python::layout::FrameStorage;

/// A read starts again only if it confirmed nothing. Trying again for more frames would favour
/// the code that runs slowly.
const TRIES: usize = 8;

/// No consistent stack could be read, because the thread changed it too fast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Torn;

pub struct StackReader {
    python: &'static Interpreter,
    codes: CodeCache,
    /// Only stacks that the passes have confirmed get in here.
    confirmed: Callsites,
    buffer: Vec<u8>,
}

/// What the previous walk of a thread found.
#[derive(Default)]
pub struct PreviousWalk {
    ranges: Vec<Range<usize>>,
    outermost_frame: usize,
}

impl StackReader {
    pub fn new(python: &'static Interpreter) -> Self {
        let (codes, confirmed, buffer) = Default::default();
        Self { python, codes, confirmed, buffer }
    }

    /// Returns `None` if the thread has no Python frames.
    pub fn read(
        &mut self,
        thread: &PythonThread,
        previous: &mut PreviousWalk,
        copier: &mut MemoryCopier,
    ) -> Result<Option<Stack>, Torn> {
        for _ in 0..TRIES {
            let memory = &mut ReadAhead::new(copier, &mut previous.ranges);
            let Some(chain) = Chain::walk(thread, self.python.layout, memory) else { continue };
            let Some(outermost) = chain.frames.first() else { return Ok(None) };
            let is_rooted = match self.python.layout.frame_storage {
                FrameStorage::DataStack { .. } => true,
                // A frame object that has returned may be running on another thread by now, and
                // nothing in it says so. Two walks do not both stray there.
                FrameStorage::Heap { .. } => previous.outermost_frame == outermost.address,
            };
            previous.outermost_frame = outermost.address;
            if let Some(stack) = self.confirm(thread, chain, is_rooted, copier) {
                return Ok(Some(stack));
            }
        }
        Err(Torn)
    }

    /// Returns as much of `chain` as the thread is known to have had.
    fn confirm(
        &mut self,
        thread: &PythonThread,
        mut chain: Chain,
        is_rooted: bool,
        copier: &mut MemoryCopier,
    ) -> Option<Stack> {
        let python = self.python;
        let mut codes = self.codes_of(&chain.frames, copier);
        chain.frames.truncate(codes.len());
        let mut distinct = Vec::from_iter(codes.iter().flatten().map(Rc::as_ref));
        distinct.sort_unstable_by_key(|&code| ptr::from_ref(code));
        distinct.dedup_by_key(|&mut code| ptr::from_ref(code));

        let evidence = distinct.iter().flat_map(|code| code.evidence(python.layout));
        let plan = PassPlan::new(thread, &chain, python.layout)?;
        let Some((passes, mut evidence)) = plan.run(evidence, copier, &mut self.buffer) else {
            // The memory that is gone may be that of a cached code object.
            distinct.iter().for_each(|code| self.codes.forget(code.address));
            return None;
        };
        distinct.retain(|code| !code.matches(&mut evidence, python));
        let outdated = Vec::from_iter(distinct.iter().map(|code| code.address));
        outdated.iter().for_each(|&address| self.codes.forget(address));
        let is_outdated = |frame: &FrameFields| frame.code.is_some_and(|at| outdated.contains(&at));
        codes.truncate(chain.frames.iter().position(is_outdated).unwrap_or(codes.len()));

        let last = confirmed_depth(&chain.frames, &passes, is_rooted)?.checked_sub(1)?;
        // If a live frame has new code at an old address, the next try will read that code.
        let code = codes.get(last)?.as_ref();
        let line_at = |offset| code.map_or(0, |code| code.line_at(offset));
        let confirmed = describe(with_agreed_line(&passes, last, line_at), &codes);
        let stack = self.remember(&confirmed)?;
        let guess = describe(&chain.frames, &codes);
        if guess != confirmed
            && let Some(recalled) = self.recall(&guess)
            && recalled.depth >= stack.depth
        {
            return Some(recalled.clone());
        }
        Some(stack)
    }

    /// Returns the code of each frame that has any, up to the first code that cannot be read.
    fn codes_of(
        &mut self,
        frames: &[FrameFields],
        copier: &mut MemoryCopier,
    ) -> Vec<Option<Rc<Code>>> {
        let mut codes = Vec::with_capacity(frames.len());
        codes.extend(frames.iter().map_while(|frame| match frame.code {
            Some(address) => self.codes.get(address, self.python, copier).map(Some),
            None => Some(None),
        }));
        codes
    }

    /// Returns the stack of `frames`, which are confirmed and come outermost first.
    fn remember(&mut self, frames: &[Frame]) -> Option<Stack> {
        let (dropped, kept) = frames.split_at(frames.len().saturating_sub(MAX_FRAMES - 1));
        let mut stack = None;
        if !dropped.is_empty() {
            stack = Some(self.confirmed.inside(None, &Frame::outer_frames()));
        }
        for frame in kept {
            stack = Some(self.confirmed.inside(stack.as_ref(), frame));
        }
        stack
    }

    /// Returns the longest confirmed stack that `frames` start with.
    fn recall(&self, frames: &[Frame]) -> Option<&Stack> {
        let mut stack = None;
        for frame in frames {
            let Some(longer) = self.confirmed.get(stack, frame) else { break };
            stack = Some(longer);
        }
        stack
    }
}

/// Returns those of the frames that `sys._getframe` would show, as far as there are `codes`.
fn describe(frames: &[FrameFields], codes: &[Option<Rc<Code>>]) -> Vec<Frame> {
    let mut described = Vec::with_capacity(frames.len());
    for (frame, code) in frames.iter().zip(codes) {
        let Some(code) = code else { continue };
        if !code.has_offset(frame.offset) {
            // The frame is being filled in, and has its new code but still its old position.
            break;
        }
        if frame.kind == FrameKind::Generator || !code.is_in_prologue(frame.offset) {
            described.push(code.frame_at(frame.offset));
        }
    }
    described
}
