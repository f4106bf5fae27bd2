//! Records running processes, through their control sockets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpufetto::internal::activity::notes;
use gpufetto::internal::os;
use gpufetto::internal::proto::collector::Order;
use gpufetto::internal::sink::collector::Collector;
use gpufetto::internal::text;

use super::nanos;
use super::targets::Targets;
use crate::child::{Child, Ending};
use crate::cli::RecordingArgs;
use crate::say;

/// How often to look for new processes, such as ranks that were restarted.
const SEARCH_PERIOD: Duration = Duration::from_millis(500);
/// Starting a vendor's library takes a moment, and may wait for running kernels.
const START_WAIT: Duration = Duration::from_secs(10);

pub struct Guests<'a> {
    targets: Targets,
    collector: &'a mut Collector,
    order: Order,
    count: usize,
    /// Whether some process that was asked for is not being recorded.
    pub has_left_out: bool,
    /// What has been said once, and is not to be said for every rank.
    pub said: BTreeSet<String>,
}

impl<'a> Guests<'a> {
    pub fn new(
        targets: Targets,
        settings: String,
        trace: u64,
        collector: &'a mut Collector,
    ) -> Self {
        let order = Order { settings, duration_nanos: None, trace };
        Self {
            has_left_out: targets.has_left_out,
            targets,
            collector,
            order,
            count: 0,
            said: BTreeSet::new(),
        }
    }

    /// Returns how `child` ended, if that is what ended the recording.
    pub fn record(&mut self, args: &RecordingArgs, child: &mut Child) -> Result<Option<Ending>> {
        let ending = self.follow(args, child);
        self.collector.dismiss_guests();
        self.pass_on_warnings();
        ending
    }

    fn follow(&mut self, args: &RecordingArgs, child: &mut Child) -> Result<Option<Ending>> {
        if let Some(delay) = args.delay
            && let Some(ending) = child.wait_until(Instant::now().checked_add(delay))?
        {
            return Ok(Some(ending));
        }
        self.invite(args.duration)?;
        os::within(START_WAIT, || self.collector.have_guests_started());
        let deadline = args.duration.and_then(|length| Instant::now().checked_add(length));
        self.announce(args.duration);
        self.pass_on_warnings();
        child.wait_while(deadline, SEARCH_PERIOD, |time_left| {
            let have_all_gone = self.targets.have_ended() && self.collector.have_guests_ended();
            if have_all_gone || self.collector.is_full() {
                return Ok(false);
            }
            self.invite(time_left)?;
            self.pass_on_warnings();
            Ok(true)
        })
    }

    /// Each process keeps the time itself, so that it also ends if we are suspended.
    fn invite(&mut self, duration: Option<Duration>) -> Result<()> {
        self.order.duration_nanos = duration.map(nanos);
        self.targets.call_new(|pid, call| {
            if call.greeting.was_attached && self.said.insert(notes::ATTACHED.to_owned()) {
                say!("{}", notes::ATTACHED);
            }
            match call.order(&self.order).and_then(|it| self.collector.add_guest(pid, it)) {
                Ok(()) => self.count += 1,
                Err(error) => {
                    say!("{pid} cannot be recorded: {error}");
                    self.has_left_out = true;
                }
            }
        })
    }

    fn announce(&self, duration: Option<Duration>) {
        let processes = text::count(self.count as f64, "process", "processes");
        match duration {
            Some(length) => {
                say!("recording {processes} for {}", humantime::format_duration(length))
            }
            None => say!("recording {processes}; press Ctrl-C to stop"),
        }
    }

    fn pass_on_warnings(&mut self) {
        for (warning, pids) in self.collector.guests_warnings() {
            let pids = Vec::from_iter(pids.iter().map(u32::to_string));
            if self.said.insert(warning.clone()) {
                say!("pid {}: {}", text::list(&pids), text::printable(&warning));
            }
        }
    }
}
