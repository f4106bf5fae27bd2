//! The machine code that runs in the other process: it starts a thread, which loads the library.
//!
//! The code is the same for every attach, so writing it again cannot disturb a thread that is still
//! running it.
#![allow(unsafe_code)]

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};

use super::modules::{AddressSpace, LoadedElf};
use super::transfer::{ENTRY_AT, FILE_PREFIX, REQUEST_BYTES, SETTINGS_AT};

/// The ABI lets a function use this many bytes below the stack pointer, so the stub skips them.
pub const RED_ZONE: u64 = 128;
/// The functions of glibc that the stub calls. Their addresses follow the code in this order, and
/// the offset of the request in the memfd comes last.
const FUNCTIONS: [&str; 6] =
    ["__errno_location", "pthread_create", "pthread_detach", "dlopen", "dlsym", "dlerror"];
/// The XSAVE mask for the registers that C code may change: x87, SSE, AVX, AVX-512 and APX.
/// Together they take under 3 KiB.
const SAVED_STATE: u32 = 0x8_00e7;
/// The mask of all signals except 32 and 33, which glibc needs every thread to handle.
const BLOCKED_SIGNALS: i64 = !(0b11 << 31);
const POLL_MILLISECONDS: u32 = 5;
/// The loader thread looks for the request this many times. Then it assumes that `record` was
/// killed, and ends.
const POLLS: u32 = 1000;

// This process only copies the code and never runs it, so it lies in a data section.
std::arch::global_asm!(
    r#"
    .pushsection .rodata
    .globl gpufetto_stub, gpufetto_stub_end
    .hidden gpufetto_stub, gpufetto_stub_end

// A thread of the program enters here. Its stack holds the token, then the address to resume at,
// and then its red zone.
gpufetto_stub:
    pushfq
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rbx, rbp, r12
    push \register
    .endr
    mov rbp, rsp
    cld
    sub rsp, 4096
    and rsp, -64

    // The new thread inherits this mask, and so takes none of the program's signals.
    movabs rax, {blocked_signals}
    mov [rsp], rax
    mov edi, {sig_block}
    mov rsi, rsp
    lea rdx, [rsp + 8]
    mov r10d, 8
    mov eax, {sys_sigprocmask}
    syscall

    // XRSTOR faults unless the header that XSAVE leaves alone is zero.
    lea rdi, [rsp + 64 + 512]
    xor eax, eax
    mov ecx, 8
    rep stosq
    mov eax, {saved_state}
    xor edx, edx
    xsave64 [rsp + 64]
    call [rip + .Lerrno_location]
    mov rbx, rax
    mov r12d, [rax]

    lea rdi, [rsp + 16]
    xor esi, esi
    lea rdx, [rip + .Lloader]
    mov rcx, [rbp + 13 * 8]
    call [rip + .Lpthread_create]

    mov [rbx], r12d
    mov eax, {saved_state}
    xor edx, edx
    xrstor64 [rsp + 64]
    mov edi, {sig_setmask}
    lea rsi, [rsp + 8]
    mov r10d, 8
    mov eax, {sys_sigprocmask}
    syscall
    mov rsp, rbp
    .irp register, r12, rbp, rbx, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop \register
    .endr
    popfq
    lea rsp, [rsp + 8]
    ret {red_zone}

// The loader thread starts here, with the token as its argument. It keeps its memfd in ebx.
.Lloader:
    push rbx
    push r12
    sub rsp, {request_bytes} + 8
    movabs rax, {file_prefix}
    mov [rsp], rax
    mov [rsp + 8], rdi
    mov byte ptr [rsp + 16], 0
    mov rdi, fs:[0]
    call [rip + .Lpthread_detach]
    mov rdi, rsp
    mov esi, {close_on_exec}
    mov eax, {sys_memfd_create}
    syscall
    mov ebx, eax
    test eax, eax
    js .Lend

    mov r12d, {polls}
.Lawait_request:
    dec r12d
    jz .Lclose
    xor edi, edi
    xor esi, esi
    mov edx, {poll_milliseconds}
    mov eax, {sys_poll}
    syscall
    mov edi, ebx
    mov rsi, rsp
    mov edx, {request_bytes}
    mov r10, [rip + .Lrequest_offset]
    mov eax, {sys_pread}
    syscall
    cmp rax, rdx
    jne .Lawait_request

    mov rdi, rsp
    mov esi, {bind_now}
    call [rip + .Ldlopen]
    test rax, rax
    jz .Lfailed
    mov rdi, rax
    lea rsi, [rsp + {entry_at}]
    call [rip + .Ldlsym]
    test rax, rax
    jz .Lfailed
    lea rdi, [rsp + {settings_at}]
    call rax
    mov rax, rsp
    mov byte ptr [rax], 0
    jmp .Lanswer
.Lfailed:
    call [rip + .Ldlerror]

// This appends the string at rax to the memfd, with its terminating zero.
.Lanswer:
    mov rsi, rax
    mov rdi, rax
    xor eax, eax
    or rcx, -1
    repne scasb
    not rcx
    mov rdx, rcx
    mov edi, ebx
    mov r10, [rip + .Lrequest_offset]
    add r10, {request_bytes}
    mov eax, {sys_pwrite}
    syscall
.Lclose:
    mov edi, ebx
    mov eax, {sys_close}
    syscall
.Lend:
    add rsp, {request_bytes} + 8
    pop r12
    pop rbx
    ret

gpufetto_stub_end:
    .irp name, errno_location, pthread_create, pthread_detach, dlopen, dlsym, dlerror, request_offset
.L\name: .quad 0
    .endr
    .popsection
    "#,
    blocked_signals = const BLOCKED_SIGNALS,
    saved_state = const SAVED_STATE,
    red_zone = const RED_ZONE,
    polls = const POLLS,
    poll_milliseconds = const POLL_MILLISECONDS,
    file_prefix = const u64::from_le_bytes(*FILE_PREFIX.as_bytes().first_chunk().unwrap()),
    request_bytes = const REQUEST_BYTES,
    entry_at = const ENTRY_AT,
    settings_at = const SETTINGS_AT,
    sig_block = const libc::SIG_BLOCK,
    sig_setmask = const libc::SIG_SETMASK,
    close_on_exec = const libc::MFD_CLOEXEC,
    bind_now = const libc::RTLD_NOW,
    sys_sigprocmask = const libc::SYS_rt_sigprocmask,
    sys_memfd_create = const libc::SYS_memfd_create,
    sys_poll = const libc::SYS_poll,
    sys_pread = const libc::SYS_pread64,
    sys_pwrite = const libc::SYS_pwrite64,
    sys_close = const libc::SYS_close,
);

