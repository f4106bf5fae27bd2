//! Copies a chain of frames several times over, and finds the part on which all copies agree.
//!
//! ```text
//! one copy:  pass, pass, pass, pass, evidence for the code objects, pass, pass, pass, pass
//! one pass:  the thread's state, its id, and the start of each frame, in address order
//! ```
//!
//! A frame counts if every pass shows it alive, with the caller and the code that the walk found,
//! and if none of its callers has moved. For a false stack to count, the walk and every pass would
//! have to be torn in the same way.

use std::iter;
use std::ops::Range;

use super::frames::{Chain, DataStack, FrameFields, FrameKind, ThreadFields};
use super::memory::{CopyPlan, Fields, WORD, span};
use super::threads::PythonThread;
use crate::os::memory_copier::MemoryCopier;
use crate::tracer::annotate::python::layout::PythonLayout;

const PASSES: usize = 8;
/// This many passes have to agree on the line of a frame that moves.
const PASSES_FOR_A_LINE: usize = 3;
/// A read is given up if it would copy more bytes than this.
const MAX_COPY: usize = 16 << 20;

/// What each pass copies, and where each part lies in its copy.
pub struct PassPlan<'a> {
    thread: &'a PythonThread,
    chain: &'a Chain,
    layout: &'a PythonLayout,
    copy: CopyPlan,
    state: Range<usize>,
    tid: Range<usize>,
    /// The pointer to the innermost frame, in the chain's `_PyCFrame`.
    in_c_frame: Option<Range<usize>>,
    frames: Vec<Range<usize>>,
}

/// What one pass saw.
pub struct Pass {
    /// The thread's pointer to its innermost frame, or to a `_PyCFrame` that was not copied.
    top: usize,
    data_stack: DataStack,
    /// The chain's frames, as far as each still has its caller and its code.
    frames: Vec<FrameFields>,
}

impl<'a> PassPlan<'a> {
    pub fn new(
        thread: &'a PythonThread,
        chain: &'a Chain,
        layout: &'a PythonLayout,
    ) -> Option<Self> {
        let state = span(thread.state, ThreadFields::size(layout));
        let tid = span(thread.tid_address, size_of::<u32>());
        let top = chain.c_frame.zip(layout.in_c_frame).map(|(at, offset)| span(at + offset, WORD));
        let frames =
            chain.frames.iter().map(|frame| span(frame.address, FrameFields::size(layout)));
        let wanted = frames.clone().chain([state.clone(), tid.clone()]).chain(top.clone());
        let copy = CopyPlan::covering(wanted.collect());
        Some(Self {
            thread,
            chain,
            layout,
            state: copy.locate(&state)?,
            tid: copy.locate(&tid)?,
            in_c_frame: top.and_then(|top| copy.locate(&top)),
            frames: frames.map(|frame| copy.locate(&frame)).collect::<Option<_>>()?,
            copy,
        })
    }

