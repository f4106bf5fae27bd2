//! Reads what the kernel says about one of our own threads, from `/proc`. That needs no privilege.

use super::system_calls::BlockedCall;
use crate::os::fd::GuardedFd;
use crate::trace::activity::{Nanos, ThreadId, ThreadState};

/// The open files of one thread. Each is `None` where the kernel or a sandbox does not give it.
///
/// They are kept open, because a descriptor that came and went a thousand times a second would
/// sooner or later collide with the program's own `close` or `dup2`.
pub struct TaskFiles {
    stat: Option<GuardedFd>,
    schedstat: Option<GuardedFd>,
    syscall: Option<GuardedFd>,
}

/// A thread's totals in the scheduler. Both grow only when the thread gets a CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SchedulerTotals {
    /// How long it has been ready to run with no CPU to run on.
    pub run_delay: Nanos,
    pub timeslices: u64,
}

impl TaskFiles {
    pub fn open(thread: ThreadId) -> Self {
        let open = |name| GuardedFd::open(format!("/proc/self/task/{}/{name}", thread.0));
        Self { stat: open("stat"), schedstat: open("schedstat"), syscall: open("syscall") }
    }

    pub fn is_readable(&self) -> bool {
        self.stat.is_some()
    }

    pub fn has_ended(&self) -> bool {
        self.stat.as_ref().is_some_and(|stat| stat.read_text().is_none())
    }

    pub fn scheduler_totals(&self) -> Option<SchedulerTotals> {
        let text = self.schedstat.as_ref()?.read_text()?;
        let mut numbers = text.split_whitespace().skip(1).map(|word| word.parse().ok());
        Some(SchedulerTotals { run_delay: numbers.next()??, timeslices: numbers.next()?? })
    }

    /// Returns the thread's state, and the system call that blocks it. The kernel calls a thread
    /// that waits for a CPU running too, and only [`Self::scheduler_totals`] tells the two apart.
    pub fn state(&self) -> (Option<ThreadState>, Option<BlockedCall>) {
        let syscall = self.syscall.as_ref().and_then(GuardedFd::read_text);
        if syscall.as_deref().is_some_and(|text| text.starts_with("running")) {
            return (Some(ThreadState::Running), None);
        }
        let call = syscall.as_deref().and_then(BlockedCall::parse);
        // `stat` is the dearest of the files, and a wait on a futex is always a plain sleep.
        if call.is_some_and(|call| call.futex().is_some()) {
            return (Some(ThreadState::Sleeping), call);
        }
        match self.stat.as_ref().and_then(GuardedFd::read_text).as_deref().and_then(state_in) {
            Some(ThreadState::Running) => (Some(ThreadState::Running), None),
            state => (state, call),
        }
    }
}

/// Returns the state in the text of `stat`. It follows the thread's name, which may hold anything.
fn state_in(stat: &str) -> Option<ThreadState> {
    match stat.rsplit_once(") ")?.1.chars().next()? {
        'R' => Some(ThreadState::Running),
        'S' => Some(ThreadState::Sleeping),
        'D' => Some(ThreadState::InIo),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threads_name_cannot_pass_for_its_state() {
        assert_eq!(state_in("12 (a) R (b) D 1 12 12 0"), Some(ThreadState::InIo));
        assert_eq!(state_in("12 (stopped) T 1 12 12 0"), None);
    }
}
