//! Chooses the kinds of records and the callbacks that a session switches on.

use super::Attachment;
use crate::os;
use crate::trace::activity::Role;
use crate::tracer::backend::cuda::cupti::{self, Version, domain};
use crate::tracer::backend::cuda::layout::{WORK_KINDS, kind};
use crate::tracer::backend::cuda::{callbacks, gpu, graph_sampling, peer_copies};
use crate::tracer::backend::{Graphs, HostCalls};

impl Attachment {
    pub(super) fn enable_kinds(&mut self, whole_graphs: bool) -> Result<(), cupti::CuptiError> {
        let (cupti, client, switch) = (self.cupti, &self.client, self.client.kind_switch());
        let collection = &self.collection;
        if collection.event_timestamps
            && let Err(why) = client.switch_event_timestamps(true)
        {
            self.intake.warn(format!("events get no device timestamps: {why}"));
        }
        let mut required = Vec::from(WORK_KINDS);
        required.retain(|&kind| kind == kind::KERNEL || !collection.omits_transfers);
        required.retain(|kind| !self.kinds.contains(kind));
        if whole_graphs {
            required.push(kind::WHOLE_GRAPH);
        }
        let mut optional = vec![kind::OVERHEAD, kind::MEMORY];
        if collection.uses_sync_records() {
            required.push(kind::SYNCHRONIZATION);
        }
        if collection.uses_sync_records() || collection.event_timestamps {
            // Versions before 12.9 send event records with the synchronization records, without
            // being asked.
            let list =
                if cupti.version >= Version::CUDA_12_9 { &mut required } else { &mut optional };
            list.push(kind::EVENT);
        }
        if collection.host_calls == HostCalls::Records {
            required.extend([kind::DRIVER_CALL, kind::RUNTIME_CALL]);
        }
        for kind in optional {
            if switch.set(kind, true).is_ok() {
                self.kinds.push(kind);
            }
        }
        for kind in required {
            switch.set(kind, true)?;
            self.kinds.push(kind);
        }
        self.switch_unwanted_records(false);
        self.enable_peer_copies();
        Ok(())
    }

    /// Switches on the records of copies between GPUs, or leaves that to [`peer_copies`] if the
    /// process may never need them. If CUPTI refuses, all else is recorded.
    pub(super) fn enable_peer_copies(&mut self) {
        if !self.kinds.contains(&kind::COPY)
            || self.kinds.contains(&kind::PEER_COPY)
            || !gpu::may_have_peers()
        {
            return;
        }
        let switch = self.client.kind_switch();
        if self.client.subscriber().is_some() && !peer_copies::is_known_to_have_peers() {
            return peer_copies::watch(switch);
        }
        match switch.set(kind::PEER_COPY, true) {
            Ok(()) => self.kinds.push(kind::PEER_COPY),
            Err(why) => peer_copies::report_refusal(self.intake, &why),
        }
    }

    /// Keeps the program's threads from switching any records, so that `kinds` says which are on.
    pub(super) fn stop_switching_in_callbacks(&mut self) {
        if let Some(sampling) = graph_sampling::get() {
            sampling.stop();
        }
        if peer_copies::stop_watching() && !self.kinds.contains(&kind::PEER_COPY) {
            self.kinds.push(kind::PEER_COPY);
        }
    }

    /// Switches off the kinds for which `chosen` returns true.
    pub(super) fn disable_kinds(&mut self, chosen: impl Fn(u32) -> bool) {
        self.stop_switching_in_callbacks();
        if self.kinds.is_empty() {
            return;
        }
        self.switch_unwanted_records(true);
        self.kinds.reverse();
        for kind in self.kinds.extract_if(.., |kind| chosen(*kind)) {
            if let Err(error) = self.client.kind_switch().set(kind, false) {
                os::warn(&format!("CUPTI goes on recording: {error}"));
            }
        }
        if self.collection.event_timestamps {
            // A failure is ignored, since switching the timestamps on has then failed too, and was
            // reported.
            let _ = self.client.switch_event_timestamps(false);
        }
    }

    /// With `host_calls=records`, switches the records of the functions that the session leaves
    /// out.
    fn switch_unwanted_records(&self, on: bool) {
        if self.collection.host_calls != HostCalls::Records {
            return;
        }
        for id in domain::API {
            let functions = self.cupti.registry(id).iter();
            let unwanted = functions.filter(|(_, function)| !function.is_wanted(&self.collection));
            self.cupti.switch_call_records(id, unwanted.map(|(call, _)| call), on);
        }
    }

    /// Enables the callbacks of the recorded calls, and of those that bear on switching records.
    /// With `watch_all_calls`, it also enables those of the other calls that finalizing has to know of.
    pub(super) fn enable_callbacks(&self, watch_all_calls: bool) -> Result<(), cupti::CuptiError> {
        let cupti = self.cupti;
        let Some(subscriber) = self.client.subscriber() else { return Ok(()) };
        let watch_launches =
            self.collection.graphs == Graphs::Sampled || graph_sampling::get().is_some();
        let switch_calls = |chosen: fn(Role) -> bool| {
            for id in domain::API {
                let functions = cupti.registry(id).iter();
                for (call, function) in functions.filter(|(_, function)| chosen(function.call.role))
                {
                    let is_watched = function.call.role == Role::Transfer
                        || watch_launches && function.call.role.launches()
                        || function.makes_condition
                        || peer_copies::is_watched(function)
                        || watch_all_calls && !function.is_noise;
                    let on = function.is_wanted(&self.collection) || is_watched;
                    // Some ids that still have a name are retired, and CUPTI refuses them.
                    let _ = cupti.switch_callback(subscriber, id, call, on);
                }
            }
        };
        // The ends of captures are enabled first. The program runs on meanwhile, and if we saw a
        // capture begin but missed its end, we would take it to be open for good.
        switch_calls(|role| role == Role::EndCapture);
        for id in callbacks::RESOURCE_EVENTS {
            cupti.switch_callback(subscriber, domain::RESOURCE, id, true)?;
        }
        switch_calls(|role| role != Role::EndCapture);
        Ok(())
    }
}
