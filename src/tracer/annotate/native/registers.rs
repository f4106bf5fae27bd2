//! The registers that a walk follows, and the only memory that it may read.
#![allow(unsafe_code)]

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

/// A stack counts as no larger than this. With no limit on its size, the C library gives the main
/// thread all the free addresses below it, where something else may be mapped later. The kernel
/// always keeps more than this free.
const MAX_STACK_BYTES: usize = 64 << 20;

/// The program counter, the stack pointer and the frame pointer of one frame.
#[derive(Clone, Copy)]
pub struct Registers {
    /// The address after the instruction that the frame is at. For a caller, that is its return
    /// address.
    pub pc: usize,
    pub sp: usize,
    /// The address at which the frame pointer is saved. Most frames have no need to read it.
    pub fp_at: usize,
}

impl Registers {
    /// Returns the registers of the function into which this is inlined. The frame pointer is saved
    /// in `saved_fp`, which must be a variable of that function.
    #[inline(always)]
    pub fn here(saved_fp: &mut usize) -> Self {
        let (pc, sp, fp);
        // SAFETY: the instructions only copy registers.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            asm!("mov rax, rbp", "mov rcx, rsp", "lea rdx, [rip]",
                out("rax") fp, out("rcx") sp, out("rdx") pc, options(nostack, preserves_flags));
        }
        // SAFETY: the instructions only copy registers. The link register is declared as changed,
        // so that the function has saved it on the stack by this point.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            asm!("mov x0, x29", "mov x1, sp", "adr x2, .", out("x0") fp, out("x1") sp,
                out("x2") pc, out("x30") _, options(nostack, preserves_flags));
        }
        *saved_fp = fp;
        Self { pc, sp, fp_at: ptr::from_mut(std::hint::black_box(saved_fp)).expose_provenance() }
    }
}

/// The part of the calling thread's stack that holds a running function and its callers. All of it
/// is mapped for as long as that function runs.
pub struct LiveStack(Range<usize>);

impl LiveStack {
    /// Returns `None` if `frame` is not on the thread's own stack, but on a coroutine's or on a
    /// signal handler's. Nothing says where such a stack ends.
    #[inline]
    pub fn above(frame: &Registers, thread_stack: &Range<usize>) -> Option<Self> {
        if thread_stack.contains(&frame.sp) { Some(Self(frame.sp..thread_stack.end)) } else { None }
    }

    /// Returns the word at `address`, if it is an aligned word of this stack.
    #[inline]
    pub fn read(&self, address: usize) -> Option<usize> {
        if !self.0.contains(&address) || !address.is_multiple_of(size_of::<usize>()) {
            return None;
        }
        // SAFETY: the word is aligned, and starts in memory that is mapped.
        Some(unsafe { ptr::with_exposed_provenance::<usize>(address).read_volatile() })
    }
}

/// Returns the addresses of the calling thread's stack. On the main thread, this reads `/proc`.
pub fn thread_stack() -> Option<Range<usize>> {
    let (mut attributes, mut start, mut size) = (MaybeUninit::uninit(), ptr::null_mut(), 0);
    // SAFETY: the attributes are used only after the first call has filled them in.
    unsafe {
        if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    let end = start.addr() + size;
    Some(end - size.min(MAX_STACK_BYTES)..end)
}
