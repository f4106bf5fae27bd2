//! What we have switched on in CUPTI, and whether it is still ours.

mod switches;

use std::sync::atomic::Ordering;
use std::time::Duration;

use self::switches::WORK_KINDS;
use super::buffers::LENDER;
use super::client::Client;
use super::cupti::{self, Cupti, domain};
use super::decode::{Decoder, Flush};
use super::driver::Driver;
use super::layout::kind;
use super::leak::Kernels;
use super::older_graphs::{self, OlderGraphs};
use super::untaken_branches::{self, Branches, OVERDUE};
use super::{callbacks, device_launches, graphs, transfers};
use crate::os::{self, clock, lock, pci};
use crate::trace::activity::{Count, Fact, MILLISECOND, Nanos};
use crate::tracer::backend::Collection;
use crate::tracer::backend::lender::Lender;
use crate::tracer::intake::Intake;

/// After this many flushes with launches but no request for a buffer, the buffers are another's.
const SILENT_FLUSHES: u32 = 3;
/// How long one try at switching records off waits for the program's transfers to return.
const QUIESCE_WAIT: Duration = Duration::from_millis(20);

const DISPLACED: &str = "CUPTI stopped giving us records: another tool (such as torch.profiler) \
    has taken its buffers or ended it, so GPU work is missing from here on. The next session \
    tries again";

const UNTIMED_NODES: &str = "some nodes of graphs have no times, and are left out. Either they had \
    not finished, or they are in branches of conditional nodes that were not taken";

pub struct Attachment {
    cupti: &'static Cupti,
    intake: &'static Intake,
    lender: &'static Lender<Decoder>,
    client: Client,
    /// The latest session's.
    collection: Collection,
    kinds: Vec<u32>,
    knows_gpus: bool,
    paused_at: Nanos,
    requests_seen: u64,
    silent_flushes: u32,
    displaced: bool,
    branches: Branches,
    has_warned_of_device_launches: bool,
    /// Those that were decoded since [`Self::take_kernels`].
    kernels: Kernels,
}

impl Attachment {
    pub fn new(cupti: &'static Cupti, intake: &'static Intake, client: Client) -> Self {
        let lender = LENDER.get_or_init(Lender::default);
        Self {
            cupti,
            intake,
            lender,
            client,
            collection: Collection::default(),
            kinds: Vec::new(),
            knows_gpus: false,
            paused_at: 0,
            requests_seen: lender.requests(),
            silent_flushes: 0,
            displaced: false,
            branches: Branches::RuledOut,
            has_warned_of_device_launches: false,
            kernels: Kernels::default(),
        }
    }

    /// Starts a session. If the last one's records of work are still on, they stay on throughout.
    pub fn enable(
        &mut self,
        collection: &Collection,
        watch: bool,
        whole_graphs: bool,
    ) -> Result<(), cupti::Error> {
        let cupti = self.cupti;
        self.disable_kinds(|kind| !WORK_KINDS.contains(&kind) && kind != kind::PEER_COPY);
        self.collection = collection.clone();
        (self.knows_gpus, self.silent_flushes, self.displaced) = (false, 0, false);
        let is_late = graphs::has_cuda_started();
        (self.branches, self.has_warned_of_device_launches) = (Branches::at_start(is_late), false);
        let older_graphs = OlderGraphs::for_session(is_late);
        self.client.prepare(collection)?;
        self.enable_callbacks(watch)?;
        let registries = domain::API.map(|id| cupti.registry(id));
        let mut decoder = Decoder::new(cupti.version, registries, collection);
        (decoder.clock_lead, decoder.older_graphs) = (self.client.clock_lead(), older_graphs);
        *lock(&self.lender.decoder) = Some(decoder);
        self.client.register_buffers()?;
        self.learn_gpus();
        self.enable_kinds(self.client.settle_whole_graphs(whole_graphs))?;
        // Drops so far are not this session's. CUPTI 13.0 has one from its last finalize.
        let _ = self.client.dropped_records();
        // Last, so that no launch is recorded whose work is not.
        callbacks::record(cupti, collection);
        Ok(())
    }

    pub fn has_whole_graphs(&self) -> bool {
        self.kinds.contains(&kind::WHOLE_GRAPH)
    }

