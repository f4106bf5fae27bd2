//! What one session has switched on in CUPTI, and whether it is still ours.

use std::sync::atomic::Ordering;

use super::buffers::{self, LENDER};
use super::callbacks;
use super::cupti::{self, Cupti, Subscriber, Version, domain};
use super::decode::Decoder;
use super::driver::Driver;
use super::layout::kind;
use crate::activity::{Count, Fact, MILLISECOND, Nanos};
use crate::backend::lender::Lender;
use crate::backend::{Collection, HostCalls};
use crate::intake::Intake;
use crate::os::{self, clock, lock, pci};

const WORK_KINDS: [u32; 4] = [kind::KERNEL, kind::COPY, kind::PEER_COPY, kind::FILL];
/// After this many flushes with launches but no request for a buffer, the buffers are another's.
const SILENT_FLUSHES: u32 = 3;

const DISPLACED: &str = "CUPTI stopped giving us records: another tool (such as torch.profiler) \
    has taken its buffers, so GPU work is missing from here on. The next session tries again";

pub struct Attachment {
    pub cupti: &'static Cupti,
    pub collection: Collection,
    intake: &'static Intake,
    lender: &'static Lender<Decoder>,
    kinds: Vec<u32>,
    knows_gpus: bool,
    requests_seen: u64,
    silent_flushes: u32,
    displaced: bool,
}

pub enum Ending {
    Drained,
    WorkRunning,
    /// Another tool is using CUPTI's records now.
    Displaced,
}

impl Attachment {
    pub fn new(cupti: &'static Cupti, intake: &'static Intake, collection: Collection) -> Self {
        let lender = LENDER.get_or_init(Lender::default);
        Self {
            cupti,
            collection,
            intake,
            lender,
            kinds: Vec::new(),
            knows_gpus: false,
            requests_seen: lender.requests(),
            silent_flushes: 0,
            displaced: false,
        }
    }

    pub fn enable(&mut self, subscriber: Option<Subscriber>) -> Result<(), cupti::Error> {
        let cupti = self.cupti;
        // Registering twice has put records in another clock, and finalizing forgets it.
        if !has_our_clock(cupti) {
            cupti.register_clock(clock::now_for_vendor)?;
        }
        if self.collection.host_calls == HostCalls::Records {
            cupti.use_system_thread_ids()?;
        }
        let registries = domain::API.map(|id| cupti.registry(id));
        let mut decoder = Decoder::new(cupti.version, registries, &self.collection);
        decoder.own_thread = Some(os::thread::current());
        *lock(&self.lender.decoder) = Some(decoder);
        cupti.register_buffers(buffers::on_request, buffers::on_complete)?;
        self.learn_gpus();
        // Kinds before callbacks, so that no launch is seen whose work is not.
        self.enable_kinds()?;
        subscriber.map_or(Ok(()), |subscriber| self.enable_callbacks(subscriber))
    }

    /// Returns the time before which the work of every launch has been delivered.
    pub fn flush(&mut self, now: Nanos) -> Nanos {
        self.learn_gpus();
        if self.check_displaced() {
            return now;
        }
        self.flush_vendor(false);
        // A launch's record is put in a buffer during the call, and filled in later.
        self.lender.oldest_loan().map_or(now, |oldest| oldest.min(now))
    }

    pub fn disable(&mut self, subscriber: Option<Subscriber>) {
        for id in [domain::DRIVER, domain::RUNTIME, domain::RESOURCE] {
            // Calls that still come are ignored, since nothing is being recorded.
            let _ = subscriber.map(|subscriber| self.cupti.switch_domain(subscriber, id, false));
        }
        // If the kinds are another tool's now, it is not to be disturbed.
        if !self.check_displaced() {
            self.disable_kinds();
        }
    }

    /// Takes all that CUPTI still has.
    pub fn finish(&mut self) -> Ending {
        let is_running = self.lender.oldest_loan().is_some();
        if !self.displaced {
            self.flush_vendor(true);
        }
        if self.lender.close() > 0 {
            self.intake.count(Count::VendorLossUnknown, 1);
            self.set_displaced(true);
        }
        match (self.displaced, is_running) {
            (true, _) => Ending::Displaced,
            (false, true) => Ending::WorkRunning,
            (false, false) => Ending::Drained,
        }
    }

