//! Checks the stack of a stopped thread before the stub runs on it.

use std::mem::offset_of;

use super::modules::AddressSpace;
use super::tracee::Registers;

/// The stub and `pthread_create` need at most this much stack.
const BYTES_NEEDED: u64 = 16 << 10;
/// A deeper stack is refused, since the thread would stay stopped for too long while we read it.
const MAX_BYTES_IN_USE: u64 = 8 << 20;

// These offsets are into the `ucontext_t` that the kernel pushes when it calls a signal handler.
const LINK_AT: usize = offset_of!(libc::ucontext_t, uc_link);
const CODE_SEGMENT_AT: usize =
    offset_of!(libc::ucontext_t, uc_mcontext.gregs) + 8 * libc::REG_CSGSFS as usize;
const FPU_POINTER_AT: usize = offset_of!(libc::ucontext_t, uc_mcontext.fpregs);
/// The kernel saves the FPU's state less than this many bytes above the `ucontext_t`.
const MAX_FPU_DISTANCE: u64 = 1024;

/// Returns whether the thread runs on its own stack, with room for the stub, and outside any
/// signal handler.
///
/// The stack of a coroutine, or an alternate signal stack, is refused because its size is unknown.
/// A signal handler is refused because it may have interrupted code that holds a lock, such as
/// `malloc`. `pthread_create` would then wait for that lock for ever.
pub fn is_safe_for_stub(space: &AddressSpace, registers: &Registers) -> bool {
    let Registers { rsp, fs_base, .. } = *registers;
    let Some(stack) = space.mappings.iter().find(|mapping| mapping.addresses.contains(&rsp)) else {
        return false;
    };
    let top = if stack.path == "[stack]" {
        stack.addresses.end
    } else if (rsp..stack.addresses.end).contains(&fs_base) {
        // glibc keeps a thread's descriptor, to which `fs_base` points, at the top of its stack.
        fs_base
    } else {
        return false;
    };
    if rsp - stack.addresses.start < BYTES_NEEDED || top - rsp > MAX_BYTES_IN_USE {
        return false;
    }
    let start = rsp.next_multiple_of(8);
    let in_use = space.read_bytes(start, top.saturating_sub(start) as usize);
    in_use.is_some_and(|bytes| !has_signal_frame(&bytes, start, registers.cs))
}

/// Searches `stack`, which was read from `address`, for the context that the kernel saves for a
/// signal handler. Such a context has no link, names the thread's code segment, and points to the
/// FPU's state just above itself.
///
/// The frame of a handler that has returned can survive in memory that a later function has not
/// written yet. It is found too, which only makes us pass over a thread that was safe.
fn has_signal_frame(stack: &[u8], address: u64, code_segment: u64) -> bool {
    let (words, _) = stack.as_chunks::<8>();
    words.windows(FPU_POINTER_AT / 8 + 1).zip((address..).step_by(8)).any(|(context, start)| {
        let field = |offset: usize| u64::from_le_bytes(context[offset / 8]);
        field(CODE_SEGMENT_AT) & 0xffff == code_segment
            && field(LINK_AT) == 0
            && (start..start + MAX_FPU_DISTANCE).contains(&field(FPU_POINTER_AT))
    })
}
