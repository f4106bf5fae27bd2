//! Switches CUPTI's records on and off, flushes them, and notices when another tool displaces us.

mod switches;

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::buffers::LENDER;
use super::call_state::{self, GraphUser};
use super::client::Client;
use super::cupti::{self, Cupti, domain};
use super::decode::{Decoder, Flush};
use super::driver::Driver;
use super::graph_sampling::GraphSizes;
use super::layout::{WORK_KINDS, kind};
use super::leak::KernelCounts;
use super::older_graphs::{self, OlderGraphs};
use super::untaken_branches::{self, OVERDUE, UntakenBranches};
use super::{callbacks, device_launches, graph_sampling, graphs, guarded_calls};
use crate::os::gpu_numbering::GpuNumbering;
use crate::os::{self, clock, lock};
use crate::trace::activity::{Count, Fact, MILLISECOND, Nanos};
use crate::tracer::backend::lender::BufferLender;
use crate::tracer::backend::{CollectionSettings, Graphs};
use crate::tracer::intake::Intake;

/// If this many flushes find launches but no request for a buffer, another tool has replaced our
/// buffer callbacks.
const MAX_FLUSHES_WITHOUT_REQUESTS: u32 = 3;
/// One try at switching the records off waits this long for the program's transfers to return.
const QUIESCE_WAIT: Duration = Duration::from_millis(20);

const DISPLACED: &str = "CUPTI stopped giving us records: another tool (such as torch.profiler) \
    has taken its buffers or ended it, so GPU work is missing from here on. The next session \
    tries again";

const UNTIMED_NODES: &str = "some nodes of graphs have no times, and are left out. Either they had \
    not finished, or they are in branches of conditional nodes that were not taken";

/// All that we have switched on in CUPTI. It can outlive a session, because the records may have to
/// stay on until a safe moment, and the next session then takes it over.
pub struct Attachment {
    cupti: &'static Cupti,
    intake: &'static Intake,
    lender: &'static BufferLender<Decoder>,
    client: Client,
    /// The settings of the latest session.
    collection: CollectionSettings,
    /// The kinds of records that are on, in the order in which they were switched on.
    kinds: Vec<u32>,
    has_described_gpus: bool,
    paused_at: Nanos,
    /// The number of buffers that CUPTI had asked for at the last flush.
    requests_seen: u64,
    /// The number of flushes that found launches, since CUPTI last asked for a buffer.
    flushes_without_requests: u32,
    /// Whether the last flush found that another tool had taken CUPTI's records.
    was_displaced: bool,
    branches: UntakenBranches,
    has_decoded_nodes: bool,
    has_warned_of_device_launches: bool,
    /// The reason last given why sampling records nodes.
    explained_obstacle: Option<&'static str>,
    /// The kernels that were decoded since the last call of [`Self::take_kernels`].
    kernels: KernelCounts,
}

impl Attachment {
    pub fn new(cupti: &'static Cupti, intake: &'static Intake, client: Client) -> Self {
        let lender = LENDER.get_or_init(BufferLender::default);
        Self {
            cupti,
            intake,
            lender,
            client,
            collection: CollectionSettings::default(),
            kinds: Vec::new(),
            has_described_gpus: false,
            paused_at: 0,
            requests_seen: lender.requests(),
            flushes_without_requests: 0,
            was_displaced: false,
            branches: UntakenBranches::RuledOut,
            has_decoded_nodes: false,
            has_warned_of_device_launches: false,
            explained_obstacle: None,
            kernels: KernelCounts::default(),
        }
    }

