//! Reads the stack of a thread that does not stop for it.
//!
//! A Python call can take less time than reading one frame from another core. So one walk often
//! pairs a caller's line with a callee of another moment, and even two walks can agree on such a
//! pair. A read therefore has two steps:
//!
//! 1. A walk along the pointers finds a [`Chain`], which is only a guess.
//! 2. One system call copies the thread's state and all those frames [`PASSES`] times over. Between
//!    the middle passes it copies the evidence for their code objects.
//!
//! A frame counts if every pass shows it alive, with the same caller and code, and if its callers
//! never moved. The stack ends at the first frame that moved. So a call that ends during the read,
//! which takes some microseconds, counts for the line that made it.

use std::iter;
use std::ops::Range;
use std::rc::Rc;

use super::code::{Code, CodeCache};
use super::frames::{Chain, DataStack, FrameFields, FrameKind, ThreadFields};
use super::memory::{CopyPlan, Fields, ReadAhead, WORD, span};
use super::threads::PythonThread;
use crate::os::memory_copier::MemoryCopier;
use crate::trace::activity::{Callsites, Frame, MAX_FRAMES, Stack};
use crate::tracer::annotate::python::Interpreter;
use crate::tracer::annotate::python::layout::{FrameStorage, PythonLayout};

/// For a false stack to count, every pass has to be torn in the same way.
const PASSES: usize = 8;
/// A read starts again only if it confirmed nothing. Trying again for more frames would favour
/// the code that runs slowly.
const TRIES: usize = 8;
/// A read is given up if it would copy more bytes than this.
const MAX_COPY: usize = 16 << 20;

/// No consistent stack could be read, because the thread changed it too fast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Torn;

pub struct StackReader {
    python: &'static Interpreter,
    codes: CodeCache,
    stacks: Callsites,
    copy: Vec<u8>,
}

/// What the previous walk of a thread found.
#[derive(Default)]
pub struct PreviousWalk {
    ranges: Vec<Range<usize>>,
    outermost_frame: usize,
}

/// A frame of the chain, with its code if it has any.
struct Candidate {
    frame: FrameFields,
    code: Option<Rc<Code>>,
}

/// What one pass saw.
struct Pass {
    /// The thread's pointer to its innermost frame, or to a `_PyCFrame` that was not copied.
    top: usize,
    data_stack: DataStack,
    /// The candidates, as far as each still has its caller and its code.
    frames: Vec<FrameFields>,
}

impl StackReader {
    pub fn new(python: &'static Interpreter) -> Self {
        Self { python, codes: CodeCache::default(), stacks: Callsites::default(), copy: Vec::new() }
    }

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
            if let Some(frames) = self.confirm(thread, &chain, is_rooted, copier)
                && let Some(stack) = self.intern(&frames)
            {
                return Ok(Some(stack));
            }
        }
        Err(Torn)
    }

    /// Returns the outer part of `chain` that the thread provably had. `is_rooted` says whether
    /// the outermost frame is known to be this thread's.
    fn confirm(
        &mut self,
        thread: &PythonThread,
        chain: &Chain,
        is_rooted: bool,
        copier: &mut MemoryCopier,
    ) -> Option<Vec<Frame>> {
        let (python, layout) = (self.python, self.python.layout);
        let candidates = self.candidates(chain, copier);
        let mut codes = Vec::from_iter(candidates.iter().filter_map(|each| each.code.as_deref()));
        codes.sort_unstable_by_key(|code| std::ptr::from_ref(*code));
        codes.dedup_by_key(|code| std::ptr::from_ref(*code));
        let plan = PassPlan::new(thread, chain.c_frame, &candidates, layout)?;

        let half = iter::repeat_n(plan.copy.ranges(), PASSES / 2).flatten();
        let evidence = codes.iter().flat_map(|code| code.evidence(layout));
        let half_size = plan.copy.size() * PASSES / 2;
        if 2 * half_size + evidence.clone().map(|range| range.len()).sum::<usize>() > MAX_COPY {
            return None;
        }
        if copier.copy(half.clone().chain(evidence).chain(half), &mut self.copy).is_err() {
            // The memory that is gone may be that of a cached code object.
            codes.iter().for_each(|code| self.codes.forget(code.address));
            return None;
        }
        let (before, rest) = self.copy.split_at(half_size);
        let (mut evidence, after) = rest.split_at(rest.len() - half_size);
        codes.retain(|code| !code.matches(&mut evidence, python));
        let outdated = Vec::from_iter(codes.iter().map(|code| code.address));
        outdated.iter().for_each(|&address| self.codes.forget(address));

        let copies = [before, after].into_iter().flat_map(|half| half.chunks(plan.copy.size()));
        let passes: Vec<_> = copies.map(|copy| plan.parse(copy)).collect::<Option<_>>()?;
        let confirmed = stable_frames(&candidates, &passes, is_rooted)?;
        if confirmed.iter().any(|frame| frame.code.is_some_and(|code| outdated.contains(&code))) {
            return None;
        }
        Some(describe(confirmed, &candidates))
    }

    /// Returns the frames of `chain` up to the first whose code cannot be read.
    fn candidates(&mut self, chain: &Chain, copier: &mut MemoryCopier) -> Vec<Candidate> {
        let mut candidates = Vec::with_capacity(chain.frames.len());
        candidates.extend(chain.frames.iter().map_while(|&frame| {
            let code = match frame.code {
                Some(address) => Some(self.codes.get(address, self.python, copier)?),
                None => None,
            };
            Some(Candidate { frame, code })
        }));
        candidates
    }

    /// Returns the stack of `frames`, which come outermost first.
    fn intern(&mut self, frames: &[Frame]) -> Option<Stack> {
        let (dropped, kept) = frames.split_at(frames.len().saturating_sub(MAX_FRAMES - 1));
        let mut stack = None;
        if !dropped.is_empty() {
            stack = Some(self.stacks.inside(None, &Frame::outer_frames()));
        }
        for frame in kept {
            stack = Some(self.stacks.inside(stack.as_ref(), frame));
        }
        stack
    }
}

