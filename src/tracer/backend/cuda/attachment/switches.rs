//! Chooses the kinds of records and the callbacks that a session switches on.

use super::Attachment;
use crate::os;
use crate::trace::activity::Role;
use crate::tracer::backend::HostCalls;
use crate::tracer::backend::cuda::cupti::{self, Version, domain};
use crate::tracer::backend::cuda::layout::kind;
use crate::tracer::backend::cuda::{callbacks, gpu};

pub const WORK_KINDS: [u32; 3] = [kind::KERNEL, kind::COPY, kind::FILL];

impl Attachment {
    pub(super) fn enable_kinds(&mut self, whole_graphs: bool) -> Result<(), cupti::CuptiError> {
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
            if client.switch_kind(kind, true).is_ok() {
                self.kinds.push(kind);
            }
        }
        for kind in required {
            client.switch_kind(kind, true)?;
            self.kinds.push(kind);
        }
        self.switch_unwanted_records(false);
        self.enable_peer_copies();
        Ok(())
    }

    /// Switches on the records of copies between GPUs, but only if there can be such copies. Once
    /// CUPTI is asked for them, every graph node costs more. If it refuses, all else is recorded.
    pub(super) fn enable_peer_copies(&mut self) {
        if self.kinds.contains(&kind::COPY)
            && !self.kinds.contains(&kind::PEER_COPY)
            && gpu::may_have_peers()
        {
            match self.client.switch_kind(kind::PEER_COPY, true) {
                Ok(()) => self.kinds.push(kind::PEER_COPY),
                Err(why) => {
                    self.intake.report_gap(format!("copies between GPUs are not recorded: {why}"));
                }
            }
        }
    }

    /// Switches off the kinds for which `chosen` returns true.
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

    /// Enables the callbacks of the recorded calls, and always those of transfers. With
    /// `watch_all_calls`, it also enables those of the other calls that finalizing has to know of.
    pub(super) fn enable_callbacks(&self, watch_all_calls: bool) -> Result<(), cupti::CuptiError> {
        let cupti = self.cupti;
        let Some(subscriber) = self.client.subscriber() else { return Ok(()) };
        let switch_calls = |chosen: fn(Role) -> bool| {
            for id in domain::API {
                let functions = cupti.registry(id).iter();
                for (call, function) in functions.filter(|(_, function)| chosen(function.call.role))
                {
                    let is_watched = function.call.role == Role::Transfer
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
