//! Parses copies of thread states and of frames, and follows a thread's chain of frames once.

use std::ops::Range;

use super::memory::{Fields, ReadAhead, WORD};
use super::threads::PythonThread;
use crate::tracer::annotate::python::layout::{self, BytecodePosition, FrameStorage, PythonLayout};

/// A longer chain is given up. Python's own limit of 1,000 calls makes at most 3,000 frames.
const MAX_CHAIN: usize = 8 << 10;
/// The next walk reads this far beyond the top of the data stack, where new frames will lie.
const ROOM_FOR_NEW_FRAMES: usize = 1 << 10;
/// The size of a chunk of the data stack, unless one frame needs more.
const CHUNK_SIZE: usize = 16 << 10;

/// The fields of a thread state that lead to its frames.
pub struct ThreadFields {
    pub pthread: usize,
    /// This points to the innermost frame, or to a `_PyCFrame` that does.
    pub top: usize,
    /// This is all zeros before Python 3.11, and until the thread's first call.
    pub data_stack: DataStack,
}

/// The current chunk of a thread's data stack.
#[derive(Clone, Default)]
pub struct DataStack {
    /// The part that holds frames, together with the chunk's header.
    pub used: Range<usize>,
    /// The rest, in which the frames that have returned still lie.
    pub free: Range<usize>,
}

/// The fields of one frame.
#[derive(Clone, Copy)]
pub struct FrameFields {
    pub address: usize,
    pub caller: usize,
    /// This is `None` for a frame that only marks where C called into Python.
    pub code: Option<usize>,
    /// How far the frame has come in its bytecode, in bytes.
    pub offset: i32,
    pub kind: FrameKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FrameKind {
    /// Python 3.9 and 3.10 have only this kind.
    Object {
        is_executing: bool,
    },
    OnDataStack,
    /// The frame lies in a generator or a coroutine, and has a caller only while it runs.
    Generator,
    /// The frame belongs to the interpreter, or to a frame object that has outlived its call.
    Other,
}

/// The frames that one walk found. The thread ran on meanwhile, so they may be of different times.
pub struct Chain {
    /// The outermost frame comes first.
    pub frames: Vec<FrameFields>,
    /// The address of the `_PyCFrame` that the walk began at, in the versions that have one.
    pub c_frame: Option<usize>,
}

impl ThreadFields {
    pub fn size(layout: &PythonLayout) -> usize {
        match layout.frame_storage {
            FrameStorage::Heap { .. } => layout.pthread + WORD,
            FrameStorage::DataStack { chunk } => chunk + layout::LIMIT_AFTER_CHUNK + WORD,
        }
    }

    pub fn parse(state: Fields<'_>, layout: &PythonLayout) -> Self {
        let data_stack = match layout.frame_storage {
            FrameStorage::Heap { .. } => DataStack::default(),
            FrameStorage::DataStack { chunk } => {
                let top = state.word(chunk + layout::TOP_AFTER_CHUNK);
                let limit = state.word(chunk + layout::LIMIT_AFTER_CHUNK);
                DataStack { used: state.word(chunk)..top, free: top..limit }
            }
        };
        Self { pthread: state.word(layout.pthread), top: state.word(layout.top_frame), data_stack }
    }
}

impl FrameFields {
    pub fn size(layout: &PythonLayout) -> usize {
        match (layout.frame_storage, layout.position) {
            (FrameStorage::Heap { state, .. }, _) => state + 1,
            (_, BytecodePosition::Pointer { owner, .. }) => owner + 1,
            (_, BytecodePosition::Index { at, .. }) => at + size_of::<i32>(),
        }
    }