    /// Makes the passes, and returns them with the copy of `evidence`, which lies in `buffer`.
    /// Returns `None` if some of the memory is gone, or if the thread has ended.
    pub fn run<'buffer>(
        &self,
        evidence: impl Iterator<Item = Range<usize>> + Clone,
        copier: &mut MemoryCopier,
        buffer: &'buffer mut Vec<u8>,
    ) -> Option<(Vec<Pass>, &'buffer [u8])> {
        let half = iter::repeat_n(self.copy.ranges(), PASSES / 2).flatten();
        let half_size = self.copy.size() * PASSES / 2;
        let evidence_size: usize = evidence.clone().map(|range| range.len()).sum();
        if 2 * half_size + evidence_size > MAX_COPY {
            return None;
        }
        // Any readable bytes will do to start the second half on a whole word.
        let padding = span(self.thread.state, evidence_size.next_multiple_of(WORD) - evidence_size);
        copier.copy(half.clone().chain(evidence).chain([padding]).chain(half), buffer).ok()?;
        let (before, rest) = buffer.split_at(half_size);
        let (evidence, after) = rest.split_at(rest.len() - half_size);
        let copies = [before, after].into_iter().flat_map(|half| half.chunks(self.copy.size()));
        Some((copies.map(|copy| self.parse(copy)).collect::<Option<_>>()?, evidence))
    }

    fn parse(&self, copy: &[u8]) -> Option<Pass> {
        let at = |place: &Range<usize>| Fields(&copy[place.clone()]);
        let ThreadFields { pthread, mut top, data_stack } =
            ThreadFields::parse(at(&self.state), self.layout);
        let id = at(&self.tid).int(0).cast_unsigned();
        if pthread != self.thread.pthread || id != self.thread.id.0 {
            return None;
        }
        if let Some(pointer) = &self.in_c_frame
            && self.chain.c_frame == Some(top)
        {
            top = at(pointer).word(0);
        }
        let mut frames = Vec::with_capacity(self.frames.len());
        for (walked, place) in iter::zip(&self.chain.frames, &self.frames) {
            let frame = FrameFields::parse(walked.address, at(place), self.layout);
            if (frame.caller, frame.code) != (walked.caller, walked.code) {
                break;
            }
            frames.push(frame);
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

/// Returns on how many frames the walk and all passes agree. Only the last of those may have moved.
/// Returns `None` if the read should start again.
///
/// `is_rooted` says whether the outermost frame is already known to be this thread's.
pub fn confirmed_depth(walked: &[FrameFields], passes: &[Pass], is_rooted: bool) -> Option<usize> {
    let first = passes.first()?;
    // A thread may have been stopped halfway through a call, with an old frame back in the used
    // part of its data stack. Only a top that lies on that stack, or is known, rules this out.
    let used = &first.data_stack.used;
    let stands_still = passes.iter().all(|pass| pass.top == first.top);
    let may_be_halfway = stands_still && !used.is_empty() && !used.contains(&first.top);
    if (may_be_halfway || !is_rooted) && passes.iter().all(|pass| pass.depth_of_top().is_none()) {
        return None;
    }
    let alive = passes.iter().map(Pass::live_depth).min()?;
    let has_moved = |&index: &usize| {
        passes.iter().any(|pass| pass.frames[index].offset != walked[index].offset)
    };
    Some((0..alive).find(has_moved).map_or(alive, |index| index + 1))
}

/// Returns the confirmed frames up to the one at `last`, which may have moved. `line_at` gives the
/// line of an offset in its code.
///
/// Between two passes, the caller may have made another call of the same function and come back.
/// One torn pass then shows a line that only the other call reaches. So the frame is left out
/// unless several passes agree on its line.
pub fn with_agreed_line(
    passes: &[Pass],
    last: usize,
    line_at: impl Fn(i32) -> u32,
) -> &[FrameFields] {
    let lines = Vec::from_iter(passes.iter().map(|pass| line_at(pass.frames[last].offset)));
    let is_agreed = |line| lines.iter().filter(|&other| other == line).count() >= PASSES_FOR_A_LINE;
    let frames = &passes[0].frames;
    match lines.iter().position(is_agreed) {
        Some(index) => &passes[index].frames[..=last],
        None if frames[..last].iter().all(|caller| caller.code.is_none()) => &frames[..=last],
        None => &frames[..last],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The address of a frame that is not on the data stack.
    const GENERATOR: usize = 5000;

    /// Three frames that lie at 100, 200 and 300 on a data stack, at these offsets in their code.
    fn frames(offsets: [i32; 3]) -> Vec<FrameFields> {
        let frame = |(address, offset)| FrameFields {
            address,
            caller: address - 100,
            code: Some(1),
            offset,
            kind: FrameKind::OnDataStack,
        };
        Vec::from_iter(iter::zip([100, 200, 300], offsets).map(frame))
    }

    /// A pass whose data stack is in use up to `end`.
    fn pass(top: usize, end: usize, offsets: [i32; 3]) -> Pass {
        let data_stack = DataStack { used: 68..end, free: end..1000 };
        Pass { top, data_stack, frames: frames(offsets) }
    }

    fn depth(passes: &[Pass], is_rooted: bool) -> Option<usize> {
        confirmed_depth(&frames([2, 4, 6]), passes, is_rooted)
    }

    #[test]
    fn a_stack_ends_at_the_first_frame_that_moved() {
        for (offsets, expected) in [([2, 4, 6], 3), ([2, 4, 8], 3), ([2, 8, 6], 2), ([8, 4, 6], 1)]
        {
            let passes = [pass(300, 400, [2, 4, 6]), pass(300, 400, offsets)];
            assert_eq!(depth(&passes, true), Some(expected));
        }
    }

    #[test]
    fn a_moving_frame_needs_several_passes_on_one_line_unless_it_is_the_outermost() {
        let offsets = |last: usize, seen: [i32; 4]| {
            let passes = seen.map(|offset| pass(300, 400, [offset; 3]));
            let frames = with_agreed_line(&passes, last, |offset| offset.cast_unsigned() / 10);
            Vec::from_iter(frames.iter().map(|frame| frame.offset))
        };
        assert_eq!(offsets(1, [30, 12, 14, 16]), [12, 12]);
        assert_eq!(offsets(1, [30, 12, 14, 20]), [30]);
        assert_eq!(offsets(0, [30, 12, 14, 20]), [30]);
    }

    #[test]
    fn a_frame_that_has_returned_does_not_count_although_it_is_unchanged() {
        for (top, end) in [(200, 400), (GENERATOR, 300), (300, 300)] {
            assert_eq!(
                depth(&[pass(300, 400, [2, 4, 6]), pass(top, end, [2, 4, 6])], true),
                Some(2)
            );
        }
    }

    #[test]
    fn a_thread_in_newer_frames_counts_unless_the_root_or_the_data_stack_is_in_doubt() {
        let in_frames = |tops: [usize; 2]| tops.map(|top| pass(top, 500, [2, 4, 6]));
        assert_eq!(depth(&in_frames([400, 400]), true), Some(3));
        assert_eq!(depth(&in_frames([400, 400]), false), None);
        assert_eq!(depth(&in_frames([GENERATOR, 400]), true), Some(3));
        assert_eq!(depth(&in_frames([GENERATOR, GENERATOR]), true), None);
    }
}