    pub fn is_shared(&self) -> bool {
        self.client.is_shared()
    }

    /// Returns the time before which the work of every launch has been delivered.
    pub fn flush(&mut self, now: Nanos) -> Nanos {
        let has_learned = self.learn_gpus();
        if self.check_displaced() {
            return now;
        }
        if has_learned && let Err(why) = self.enable_peer_copies() {
            self.intake.report_gap(format!("copies between GPUs are not recorded: {why}"));
        }
        self.flush_vendor(Flush::Plain);
        let backlog = self.lender.backlog(now.saturating_sub(OVERDUE));
        if self.branches != Branches::RuledOut && backlog.is_half_of_pool && backlog.overdue > 0 {
            // The program does not wait for its graphs in a way that we see.
            self.force_flush_midway();
        }
        untaken_branches::ask_for_flush(self.branches.need_flush(backlog));
        // A launch's record is put in a buffer during the call, and filled in later.
        self.lender.oldest_loan().map_or(now, |oldest| oldest.min(now))
    }

    /// For a thread that has just waited for its graph, so that nothing of that is in flight.
    pub fn flush_untaken_branches(&mut self) {
        untaken_branches::ask_for_flush(false);
        self.flush_vendor(Flush::Plain);
        if self.branches.need_flush(self.lender.backlog(clock::now().saturating_sub(OVERDUE))) {
            self.force_flush_midway();
        }
    }

    fn force_flush_midway(&mut self) {
        self.flush_vendor(Flush::ForcedMidway);
        if self.branches == Branches::Unknown {
            self.branches = Branches::RuledOut;
        }
    }

    pub fn take_kernels(&mut self) -> Kernels {
        std::mem::take(&mut self.kernels)
    }

    pub fn pause(&mut self) {
        callbacks::record_nothing();
        self.paused_at = clock::now();
    }

    /// Whether the work of all launches before the pause has come.
    pub fn has_delivered_all(&self) -> bool {
        !self.displaced && !self.is_owed_buffers()
    }

    fn is_owed_buffers(&self) -> bool {
        self.lender.oldest_loan().is_some_and(|lent| lent <= self.paused_at)
    }

    /// Switches records off, and takes all that CUPTI still has, finished or not.
    pub fn take_the_rest(&mut self, flush: Flush) {
        self.switch_records_off();
        if !self.displaced {
            self.flush_vendor(flush);
        }
        if self.is_owed_buffers() {
            self.intake.count(Count::VendorLossUnknown, 1);
            self.set_displaced(true);
        }
        self.stop_decoding();
        self.lender.close();
    }

    pub fn stop_decoding(&mut self) {
        let decoder = lock(&self.lender.decoder).take();
        if decoder.is_some_and(|decoder| decoder.older_graphs.may_have_loops()) {
            self.intake.report_gap(older_graphs::WARNING.to_owned());
        }
    }

    /// CUPTI keeps a buffer for as long as any work in it is unfinished.
    pub fn is_gpu_idle(&self) -> bool {
        self.cupti.flush(false).is_ok() && self.lender.oldest_loan().is_none()
    }

    pub fn is_displaced(&self) -> bool {
        self.displaced
    }

    /// As [`Self::is_displaced`], but also if that has happened since the last flush.
    pub fn is_another_tools(&self) -> bool {
        self.displaced || self.client.is_ousted()
    }

    /// Returns whether the records are off. They stay on while a thread is in a copy or a fill, for
    /// the reason in [`transfers`]. A client with no callbacks cannot tell, and does not wait.
    pub fn switch_records_off(&mut self) -> bool {
        // If the kinds are another tool's now, it is not to be disturbed.
        if self.is_another_tools() {
            self.kinds.clear();
        }
        if self.client.subscriber().is_none() {
            self.disable_kinds(|_| true);
        } else if !self.kinds.is_empty()
            && let Some(_quiescence) = transfers::quiesce(QUIESCE_WAIT)
        {
            self.disable_kinds(|_| true);
        }
        self.kinds.is_empty()
    }