    /// Starts a session. If the previous session's records of work are still on, they stay on
    /// without a break. With `watch_all_calls`, the calls that bear on finalizing get callbacks
    /// even if they are not recorded.
    pub fn enable(
        &mut self,
        collection: &CollectionSettings,
        watch_all_calls: bool,
        whole_graphs: bool,
    ) -> Result<(), cupti::CuptiError> {
        let cupti = self.cupti;
        self.disable_kinds(|kind| !WORK_KINDS.contains(&kind) && kind != kind::PEER_COPY);
        self.collection = collection.clone();
        self.has_described_gpus = false;
        self.flushes_without_requests = 0;
        self.was_displaced = false;
        let is_late = graphs::has_cuda_started();
        self.branches = UntakenBranches::at_start(is_late);
        self.has_warned_of_device_launches = false;
        self.explained_obstacle = None;
        let older_graphs = OlderGraphs::for_session(is_late);
        self.client.prepare(collection)?;
        self.enable_callbacks(watch_all_calls)?;
        let registries = domain::API.map(|id| cupti.registry(id));
        let mut decoder = Decoder::new(cupti.version, registries, collection);
        decoder.clock_lead = self.client.clock_lead();
        decoder.older_graphs = older_graphs;
        *lock(&self.lender.decoder) = Some(decoder);
        self.client.register_buffers()?;
        if self.lender.has_given_up_loans() {
            // A launch may have begun a buffer as the last session ended. We no longer wait for that
            // one, so it must not get this session's records. If this fails, so will later flushes.
            let _ = cupti.flush(false);
        }
        self.describe_gpus();
        self.enable_kinds(self.client.negotiate_whole_graphs(whole_graphs))?;
        // Reading the count of dropped records resets it. Earlier drops are not this session's, and
        // CUPTI 13.0 reports one after it has been finalized.
        let _ = self.client.dropped_records();
        // Calls are switched on last, so that no launch is recorded without its work.
        callbacks::start_recording_calls(cupti, collection);
        Ok(())
    }

    /// Starts sampling the replays of graphs, after [`Self::enable`].
    pub fn sample_graphs(&self, had_whole: bool) {
        graph_sampling::start(self.cupti, self.client.kind_switch(), &self.collection, had_whole);
    }

    pub fn has_whole_graphs(&self) -> bool {
        self.kinds.contains(&kind::WHOLE_GRAPH)
    }

    /// Returns whether the callbacks or the records have shown a graph.
    pub fn has_seen_graphs(&self) -> bool {
        call_state::graph_user() != GraphUser::Nobody || self.has_decoded_nodes
    }

    pub fn is_shared(&self) -> bool {
        self.client.is_shared()
    }

    /// Collects the finished records. Returns a time such that the work of every earlier launch has
    /// been delivered.
    pub fn flush(&mut self, now: Nanos) -> Nanos {
        let has_new_gpus = self.describe_gpus();
        if self.check_displaced() {
            return now;
        }
        if has_new_gpus {
            self.enable_peer_copies();
        }
        self.flush_vendor(Flush::Plain);
        let outstanding = self.lender.outstanding(now.saturating_sub(OVERDUE));
        if self.branches != UntakenBranches::RuledOut
            && outstanding.is_half_of_pool
            && outstanding.overdue > 0
        {
            // The program does not wait for its graphs in any way that we see, so the flush cannot
            // be left to its threads.
            self.force_flush_midway();
        }
        untaken_branches::ask_for_flush(self.branches.need_flush(outstanding));
        // CUPTI reserves a launch's record during the call, and fills it in later. So a launch from
        // before the oldest outstanding loan has been delivered.
        self.lender.oldest_loan().map_or(now, |oldest| oldest.min(now))
    }

    /// Takes back the buffers that untaken branches hold. It is called on a thread that has just
    /// waited for its graph, so none of that graph's work is in flight.
    pub fn flush_untaken_branches(&mut self) {
        untaken_branches::ask_for_flush(false);
        self.flush_vendor(Flush::Plain);
        if self.branches.need_flush(self.lender.outstanding(clock::now().saturating_sub(OVERDUE))) {
            self.force_flush_midway();
        }
    }

    /// Forces a flush during a session. If it finds no untaken branch, something else held the
    /// buffers, and the session forces no more.
    fn force_flush_midway(&mut self) {
        self.flush_vendor(Flush::ForcedMidway);
        if self.branches == UntakenBranches::Unknown {
            self.branches = UntakenBranches::RuledOut;
        }
    }