    fn enable_kinds(&mut self) -> Result<(), cupti::Error> {
        let cupti = self.cupti;
        let collection = &self.collection;
        if collection.event_timestamps
            && let Err(why) = cupti.switch_event_timestamps(true)
        {
            self.intake.warn(format!("events get no device timestamps: {why}"));
        }
        let mut required = Vec::from(WORK_KINDS);
        let mut optional = vec![kind::OVERHEAD, kind::MEMORY];
        if collection.uses_sync_records() {
            required.push(kind::SYNCHRONIZATION);
        }
        if collection.uses_sync_records() || collection.event_timestamps {
            // Older versions send these with the synchronization records, unasked.
            let list =
                if cupti.version >= Version::CUDA_12_9 { &mut required } else { &mut optional };
            list.push(kind::EVENT);
        }
        if collection.host_calls == HostCalls::Records {
            required.extend([kind::DRIVER_CALL, kind::RUNTIME_CALL]);
        }
        self.kinds
            .extend(optional.into_iter().filter(|&kind| cupti.switch_kind(kind, true).is_ok()));
        for kind in required {
            cupti.switch_kind(kind, true)?;
            self.kinds.push(kind);
        }
        self.switch_unwanted_records(false);
        Ok(())
    }

    pub fn disable_kinds(&mut self) {
        if self.kinds.is_empty() {
            return;
        }
        self.switch_unwanted_records(true);
        for kind in self.kinds.drain(..).rev() {
            if let Err(error) = self.cupti.switch_kind(kind, false) {
                os::warn(&format!("CUPTI goes on recording: {error}"));
            }
        }
        if self.collection.event_timestamps {
            // If this fails, so did switching them on.
            let _ = self.cupti.switch_event_timestamps(false);
        }
    }

    fn switch_unwanted_records(&self, on: bool) {
        for id in
            domain::API.into_iter().filter(|_| self.collection.host_calls == HostCalls::Records)
        {
            let functions = self.cupti.registry(id).iter();
            let unwanted = functions.filter(|(_, function)| !function.is_wanted(&self.collection));
            self.cupti.switch_call_records(id, unwanted.map(|(call, _)| call), on);
        }
    }

    fn enable_callbacks(&self, subscriber: Subscriber) -> Result<(), cupti::Error> {
        let collection = &self.collection;
        callbacks::KEEP_NESTED.store(collection.host_calls == HostCalls::All, Ordering::Relaxed);
        callbacks::READ_WAITS.store(!collection.uses_sync_records(), Ordering::Relaxed);
        for id in [callbacks::GRAPH_NODE_CREATED, callbacks::GRAPH_NODE_CLONED] {
            self.cupti.enable_callback(subscriber, domain::RESOURCE, id)?;
        }
        // The runtime's first, or a driver call under one would pass for the program's own.
        for id in [domain::RUNTIME, domain::DRIVER] {
            for (call, function) in self.cupti.registry(id).iter() {
                if function.is_wanted(collection) {
                    // Some named ids are retired, and refuse.
                    let _ = self.cupti.enable_callback(subscriber, id, call);
                }
            }
        }
        Ok(())
    }

    /// At injection the driver is still starting, so this is tried until it answers.
    fn learn_gpus(&mut self) {
        if self.knows_gpus {
            return;
        }
        let Some(mut gpus) = Driver::loaded().and_then(|driver| driver.gpus()) else { return };
        for gpu in &mut gpus {
            pci::number(&mut gpu.device);
            self.intake.state(Fact::Device(Box::new(gpu.device.clone())));
        }
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.set_gpus(gpus);
        }
        self.knows_gpus = true;
    }

    fn flush_vendor(&self, forced: bool) {
        if let Some(decoder) = &mut *lock(&self.lender.decoder) {
            decoder.forced = forced;
        }
        // After a fault on the device this fails, and yet delivers what it has.
        if self.cupti.flush(forced).is_err() && forced {
            self.intake.count(Count::VendorLossUnknown, 1);
        }
        match self.cupti.dropped_records() {
            Ok(dropped) => self.intake.count(Count::LostByVendor, dropped),
            Err(_) => self.intake.count(Count::VendorLossUnknown, 1),
        }
    }

    /// CUPTI has one pair of buffer callbacks, and another tool replaces them without a word.
    /// The signs are that it brings its own clock, or that launches ask us for no buffer.
    fn check_displaced(&mut self) -> bool {
        let requests = self.lender.requests();
        let launched = callbacks::LAUNCHED.swap(false, Ordering::Relaxed);
        if std::mem::replace(&mut self.requests_seen, requests) != requests {
            self.silent_flushes = 0;
        } else if launched {
            self.silent_flushes += 1;
        }
        let has_other_clock = self.cupti.timestamp().is_ok() && !has_our_clock(self.cupti);
        self.set_displaced(has_other_clock || self.silent_flushes >= SILENT_FLUSHES);
        self.displaced
    }

    fn set_displaced(&mut self, displaced: bool) {
        if displaced && !self.displaced {
            self.intake.warn(DISPLACED.to_owned());
        }
        self.displaced = displaced;
    }
}

fn has_our_clock(cupti: &Cupti) -> bool {
    let before = clock::now().saturating_sub(MILLISECOND);
    cupti.timestamp().is_ok_and(|time| (before..clock::now() + MILLISECOND).contains(&time))
}
