//! GPU work in the `gpu` layout: one `GpuRenderStageEvent` each.

use std::collections::hash_map::Entry;

use super::args::compute_args;
use super::file::File;
use super::recording::Recording;
use super::shape::Draft;
use super::wire::{Decoded, Unread};
use crate::trace::activity::{Fact, Queue};
use crate::trace::encode::titles;
use crate::trace::proto::field::gpu_render_stage_event::*;
use crate::trace::proto::field::{compute_kernel_launch, interned_compute_kernel};

impl Recording {
    #[inline]
    pub fn render_stage(
        &mut self,
        event: &[u8],
        start: u64,
        sequence_id: u32,
        file: &mut File<'_>,
    ) -> Decoded {
        let (mut id, mut duration, mut row, mut stage, mut kernel) = (0, 0, 0, 0, 0);
        let mut unread = Unread(event);
        while let Some(field) = unread.field()? {
            match field.number {
                EVENT_ID => id = field.value,
                DURATION => duration = field.value,
                HW_QUEUE_IID => row = field.value,
                STAGE_IID => stage = field.value,
                KERNEL_IID => kernel = field.value,
                EVENT_WAIT_IDS => self.awaited.extend(self.anchors.get(field.value)),
                LAUNCH => {
                    let number = compute_kernel_launch::ARGS;
                    compute_args(field.bytes, number, &self.sequence, &mut self.args)?;
                }
                _ => {}
            }
        }
        file.contents.gpu_rows.insert((sequence_id, row));

        let shape = match self.caches.shapes.entry(kernel) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let Self { sequence, subject, .. } = self;
                let mut args = Vec::new();
                let number = interned_compute_kernel::ARGS;
                compute_args(sequence.kernels.get(kernel)?, number, sequence, &mut args)?;
                let name = sequence.specifications.get(stage)?.clone();
                let mut shape = Draft::of_shape(name, args, subject);
                if let Some(queue) =
                    queue_titled(sequence.specifications.get(row)?, shape.work.queue)
                {
                    shape.work.queue = queue;
                    subject.learn(Fact::RowsWereQueues);
                }
                new.insert(shape)
            }
        };
        let mut draft = shape.instance(&mut self.args);
        draft.work.time = File::lasting(start, duration);
        self.draw_work(&draft, id, id, file);
        Ok(())
    }
}

/// Args have a queue's number. Only a row that stands for the queue also has its kind.
fn queue_titled(title: &str, queue: Queue) -> Option<Queue> {
    match queue {
        Queue::Compute(number) | Queue::Copy(number)
            if title.starts_with(titles::COMPUTE_QUEUE) =>
        {
            Some(Queue::Compute(number))
        }
        Queue::Compute(number) | Queue::Copy(number) if title.starts_with(titles::COPY_QUEUE) => {
            Some(Queue::Copy(number))
        }
        _ => None,
    }
}