    pub fn take_kernels(&mut self) -> KernelCounts {
        std::mem::take(&mut self.kernels)
    }

    pub fn pause(&mut self) {
        callbacks::stop_recording_calls();
        self.stop_switching_in_callbacks();
        self.paused_at = clock::now();
    }

    /// Returns whether the work of all the launches before the pause has been delivered.
    pub fn has_delivered_all(&self) -> bool {
        !self.was_displaced && !self.is_owed_buffers()
    }

    /// Returns whether CUPTI still has a buffer that was lent before the pause.
    fn is_owed_buffers(&self) -> bool {
        self.lender.oldest_loan().is_some_and(|lent| lent <= self.paused_at)
    }

    /// Switches the records off, and takes all those that CUPTI still has, finished or not.
    pub fn take_remaining_records(&mut self, flush: Flush) {
        self.switch_records_off();
        if !self.was_displaced {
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

    /// Returns whether no GPU work is in flight. CUPTI keeps a buffer for as long as any work in it
    /// is unfinished, so the GPU is idle if a plain flush returns them all.
    pub fn is_gpu_idle(&self) -> bool {
        self.cupti.flush(false).is_ok() && self.lender.oldest_loan().is_none()
    }

    /// Returns whether the last flush found that another tool had taken CUPTI's records. It does
    /// not ask CUPTI again.
    pub fn was_displaced(&self) -> bool {
        self.was_displaced
    }

    /// Returns whether another tool has taken CUPTI's records, even if it did so since the last
    /// flush.
    pub fn is_displaced(&self) -> bool {
        self.was_displaced || self.client.is_displaced()
    }

    /// Tries to switch the records off, and returns whether they are off. They stay on while a
    /// thread is in a copy or a fill, for the reason in [`guarded_calls`]. A client with no callbacks
    /// cannot see transfers, and does not wait.
    pub fn switch_records_off(&mut self) -> bool {
        self.stop_switching_in_callbacks();
        // If another tool has taken over, the kinds that are on are now its own, and must stay on.
        if self.is_displaced() {
            self.kinds.clear();
        }
        if self.client.subscriber().is_none() {
            self.disable_kinds(|_| true);
        } else if !self.kinds.is_empty()
            && let Some(_hold) = guarded_calls::quiesce(QUIESCE_WAIT)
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
        if let Err(error) = self.client.leave() {
            warn_cupti_not_released(&error);
        }
    }

    /// Finalizes CUPTI. This need not wait for transfers, since finalizing discards all of CUPTI's
    /// state.
    pub fn finalize(mut self) -> Result<(), String> {
        if self.has_records_on() {
            self.disable_kinds(|_| true);
            self.discard_records();
        }
        self.lender.close();
        self.client.finalize()
    }

    fn has_records_on(&self) -> bool {
        !self.kinds.is_empty() && !self.is_displaced()
    }

    fn discard_records(&self) {
        // No session wants these records, so nothing is lost if the flush fails.
        let _ = self.cupti.flush(true);
    }

    /// Switches our callbacks off, and returns whether that worked.
    pub fn stop_callbacks(&mut self) -> bool {
        if let Err(error) = self.client.stop_callbacks() {
            warn_cupti_not_released(&error);
            return false;
        }
        true
    }

    /// Describes the GPUs to the trace and to the decoder, and returns whether this call did so.
    /// The driver is still starting when it loads us, so each flush tries again until the driver
    /// answers.
    fn describe_gpus(&mut self) -> bool {
        if self.has_described_gpus {
            return false;
        }
        let Some(mut gpus) = Driver::loaded().and_then(|driver| driver.gpus()) else {
            return false;
        };
        let mut numbering = GpuNumbering::read();
        for gpu in &mut gpus {
            numbering.assign(&mut gpu.device);
            self.intake.submit_fact(Fact::Device(Box::new(gpu.device.clone())));
        }
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.set_gpus(gpus);
        }
        self.has_described_gpus = true;
        true
    }

    fn flush_vendor(&mut self, flush: Flush) {
        let forced = flush != Flush::Plain;
        let lead = self.client.clock_lead();
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.flush = flush;
            // The lead is updated only if the wall clock was set. A lead that followed every small
            // difference would make kernels overlap.
            if lead.abs_diff(decoder.clock_lead) > MILLISECOND {
                decoder.clock_lead = lead;
            }
            if os::thread::is_spawned() {
                decoder.own_thread = Some(os::thread::current());
            }
        }
        // After a fault on the device the flush fails, but CUPTI still delivers the records that it
        // has.
        if self.cupti.flush(forced).is_err() && forced {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
        match self.client.dropped_records() {
            Ok(dropped) => self.intake.count(Count::LostByVendor, dropped),
            Err(_) => self.intake.count(Count::VendorLossUnknown, 1),
        }
        self.take_decode_counts();
    }

    /// Counts what the decoder has left out, and warns of the work that CUPTI does not show.
    fn take_decode_counts(&mut self) {
        let take = |decoder: &mut Decoder| {
            decoder.flush = Flush::Plain;
            std::mem::take(&mut decoder.counts)
        };
        let counts = lock(&self.lender.decoder).as_mut().map(take).unwrap_or_default();
        self.kernels.launched += counts.kernels.launched;
        self.kernels.graph_nodes += counts.kernels.graph_nodes;
        self.has_decoded_nodes |= counts.kernels.graph_nodes > 0;
        self.intake.count(Count::LostInFlight, counts.lost_in_flight);
        if counts.untimed_nodes > 0 && self.branches != UntakenBranches::Found {
            self.branches = UntakenBranches::Found;
            self.intake.report_gap(UNTIMED_NODES.to_owned());
        }
        if counts.kernels.graph_nodes > 0 && self.collection.graphs == Graphs::Sampled {
            self.update_sampling(counts.graph_sizes);
        }
        if device_launches::are_possible() && !self.has_warned_of_device_launches {
            self.has_warned_of_device_launches = true;
            self.intake.report_gap(device_launches::WARNING.to_owned());
        }
    }

    /// Tells sampling how large the graphs are, and tells the user if it has to record nodes.
    fn update_sampling(&mut self, sizes: GraphSizes) {
        let Some(sampling) = graph_sampling::get() else { return };
        sampling.note_sizes(sizes);
        if let Some(why) = sampling.obstacle()
            && self.explained_obstacle.replace(why) != Some(why)
        {
            self.intake
                .warn(format!("graphs=sampled has to record more replays node by node: {why}"));
        }
    }

    /// Checks whether another tool has displaced us. CUPTI does not tell a sole client when its
    /// buffer callbacks are replaced. The signs are that the other tool has registered its own
    /// clock, or that launches no longer lead to requests for our buffers.
    fn check_displaced(&mut self) -> bool {
        let requests = self.lender.requests();
        let launched = callbacks::LAUNCHED.swap(false, Ordering::Relaxed);
        if std::mem::replace(&mut self.requests_seen, requests) != requests {
            self.flushes_without_requests = 0;
        } else if launched {
            self.flushes_without_requests += 1;
        }
        self.set_displaced(
            self.client.is_displaced()
                || self.flushes_without_requests >= MAX_FLUSHES_WITHOUT_REQUESTS,
        );
        self.was_displaced
    }

    fn set_displaced(&mut self, is_displaced: bool) {
        if is_displaced && !self.was_displaced {
            self.intake.report_gap(DISPLACED.to_owned());
            self.stop_switching_in_callbacks();
        }
        self.was_displaced = is_displaced;
    }
}

fn warn_cupti_not_released(error: &cupti::CuptiError) {
    os::warn(&format!("other tools may find CUPTI taken: {error}"));
}
