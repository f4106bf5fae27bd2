//! Names the system call in which a thread is blocked.

use libc::c_long;

use crate::trace::activity::Name;

/// A system call that has not returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockedCall {
    number: c_long,
    first_argument: usize,
}

macro_rules! named {
    ($($call:ident)*) => { &[$((libc::$call, stringify!($call))),*] };
}

/// These are the calls in which threads commonly block.
const CALLS: &[(c_long, &str)] = named!(
    SYS_accept SYS_accept4 SYS_clock_nanosleep SYS_clone SYS_clone3 SYS_close SYS_connect
    SYS_copy_file_range SYS_epoll_pwait SYS_fallocate SYS_fcntl SYS_fdatasync SYS_flock SYS_fstat
    SYS_fsync SYS_ftruncate SYS_futex SYS_getdents64 SYS_io_getevents SYS_io_uring_enter SYS_ioctl
    SYS_madvise SYS_mkdirat SYS_mlock SYS_mmap SYS_mprotect SYS_msync SYS_munmap SYS_nanosleep
    SYS_newfstatat SYS_openat SYS_ppoll SYS_pread64 SYS_preadv SYS_pselect6 SYS_pwrite64 SYS_pwritev
    SYS_read SYS_readv SYS_recvfrom SYS_recvmsg SYS_renameat2 SYS_rt_sigtimedwait SYS_semtimedop
    SYS_sendmsg SYS_sendto SYS_statx SYS_sync SYS_unlinkat SYS_wait4 SYS_waitid SYS_write SYS_writev
);
/// Newer architectures have only the successors of these.
#[cfg(target_arch = "x86_64")]
const OLDER_CALLS: &[(c_long, &str)] = named!(
    SYS_epoll_wait SYS_mkdir SYS_open SYS_pause SYS_poll SYS_rename SYS_select SYS_stat SYS_unlink
    SYS_vfork
);
#[cfg(not(target_arch = "x86_64"))]
const OLDER_CALLS: &[(c_long, &str)] = &[];

/// The first argument of these calls is a file's descriptor.
const ON_ONE_DESCRIPTOR: [c_long; 14] = {
    use libc::*;
    [
        SYS_connect,
        SYS_fcntl,
        SYS_fdatasync,
        SYS_flock,
        SYS_fsync,
        SYS_ioctl,
        SYS_pread64,
        SYS_pwrite64,
        SYS_read,
        SYS_readv,
        SYS_recvfrom,
        SYS_sendto,
        SYS_write,
        SYS_writev,
    ]
};

impl BlockedCall {
    /// Parses the text of `/proc/PID/syscall`, which has the call's number and then its arguments.
    /// The number is -1 for a thread that is blocked outside any call, as in a page fault.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let number @ 0.. = words.next()?.parse::<c_long>().ok()? else { return None };
        let first_argument = usize::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        Some(Self { number, first_argument })
    }

    /// Returns the address that the thread waits on, if it waits on a futex.
    pub fn futex(self) -> Option<usize> {
        if self.number == libc::SYS_futex { Some(self.first_argument) } else { None }
    }

    /// Returns the descriptor that the call is about, if it is a call on one descriptor.
    pub fn descriptor(self) -> Option<usize> {
        if ON_ONE_DESCRIPTOR.contains(&self.number) { Some(self.first_argument) } else { None }
    }

    pub fn name(self) -> Name {
        match CALLS.iter().chain(OLDER_CALLS).find(|&&(number, _)| number == self.number) {
            Some((_, constant)) => constant.trim_start_matches("SYS_").into(),
            None => format!("system call {}", self.number).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_read_from_its_number_and_its_first_argument() {
        let parse = |number: c_long| BlockedCall::parse(&format!("{number} 0xb49284 0x89 0x0\n"));
        let futex = parse(libc::SYS_futex).unwrap();
        assert_eq!((&*futex.name(), futex.futex()), ("futex", Some(0xb49284)));
        let unknown = parse(9999).unwrap();
        assert_eq!((&*unknown.name(), unknown.futex()), ("system call 9999", None));
        assert_eq!(parse(-1), None);
    }
}