    /// Leaves CUPTI attached for any tool to take. Its callbacks go off, and so do its records
    /// unless a thread stays in a copy or a fill.
    pub fn release(mut self) {
        let had_records = self.has_records_on();
        // The callbacks go last, since they show when the records can go off.
        self.switch_records_off();
        self.stop_callbacks();
        if had_records {
            self.discard_records();
        }
        self.lender.close();
        let _ = self.client.leave().inspect_err(complain);
    }

    /// This need not wait for transfers, since finalizing discards all of CUPTI's state.
    pub fn finalize(mut self) -> Result<(), String> {
        if self.has_records_on() {
            self.disable_kinds(|_| true);
            self.discard_records();
        }
        self.lender.close();
        self.client.finalize()
    }

    fn has_records_on(&self) -> bool {
        !self.kinds.is_empty() && !self.is_another_tools()
    }

    fn discard_records(&self) {
        // No session wants them, so nothing is lost if this fails.
        let _ = self.cupti.flush(true);
    }

    /// Returns whether that worked.
    pub fn stop_callbacks(&mut self) -> bool {
        self.client.stop_callbacks().inspect_err(complain).is_ok()
    }

    /// At injection the driver is still starting, so this is tried until it answers. Returns
    /// whether it has just now.
    fn learn_gpus(&mut self) -> bool {
        if self.knows_gpus {
            return false;
        }
        let Some(mut gpus) = Driver::loaded().and_then(|driver| driver.gpus()) else {
            return false;
        };
        for gpu in &mut gpus {
            pci::number(&mut gpu.device);
            self.intake.state(Fact::Device(Box::new(gpu.device.clone())));
        }
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.set_gpus(gpus);
        }
        self.knows_gpus = true;
        true
    }

    fn flush_vendor(&mut self, flush: Flush) {
        let forced = flush != Flush::Plain;
        let lead = self.client.clock_lead();
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.flush = flush;
            // Only if the wall clock was set: a lead that wavered would make kernels overlap.
            if lead.abs_diff(decoder.clock_lead) > MILLISECOND {
                decoder.clock_lead = lead;
            }
            if os::thread::is_spawned() {
                decoder.own_thread = Some(os::thread::current());
            }
        }
        // After a fault on the device this fails, and yet delivers what it has.
        if self.cupti.flush(forced).is_err() && forced {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
        match self.client.dropped_records() {
            Ok(dropped) => self.intake.count(Count::LostByVendor, dropped),
            Err(_) => self.intake.count(Count::VendorLossUnknown, 1),
        }
        self.take_tally();
    }

    /// Counts what the decoder has left out, and warns of the work that CUPTI does not show.
    fn take_tally(&mut self) {
        let take = |decoder: &mut Decoder| {
            decoder.flush = Flush::Plain;
            std::mem::take(&mut decoder.tally)
        };
        let tally = lock(&self.lender.decoder).as_mut().map(take).unwrap_or_default();
        self.kernels.launched += tally.kernels.launched;
        self.kernels.graph_nodes += tally.kernels.graph_nodes;
        self.intake.count(Count::LostInFlight, tally.lost_in_flight);
        if tally.untimed_nodes > 0 && self.branches != Branches::Found {
            self.branches = Branches::Found;
            self.intake.report_gap(UNTIMED_NODES.to_owned());
        }
        if device_launches::are_possible() && !self.has_warned_of_device_launches {
            self.has_warned_of_device_launches = true;
            self.intake.report_gap(device_launches::WARNING.to_owned());
        }
    }

    /// Another tool replaces a sole client's buffer callbacks without a word. The signs are that
    /// it brings its own clock, or that launches ask us for no buffer.
    fn check_displaced(&mut self) -> bool {
        let requests = self.lender.requests();
        let launched = callbacks::LAUNCHED.swap(false, Ordering::Relaxed);
        if std::mem::replace(&mut self.requests_seen, requests) != requests {
            self.silent_flushes = 0;
        } else if launched {
            self.silent_flushes += 1;
        }
        self.set_displaced(self.client.is_ousted() || self.silent_flushes >= SILENT_FLUSHES);
        self.displaced
    }

    fn set_displaced(&mut self, displaced: bool) {
        if displaced && !self.displaced {
            self.intake.report_gap(DISPLACED.to_owned());
        }
        self.displaced = displaced;
    }
}

fn complain(error: &cupti::Error) {
    os::warn(&format!("other tools may find CUPTI taken: {error}"));
}