fn code() -> &'static [u8] {
    unsafe extern "C" {
        static gpufetto_stub: u8;
        static gpufetto_stub_end: u8;
    }
    let (start, end) = (&raw const gpufetto_stub, &raw const gpufetto_stub_end);
    // SAFETY: the two labels enclose the constant bytes that are assembled above.
    unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// Writes the stub into the process, and returns its address. It changes no byte that the program
/// uses.
pub fn install(space: &AddressSpace, request_offset: u64) -> Result<u64> {
    ensure!(is_x86_feature_detected!("xsave"), "this processor has no XSAVE");
    let is_never_unloaded =
        |module: &LoadedElf| module.is_glibc() || module.name.starts_with("libcuda.so");
    let modules = Vec::from_iter(space.modules().filter(is_never_unloaded));
    let mut stub = code().to_vec();
    for name in FUNCTIONS {
        let mut glibc = modules.iter().filter(|module| module.is_glibc());
        let address = glibc.find_map(|module| module.symbol(name));
        stub.extend(address.with_context(|| format!("it has no glibc with {name}"))?.to_le_bytes());
    }
    stub.extend(request_offset.to_le_bytes());
    let length = stub.len() as u64;
    let room =
        modules.iter().flat_map(LoadedElf::padding).find(|gap| gap.end - gap.start >= length);
    let address = room.context("its libraries have no padding to spare")?.end - length;
    space.memory.write_all_at(&stub, address).context("the kernel forbids writing to its code")?;
    Ok(address)
}
