//! Which kinds of records and which callbacks a session switches on.

use super::Attachment;
use crate::os;
use crate::trace::activity::Role;
use crate::tracer::backend::HostCalls;
use crate::tracer::backend::cuda::cupti::{self, Version, domain};
use crate::tracer::backend::cuda::layout::kind;
use crate::tracer::backend::cuda::{callbacks, gpu};

pub const WORK_KINDS: [u32; 3] = [kind::KERNEL, kind::COPY, kind::FILL];

impl Attachment {
    pub(super) fn enable_kinds(&mut self, whole_graphs: bool) -> Result<(), cupti::Error> {
        let (cupti, client) = (self.cupti, &self.client);
        let collection = &self.collection;
        if collection.event_timestamps
            && let Err(why) = client.switch_event_timestamps(true)
        {
            self.intake.warn(format!("events get no device timestamps: {why}"));
        }
        let mut required = Vec::from(WORK_KINDS);
        required.retain(|&kind| kind == kind::KERNEL || !collection.omits_transfers);
        required.retain(|kind| !self.kinds.contains(kind));
        required.extend(whole_graphs.then_some(kind::WHOLE_GRAPH));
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
            .extend(optional.into_iter().filter(|&kind| client.switch_kind(kind, true).is_ok()));
        for kind in required {
            client.switch_kind(kind, true)?;
            self.kinds.push(kind);
        }
        self.switch_unwanted_records(false);
        self.enable_peer_copies()
    }

    /// Not where there can be none: once CUPTI is asked for them, every graph node costs more.
    pub(super) fn enable_peer_copies(&mut self) -> Result<(), cupti::Error> {
        if self.kinds.contains(&kind::COPY)
            && !self.kinds.contains(&kind::PEER_COPY)
            && gpu::may_have_peers()
        {
            self.client.switch_kind(kind::PEER_COPY, true)?;
            self.kinds.push(kind::PEER_COPY);
        }
        Ok(())
    }

    pub(super) fn disable_kinds(&mut self, chosen: impl Fn(u32) -> bool) {
        if self.kinds.is_empty() {
            return;
        }
        self.switch_unwanted_records(true);
        self.kinds.reverse();
        for kind in self.kinds.extract_if(.., |kind| chosen(*kind)) {
            if let Err(error) = self.client.switch_kind(kind, false) {
                os::warn(&format!("CUPTI goes on recording: {error}"));
            }
        }
        if self.collection.event_timestamps {
            // If this fails, so did switching them on.
            let _ = self.client.switch_event_timestamps(false);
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

    /// Transfers always have callbacks. With `watch`, so do the calls that are not recorded but
    /// that finalizing has to know of.
    pub(super) fn enable_callbacks(&self, watch: bool) -> Result<(), cupti::Error> {
        let cupti = self.cupti;
        let Some(subscriber) = self.client.subscriber() else { return Ok(()) };
        let switch_calls = |chosen: fn(Role) -> bool| {
            for id in domain::API {
                let functions = cupti.registry(id).iter();
                for (call, function) in functions.filter(|(_, f)| chosen(f.call.role)) {
                    let is_watched =
                        function.call.role == Role::Transfer || watch && !function.is_noise;
                    let on = function.is_wanted(&self.collection) || is_watched;
                    // Some named ids are retired, and refuse.
                    let _ = cupti.switch_callback(subscriber, id, call, on);
                }
            }
        };
        // The program runs on meanwhile, and a capture whose end we missed would be open for good.
        switch_calls(|role| role == Role::EndCapture);
        for id in callbacks::RESOURCE_EVENTS {
            cupti.switch_callback(subscriber, domain::RESOURCE, id, true)?;
        }
        switch_calls(|role| role != Role::EndCapture);
        Ok(())
    }
}