/// What each pass copies, and where each part lies in its copy.
struct PassPlan<'a> {
    copy: CopyPlan,
    layout: &'a PythonLayout,
    thread: &'a PythonThread,
    candidates: &'a [Candidate],
    state: Range<usize>,
    tid: Range<usize>,
    /// The address of the chain's `_PyCFrame`, and the place of its pointer to a frame.
    c_frame: Option<(usize, Range<usize>)>,
    frames: Vec<Range<usize>>,
}

impl<'a> PassPlan<'a> {
    fn new(
        thread: &'a PythonThread,
        c_frame: Option<usize>,
        candidates: &'a [Candidate],
        layout: &'a PythonLayout,
    ) -> Option<Self> {
        let state = span(thread.state, ThreadFields::size(layout));
        let tid = span(thread.tid_address, size_of::<u32>());
        let top = c_frame.zip(layout.in_c_frame).map(|(at, offset)| span(at + offset, WORD));
        let frames =
            candidates.iter().map(|each| span(each.frame.address, FrameFields::size(layout)));
        let wanted = frames.clone().chain([state.clone(), tid.clone()]).chain(top.clone());
        let copy = CopyPlan::covering(wanted.collect());
        Some(Self {
            layout,
            thread,
            candidates,
            state: copy.locate(&state)?,
            tid: copy.locate(&tid)?,
            c_frame: c_frame.zip(top.and_then(|top| copy.locate(&top))),
            frames: frames.map(|frame| copy.locate(&frame)).collect::<Option<_>>()?,
            copy,
        })
    }

    /// Returns `None` if the state is no longer that of the thread.
    fn parse(&self, copy: &[u8]) -> Option<Pass> {
        let at = |place: &Range<usize>| Fields(&copy[place.clone()]);
        let ThreadFields { pthread, mut top, data_stack } =
            ThreadFields::parse(at(&self.state), self.layout);
        if (pthread, at(&self.tid).int(0).cast_unsigned())
            != (self.thread.pthread, self.thread.id.0)
        {
            return None;
        }
        if let Some((address, pointer)) = &self.c_frame
            && *address == top
        {
            top = at(pointer).word(0);
        }
        let mut frames = Vec::with_capacity(self.frames.len());
        for (Candidate { frame: before, .. }, place) in self.candidates.iter().zip(&self.frames) {
            let now = FrameFields::parse(before.address, at(place), self.layout);
            if (now.caller, now.code) != (before.caller, before.code) {
                break;
            }
            frames.push(now);
        }
        Some(Pass { top, data_stack, frames })
    }
}

impl Pass {
    /// Returns how many frames lead up to the thread's innermost, if that is one of them.
    fn depth_of_top(&self) -> Option<usize> {
        Some(self.frames.iter().rposition(|frame| frame.address == self.top)? + 1)
    }

    /// Returns how many of the frames were alive. A frame that has returned keeps its contents.
    fn live_depth(&self) -> usize {
        let DataStack { used, free } = &self.data_stack;
        if let Some(depth) = self.depth_of_top() {
            let frames = self.frames[..depth].iter();
            return frames.take_while(|frame| !free.contains(&frame.address)).count();
        }
        // The thread is in a frame that the walk did not meet. All up to the last frame in the used
        // part of the data stack are alive, and each later frame has to show it by itself.
        let last_used = self.frames.iter().rposition(|frame| used.contains(&frame.address));
        let depth = last_used.map_or(0, |index| index + 1);
        let is_alive = |frame: &&FrameFields| match frame.kind {
            FrameKind::Object { is_executing } => is_executing,
            FrameKind::Generator | FrameKind::Other => last_used.is_some(),
            FrameKind::OnDataStack => false,
        };
        depth + self.frames[depth..].iter().take_while(is_alive).count()
    }
}

/// Returns the frames on which the walk and all passes agree, as the first pass saw them. Only the
/// last of those may have moved. Returns `None` if the read should start again.
fn stable_frames<'a>(
    candidates: &[Candidate],
    passes: &'a [Pass],
    is_rooted: bool,
) -> Option<&'a [FrameFields]> {
    let first = passes.first()?;
    // A thread that stands still in a frame that the walk did not meet can be read exactly.
    let stands_still = passes.iter().all(|pass| pass.top == first.top);
    if (stands_still || !is_rooted) && passes.iter().all(|pass| pass.depth_of_top().is_none()) {
        return None;
    }
    let alive = passes.iter().map(Pass::live_depth).min()?;
    let has_moved = |&index: &usize| {
        passes.iter().any(|pass| pass.frames[index].offset != candidates[index].frame.offset)
    };
    Some(&first.frames[..(0..alive).find(has_moved).map_or(alive, |index| index + 1)])
}

/// Returns the frames that `sys._getframe` would show, outermost first.
fn describe(frames: &[FrameFields], candidates: &[Candidate]) -> Vec<Frame> {
    let mut described = Vec::with_capacity(frames.len());
    for (frame, candidate) in frames.iter().zip(candidates) {
        let Some(code) = &candidate.code else { continue };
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