    pub fn parse(address: usize, frame: Fields<'_>, layout: &PythonLayout) -> Self {
        // From Python 3.14 on, the pointer has flags in its two lowest bits.
        let (caller, code) = (frame.word(layout.caller), frame.word(layout.code) & !3);
        let (offset, kind) = match layout.position {
            BytecodePosition::Index { at, unit } => {
                let is_executing = matches!(layout.frame_storage,
                    FrameStorage::Heap { state, executing } if frame.byte(state) == executing);
                (frame.int(at).saturating_mul(unit), FrameKind::Object { is_executing })
            }
            BytecodePosition::Pointer { at, bytecode, owner } => {
                let kind = match frame.byte(owner) {
                    layout::OWNED_BY_THREAD => FrameKind::OnDataStack,
                    layout::OWNED_BY_GENERATOR => FrameKind::Generator,
                    layout::OWNED_BY_INTERPRETER.. => {
                        return Self {
                            address,
                            caller,
                            code: None,
                            offset: 0,
                            kind: FrameKind::Other,
                        };
                    }
                    _ => FrameKind::Other,
                };
                let offset = frame.word(at).wrapping_sub(code).wrapping_sub(bytecode);
                (offset.cast_signed().try_into().unwrap_or(i32::MAX), kind)
            }
        };
        Self { address, caller, code: Some(code), offset, kind }
    }
}

impl Chain {
    /// Follows the frames of `thread`. Returns `None` if they led astray, and an empty chain if the
    /// thread runs no Python.
    pub fn walk(
        thread: &PythonThread,
        layout: &PythonLayout,
        memory: &mut ReadAhead<'_>,
    ) -> Option<Self> {
        let state = memory.read(thread.state, ThreadFields::size(layout))?;
        let ThreadFields { pthread, top, data_stack } = ThreadFields::parse(state, layout);
        if pthread != thread.pthread {
            // The state has gone to another thread since it was listed.
            return Some(Self { frames: Vec::new(), c_frame: None });
        }
        let DataStack { used, free } = &data_stack;
        if (1..=CHUNK_SIZE).contains(&used.len()) && used.end < usize::MAX / 2 {
            memory.expect(used.start..used.end + free.len().min(ROOM_FOR_NEW_FRAMES));
        }
        let (c_frame, innermost) = match layout.in_c_frame {
            Some(offset) => (Some(top), memory.word(top, offset)?),
            None => (None, top),
        };
        let mut frames = follow(innermost, |address| {
            let frame = memory.read(address, FrameFields::size(layout))?;
            let frame = FrameFields::parse(address, frame, layout);
            Some((frame, frame.caller))
        })?;
        frames.reverse();
        if outermost_on_data_stack(&frames) != data_stack.bottom(memory)? {
            return None;
        }
        if frames.iter().all(|frame| frame.code.is_none()) {
            frames.clear();
        }
        Some(Self { frames, c_frame })
    }
}

fn outermost_on_data_stack(frames: &[FrameFields]) -> Option<usize> {
    frames.iter().find(|frame| frame.kind == FrameKind::OnDataStack).map(|frame| frame.address)
}

impl DataStack {
    /// Returns the address of the first frame in the oldest chunk, if the stack has any frame.
    ///
    /// A chain that starts elsewhere has ended early at a suspended generator, or has strayed into
    /// the frames of another thread or greenlet.
    fn bottom(&self, memory: &mut ReadAhead<'_>) -> Option<Option<usize>> {
        let chunks = follow(self.used.start, |chunk| {
            Some((chunk, memory.word(chunk, layout::PREVIOUS_CHUNK)?))
        })?;
        let bottom = chunks.last().map(|oldest| oldest + layout::FIRST_FRAME_IN_CHUNK);
        Some(if bottom == Some(self.used.end) { None } else { bottom })
    }
}

/// Collects a linked list that ends in a null pointer. `read` returns the item at an address, and
/// the next address. Returns `None` if an item cannot be read, or if the list does not end.
pub fn follow<T>(
    mut address: usize,
    mut read: impl FnMut(usize) -> Option<(T, usize)>,
) -> Option<Vec<T>> {
    let (mut items, mut landmark) = (Vec::with_capacity(64), 0);
    while address != 0 {
        if address == landmark || items.len() == MAX_CHAIN {
            return None;
        }
        // This is Brent's way to notice a cycle early.
        if items.len().is_power_of_two() {
            landmark = address;
        }
        let (item, next) = read(address)?;
        items.push(item);
        address = next;
    }
    Some(items)
}
