//! Writes a profile of memory in a message of our own, which the report reads.

use super::sequence::Stamp;
use super::track_event::Label;
use super::tracks::Track;
use super::{Encoder, Layout};
use crate::trace::activity::memory::{MemoryProfile, Moment, Origin};
use crate::trace::activity::{Args, Place, Stack, category};
use crate::trace::proto::field::gpufetto_memory_profile::*;
use crate::trace::proto::field::{holder, trace_packet};
use crate::trace::proto::gpufetto_memory_profile as proto;

impl<S> Encoder<S> {
    pub(super) fn memory_profile(&mut self, profile: &MemoryProfile) {
        // Readers assign all that a sequence holds to its process, so that has to be described
        // first.
        self.first_lane(&Track::Process, profile.time);
        profile.stacks().for_each(|stack| self.introduce_native_stack(stack, profile));
        if profile.stacks().next().is_some() {
            self.callstacks.declare_fields(&mut self.sequence);
        }
        let (moment, failure, stack) = match profile.moment {
            Moment::High => (proto::Moment::High, None, None),
            Moment::Failure(failure, ref stack) => {
                (proto::Moment::Failure, Some(failure), stack.as_ref())
            }
            Moment::End => (proto::Moment::End, None, None),
        };
        let gpu = self.facts.gpu_index(profile.device);
        self.sequence.packet(Stamp::Absolute(profile.time), |packet, interner| {
            packet.nested(trace_packet::GPUFETTO_MEMORY_PROFILE, |fields| {
                let mut iid = |stack| self.callstacks.iid(stack, interner);
                fields.present_varints([
                    (GPU, Some(gpu.into())),
                    (TID, profile.thread.map(|thread| thread.0.into())),
                    (MOMENT, Some(moment as u64)),
                    (ALLOCATED_BYTES, profile.cache.map(|cache| cache.allocated)),
                    (RESERVED_BYTES, profile.cache.map(|cache| cache.reserved)),
                    (REST_BYTES, profile.rest_bytes),
                    (IS_UNCERTAIN, Some(profile.is_uncertain.into())),
                    (REQUESTED_BYTES, failure.and_then(|failure| failure.requested_bytes)),
                    (FREE_BYTES, failure.and_then(|failure| failure.free_bytes)),
                    (CALLSTACK_IID, stack.map(&mut iid)),
                    (LACKS_HOLDERS, profile.lacks_holders.then_some(1)),
                ]);
                for each in &profile.holders {
                    fields.nested(HOLDERS, |fields| {
                        if let Origin::Driver(Some(library)) = &each.origin {
                            fields.text(holder::LIBRARY, library);
                        }
                        fields.present_varints([
                            (holder::CALLSTACK_IID, each.stack.as_ref().map(&mut iid)),
                            (holder::BYTES, Some(each.bytes)),
                            (holder::BLOCKS, Some(each.blocks)),
                            (holder::ORIGIN, Some(origin_of(&each.origin) as u64)),
                        ]);
                    });
                }
            });
        });
    }

    /// Writes an instant with `stack`, if that is native and new. Perfetto does not read our
    /// message, and takes it for an error if the trace names an address that it has not met.
    fn introduce_native_stack(&mut self, stack: &Stack, profile: &MemoryProfile) {
        if self.layout == Layout::Gpu && stack.address.is_some() && !self.callstacks.has(stack) {
            let args = &Args::default();
            let label = Label::new("New stack", Some(category::ALLOCATION_SITE), args);
            let place = Place::Process("Stacks that allocate".into());
            self.mark(&place, profile.time, Label { stack: Some((stack, 0)), ..label });
        }
    }
}

fn origin_of(origin: &Origin) -> proto::Origin {
    match origin {
        Origin::PyTorch => proto::Origin::Pytorch,
        Origin::EarlierPyTorch => proto::Origin::EarlierPytorch,
        Origin::Driver(_) => proto::Origin::Driver,
        Origin::EarlierDriver => proto::Origin::EarlierDriver,
    }
}
