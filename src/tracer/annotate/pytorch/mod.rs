//! What PyTorch says of itself, through an observer of its `RecordFunction`s.

mod autograd;
mod build;
mod node_check;
pub mod operators;
mod record;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

pub use record::PyTorch;

use super::Detail;
use crate::os::clock;
use crate::tracer::intake::{self, Entry, Intake, Payload};
use record::{EndingRecord, Observer, Record, scope};

/// Has PyTorch show us what `detail` needs, and no more. One observer serves all of it, since
/// autograd rebuilds its list of observers twice for each node.
pub fn observe(pytorch: &PyTorch, detail: Detail) {
    // Not per process: a forked child has its parent's observer.
    static HANDLE: AtomicU64 = AtomicU64::new(0);
    if let Some(handle) = NonZeroU64::new(HANDLE.swap(0, Ordering::Relaxed)) {
        pytorch.remove(handle);
    }
    let handle = match detail {
        Detail { pytorch: false, .. } => return,
        Detail { operators: false, .. } => pytorch.add::<Marks>(&[scope::RECORD_FUNCTION], false),
        Detail { operators: true, .. } => {
            pytorch.add::<MarksAndOperators>(&[scope::RECORD_FUNCTION, scope::OPERATOR], true)
        }
    };
    HANDLE.store(handle.map_or(0, u64::from), Ordering::Relaxed);
}

/// The default observer. It learns of a record only through PyTorch's functions, so it is safe on
/// a patched build whose records have another layout.
struct Marks;

impl Observer for Marks {
    #[inline]
    fn on_start(record: &Record, intake: &'static Intake) {
        on_mark(record, intake);
    }

    #[inline]
    fn on_end(record: &EndingRecord) {
        end_scope(record.id());
    }
}

/// This observer also reads records and their tensors from memory.
struct MarksAndOperators;

impl Observer for MarksAndOperators {
    #[inline]
    fn on_start(record: &Record, intake: &'static Intake) {
        match record.scope() {
            scope::RECORD_FUNCTION => on_mark(record, intake),
            _ => operators::on_start(record, intake),
        }
    }

    #[inline]
    fn on_end(record: &EndingRecord) {
        match record.scope() {
            scope::RECORD_FUNCTION => end_scope(record.id()),
            _ => operators::on_end(record.id()),
        }
    }
}

/// `record_function`, with which PyTorch also marks `Optimizer.step` and the DataLoader's wait.
fn on_mark(record: &Record, intake: &'static Intake) {
    if record.pytorch.emits_nvtx() {
        return;
    }
    let (time, number) = (clock::now(), record.id());
    let entry = match record.is_async() {
        true => {
            Entry::RangeBegin { time, domain: None, number: Some(number), payload: Payload::None }
        }
        false => Entry::ScopeBegin { time, number },
    };
    intake.write(record.name(), entry);
}

#[inline]
fn end_scope(number: u64) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], Entry::ScopeEnd { time: clock::now(), number });
    }
}
