//! Carries commands to the worker thread, and wakes it.
//!
//! Commands are rare, and go through an ordinary channel. A request to drain the intake comes from
//! a thread that is in the middle of a launch, where a channel's allocations and locks are not
//! allowed. That request is therefore only a flag, and the worker sleeps on a [`WakeSignal`] that
//! both kinds of message raise.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use crate::os::{WakeSignal, clock};
use crate::trace::activity::Nanos;

/// The sending end of an [`Inbox`].
pub struct InboxSender<T> {
    commands: Sender<T>,
    shared: Arc<InboxFlags>,
}

/// The worker's end, on which it sleeps.
pub struct Inbox<T> {
    commands: Receiver<T>,
    shared: Arc<InboxFlags>,
}

#[derive(Default)]
struct InboxFlags {
    signal: WakeSignal,
    is_drain_requested: AtomicBool,
}

pub fn channel<T>() -> (InboxSender<T>, Inbox<T>) {
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::new(InboxFlags::default());
    (InboxSender { commands: sender, shared: shared.clone() }, Inbox { commands: receiver, shared })
}

impl<T> InboxSender<T> {
    /// Queues `command`. If the worker has ended, this drops the command and returns false.
    pub fn send(&self, command: T) -> bool {
        let is_sent = self.commands.send(command).is_ok();
        self.shared.signal.raise();
        is_sent
    }

    /// Asks the worker to drain the intake now. This never locks, allocates or waits.
    pub fn request_drain(&self) {
        self.shared.is_drain_requested.store(true, Ordering::Release);
        self.shared.signal.raise();
    }
}

impl<T> Inbox<T> {
    /// Waits for a command, and for nothing else. Returns `None` if the sender is gone.
    pub fn receive(&self) -> Option<T> {
        self.commands.recv().ok()
    }

    /// Returns the next command. If there is none, this sleeps until one comes, and returns `None`
    /// if a drain is requested or `deadline` passes first.
    pub fn receive_until(&self, deadline: Option<Nanos>) -> Option<T> {
        loop {
            if let Ok(command) = self.commands.try_recv() {
                return Some(command);
            }
            let time_left = deadline.map(|deadline| deadline.saturating_sub(clock::now()));
            if time_left == Some(0) || self.shared.is_drain_requested.load(Ordering::Acquire) {
                return None;
            }
            self.shared.signal.wait(time_left.map(Duration::from_nanos));
        }
    }

    /// Returns whether a drain was requested since the last call.
    pub fn take_drain_request(&self) -> bool {
        self.shared.is_drain_requested.swap(false, Ordering::Acquire)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn drain_requests_are_merged_and_do_not_hold_commands_back() {
        let (sender, inbox) = channel();
        sender.request_drain();
        sender.send(1);
        sender.request_drain();
        sender.send(2);
        let received = [(); 3].map(|()| inbox.receive_until(None));
        assert_eq!(received, [Some(1), Some(2), None]);
        assert!(inbox.take_drain_request());
        assert!(!inbox.take_drain_request());
        assert_eq!(inbox.receive_until(Some(clock::now() + 1000)), None);
    }

    #[test]
    fn no_wake_up_is_lost() {
        let (sender, inbox) = channel();
        let (report, reports) = mpsc::channel();
        thread::spawn(move || {
            for _ in 0..2000 {
                report.send((inbox.receive_until(None), inbox.take_drain_request())).unwrap();
            }
        });
        let next_report = || reports.recv_timeout(Duration::from_secs(60));
        for round in 0..1000 {
            sender.send(round);
            assert_eq!(next_report(), Ok((Some(round), false)));
            sender.request_drain();
            assert_eq!(next_report(), Ok((None, true)));
        }
    }

    #[test]
    fn a_command_for_a_worker_that_has_ended_is_dropped() {
        let (sender, inbox) = channel();
        drop(inbox);
        let command = Arc::new(());
        assert!(!sender.send(command.clone()));
        assert_eq!(Arc::strong_count(&command), 1);
    }
}
