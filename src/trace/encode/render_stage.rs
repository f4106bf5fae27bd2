//! Writes GPU work in the `gpu` layout, where each piece is one `GpuRenderStageEvent`.

use rustc_hash::{FxHashMap, FxHashSet};

use super::args;
use super::facts::ProcessFacts;
use super::intern::Interner;
use super::rows::{Rows, RowsBy};
use super::sequence::{Sequence, Stamp};
use super::shape::{ShapeCache, WorkFromLine, WorkShape};
use super::wire::FieldWriter;
use crate::trace::activity::{Api, Name, NameCache, Work, WorkKind};
use crate::trace::correlate::WorkLinks;
use crate::trace::proto::field::gpu_render_stage_event as event;
use crate::trace::proto::field::{
    compute_kernel_launch, interned_compute_kernel, interned_data,
    interned_gpu_render_stage_specification as specification, interned_graphics_context as context,
    trace_packet,
};
use crate::trace::proto::interned_gpu_render_stage_specification::RenderStageCategory;
use crate::trace::proto::interned_graphics_context::Api as ContextApi;

/// The state that writing render stages needs: the rows, and what has been interned for them.
pub struct RenderStages {
    pub rows: Rows,
    interned: Interned,
}

/// What was interned since the last fresh start.
#[derive(Default)]
struct Interned {
    kernels: u64,
    stages: FxHashMap<(Name, bool), u64>,
    contexts: FxHashSet<Api>,
    /// A kernel's entry, while the strings that it refers to are being interned.
    kernel: Vec<u8>,
    /// These outlive a fresh start, so that one allocates nothing.
    short_names: NameCache,
}

impl RenderStages {
    pub fn new(by: RowsBy, pid: u32) -> Self {
        Self { rows: Rows::new(by, pid), interned: Interned::default() }
    }

    pub fn clear(&mut self) {
        self.rows.forget_definitions();
        self.interned.kernels = 0;
        self.interned.stages.clear();
        self.interned.contexts.clear();
    }

    /// Returns whether nothing was written since the last fresh start.
    pub fn is_empty(&self) -> bool {
        self.interned.kernels == 0
    }

    /// Writes one piece of work. Its launch, and any work that waits for it, refer to it by `id`.
    #[inline]
    pub fn write(
        &mut self,
        work: &Work,
        links: &WorkLinks<'_>,
        id: u64,
        facts: &ProcessFacts,
        shapes: &mut ShapeCache<WorkShape>,
        sequence: &mut Sequence,
    ) {
        sequence.packet(Stamp::Gpu(work.time.start), |packet, interner| {
            let from_line = (work, links.source_line);
            let shape = shapes.get_or_encode(from_line, interner, |fields, interner| {
                self.interned.encode_shape(from_line, facts, fields, interner);
            });
            // Rows and stages share a table: rows take the odd iids.
            let row = self.rows.place(work, facts);
            let row_iid = row.number << 1 | 1;
            if let Some(title) = row.title {
                interner.define(interned_data::GPU_SPECIFICATIONS, |entry| {
                    entry.varint(specification::IID, row_iid);
                    entry.text(specification::NAME, &title);
                    entry.varint(specification::GPUFETTO_ROW, title.kind() as u64);
                });
            }
            packet.nested(trace_packet::GPU_RENDER_STAGE_EVENT, |fields| {
                fields.encoded(shape);
                fields.varint(event::HW_QUEUE_IID, row_iid);
                fields.nested_unless_empty(event::LAUNCH, |launch| {
                    let field = compute_kernel_launch::ARGS;
                    args::of_work(work, links, &mut args::compute_args(launch, field, interner));
                });
                for source in links.awaited {
                    fields.varint(event::EVENT_WAIT_IDS, source.id);
                }
                // A shape tends to take the same time, so together they compress better.
                fields.varint(event::DURATION, work.time.duration());
                fields.varint(event::EVENT_ID, id);
            });
        });
    }
}

impl Interned {
    fn encode_shape(
        &mut self,
        from_line @ (work, _): WorkFromLine<'_>,
        facts: &ProcessFacts,
        fields: &mut FieldWriter<'_>,
        interner: &mut Interner,
    ) {
        self.kernels += 1;
        self.kernel.clear();
        let mut entry = FieldWriter(&mut self.kernel);
        entry.varint(interned_compute_kernel::IID, self.kernels);
        // Perfetto copies a kernel's args to each of its slices, so all that does
        // not change goes there, also for copies and fills.
        let field = interned_compute_kernel::ARGS;
        args::of_shape(from_line, facts, &mut args::compute_args(&mut entry, field, interner));
        interner.define(interned_data::COMPUTE_KERNELS, |entry| entry.encoded(&self.kernel));

        fields.varint(event::CONTEXT, self.context(work.device.api, facts, interner));
        fields.varint(event::GPU_ID, facts.gpu_index(work.device).into());
        fields.varint(event::STAGE_IID, self.stage(work, interner));
        fields.varint(event::KERNEL_IID, self.kernels);
    }

    /// Returns the iid of the context that ties slices to the process. The iid includes the pid,
    /// since Perfetto keeps one context for each iid across all processes.
    fn context(&mut self, api: Api, facts: &ProcessFacts, interner: &mut Interner) -> u64 {
        let iid = u64::from(facts.process.pid) << 2 | api as u64;
        if self.contexts.insert(api) {
            interner.define(interned_data::GRAPHICS_CONTEXTS, |entry| {
                entry.varint(context::IID, iid);
                entry.int32(context::PID, facts.process.pid.cast_signed());
                match api {
                    Api::Cuda => entry.varint(context::API, ContextApi::Cuda as u64),
                    Api::Hip => entry.varint(context::API, ContextApi::Hip as u64),
                    Api::LevelZero | Api::Custom => {}
                }
            });
        }
        iid
    }

    /// Returns the iid of the stage, which gives the slice its name.
    fn stage(&mut self, work: &Work, interner: &mut Interner) -> u64 {
        let is_kernel = work.kind == WorkKind::Kernel;
        let next = (self.stages.len() as u64 + 1) << 1;
        let title = args::title(work, &mut self.short_names);
        *self.stages.entry((title, is_kernel)).or_insert_with_key(|(title, _)| {
            interner.define(interned_data::GPU_SPECIFICATIONS, |entry| {
                entry.varint(specification::IID, next);
                entry.text(specification::NAME, title);
                if is_kernel {
                    entry.varint(specification::CATEGORY, RenderStageCategory::Compute as u64);
                }
            });
            next
        })
    }
}
