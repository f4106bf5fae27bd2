//! Reads the profiles of memory. Perfetto's own heap profiles only repeat some of them, and are
//! skipped.

use super::file::FileDecoder;
use super::limits::{cost, decode_descriptor, name_cut_to};
use super::recording::RecordingDecoder;
use super::wire::Decoded;
use crate::trace::activity::memory::{CacheTotals, Failure, Holder, MemoryProfile, Moment, Origin};
use crate::trace::activity::{Nanos, ThreadId};
use crate::trace::correlate::Item;
use crate::trace::encode::limits::MAX_NAME_BYTES;
use crate::trace::proto::{GpufettoMemoryProfile, gpufetto_memory_profile as proto};

impl RecordingDecoder {
    pub fn memory_profile(
        &mut self,
        bytes: &[u8],
        time: Nanos,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let written: GpufettoMemoryProfile = decode_descriptor(bytes)?;
        file.budget.charge(cost::TABLE_ENTRY + written.holders.len() * cost::HOLDER)?;
        let moment = match written.moment() {
            proto::Moment::High => Moment::High,
            proto::Moment::Failure => {
                let GpufettoMemoryProfile { requested_bytes, free_bytes, .. } = written;
                let stack = self.stack_with_iid(written.callstack_iid)?;
                Moment::Failure(Failure { requested_bytes, free_bytes }, stack)
            }
            proto::Moment::End => Moment::End,
        };
        let totals = written.allocated_bytes.zip(written.reserved_bytes);
        let profile = MemoryProfile {
            time,
            device: self.facts.device(written.gpu()),
            thread: written.tid.map(|tid| ThreadId(file.numbers.numbered_task(tid))),
            moment,
            cache: totals.map(|(allocated, reserved)| CacheTotals { allocated, reserved }),
            holders: written.holders.iter().map(|it| self.holder(it)).collect::<Decoded<_>>()?,
            rest_bytes: written.rest_bytes,
            is_uncertain: written.is_uncertain(),
            lacks_holders: written.lacks_holders(),
        };
        self.facts.charge(&mut file.budget)?;
        let recording = self.hand_over_facts(file);
        file.out.emit(recording, Item::MemoryProfile(&profile));
        Ok(())
    }

    fn holder(&self, written: &proto::Holder) -> Decoded<Holder> {
        let library = written.library.as_ref();
        let origin = match written.origin() {
            proto::Origin::Pytorch => Origin::PyTorch,
            proto::Origin::EarlierPytorch => Origin::EarlierPyTorch,
            proto::Origin::Driver => {
                Origin::Driver(library.map(|name| name_cut_to(name.as_bytes(), MAX_NAME_BYTES)))
            }
            proto::Origin::EarlierDriver => Origin::EarlierDriver,
        };
        let stack = self.stack_with_iid(written.callstack_iid)?;
        Ok(Holder { origin, stack, bytes: written.bytes(), blocks: written.blocks() })
    }
}
