//! Reads GPU work in the `gpu` layout, where each piece is one `GpuRenderStageEvent`.

use std::collections::hash_map::Entry;

use super::args::compute_args;
use super::file::FileDecoder;
use super::limits::cost;
use super::recording::RecordingDecoder;
use super::shape::DecodedWork;
use super::wire::{Decoded, FieldReader};
use crate::trace::activity::{Fact, Queue};
use crate::trace::proto::GpufettoRow;
use crate::trace::proto::field::gpu_render_stage_event::*;
use crate::trace::proto::field::{compute_kernel_launch, interned_compute_kernel};

impl RecordingDecoder {
    #[inline]
    pub fn render_stage(
        &mut self,
        event: &[u8],
        start: u64,
        file: &mut FileDecoder<'_>,
    ) -> Decoded {
        let (mut id, mut duration, mut row, mut stage, mut kernel) = (0, 0, 0, 0, 0);
        let mut unread = FieldReader(event);
        while let Some(field) = unread.field()? {
            match field.number {
                EVENT_ID => id = field.value,
                DURATION => duration = field.value,
                HW_QUEUE_IID => row = field.value,
                STAGE_IID => stage = field.value,
                KERNEL_IID => kernel = field.value,
                EVENT_WAIT_IDS => self.wait_for(field.value),
                LAUNCH => {
                    let number = compute_kernel_launch::ARGS;
                    compute_args(field.bytes, number, &self.sequence, &mut self.args)?;
                }
                _ => {}
            }
        }
        file.contents.has_render_stages = true;

        let shape = match self.caches.shapes.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let Self { sequence, facts, .. } = self;
                let mut args = Vec::new();
                let number = interned_compute_kernel::ARGS;
                compute_args(sequence.kernels.get(kernel)?, number, sequence, &mut args)?;
                sequence.charge(cost::TABLE_ENTRY + args.len() * cost::ARG, &mut file.budget)?;
                let name = sequence.specifications.get(stage)?.clone();
                let mut shape = DecodedWork::of_shape(name, args, facts);
                if let Some(queue) = queue_of_row(sequence.row_kind(row)?, shape.work.queue) {
                    shape.work.queue = queue;
                    facts.learn(Fact::RowsWereQueues);
                }
                facts.charge(&mut file.budget)?;
                new.insert(shape)
            }
        };
        let mut decoded = shape.instance(&mut self.args);
        decoded.work.time = FileDecoder::lasting(start, duration);
        self.emit_work(&decoded, id, id, file)
    }
}

/// Returns the hardware queue that a row stands for, if it stands for one. The work's args have
/// only the number of its `queue`, and the row adds whether that queue computes or copies.
fn queue_of_row(row: GpufettoRow, queue: Queue) -> Option<Queue> {
    let (Queue::Compute(number) | Queue::Copy(number)) = queue else { return None };
    match row {
        GpufettoRow::ComputeQueue => Some(Queue::Compute(number)),
        GpufettoRow::CopyQueue => Some(Queue::Copy(number)),
        GpufettoRow::Streams | GpufettoRow::Unspecified => None,
    }
}
