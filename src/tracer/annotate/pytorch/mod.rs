//! Records PyTorch's own ranges and operators, and links backward work to its forward operation.
//!
//! PyTorch wraps each operator and each `record_function` block in a `RecordFunction`, here called
//! a record, and tells the registered observers when a record starts and ends.

mod autograd;
mod layout;
mod node_check;
pub mod operators;
mod record_function;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

pub use record_function::PyTorch;

use super::AnnotationOptions;
use crate::os::clock;
use crate::tracer::intake::{self, Intake, JournalEntry, Payload};
use record_function::{EndingRecord, Observer, StartingRecord, scope};

/// Replaces our observer with one that sees just the records that `options` needs.
///
/// We register at most one observer. Autograd rebuilds its list of observers twice for each node,
/// so a second one would slow down every backward pass.
pub fn observe(pytorch: &PyTorch, options: AnnotationOptions) {
    // This is not a `PerProcess`, because a forked child inherits its parent's observer.
    static HANDLE: AtomicU64 = AtomicU64::new(0);
    if let Some(handle) = NonZeroU64::new(HANDLE.swap(0, Ordering::Relaxed)) {
        pytorch.remove(handle);
    }
    let handle = match options {
        AnnotationOptions { pytorch: false, .. } => return,
        AnnotationOptions { operators: false, .. } => {
            pytorch.add::<RangeObserver>(&[scope::RECORD_FUNCTION], false)
        }
        AnnotationOptions { operators: true, .. } => {
            pytorch.add::<OperatorObserver>(&[scope::RECORD_FUNCTION, scope::OPERATOR], true)
        }
    };
    HANDLE.store(handle.map_or(0, u64::from), Ordering::Relaxed);
}

/// The default observer, which sees only `record_function` ranges. It reads a record only through
/// PyTorch's functions, so it is safe on a patched build whose records have another layout.
struct RangeObserver;

impl Observer for RangeObserver {
    #[inline]
    fn on_start(record: &StartingRecord, intake: &'static Intake) {
        begin_range(record, intake);
    }

    #[inline]
    fn on_end(record: &EndingRecord) {
        end_scope(record.id());
    }
}

/// The observer for `operators=on`, which sees operators as well as ranges. It reads records and
/// their tensors directly from memory.
struct OperatorObserver;

impl Observer for OperatorObserver {
    #[inline]
    fn on_start(record: &StartingRecord, intake: &'static Intake) {
        match record.scope() {
            scope::RECORD_FUNCTION => begin_range(record, intake),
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

/// Begins the range of a `record_function`. PyTorch also uses those for `Optimizer.step` and for
/// the DataLoader's wait.
fn begin_range(record: &StartingRecord, intake: &'static Intake) {
    if record.pytorch.emits_nvtx() {
        return;
    }
    let (time, number) = (clock::now(), record.id());
    let entry = if record.is_async() {
        JournalEntry::RangeBegin {
            time,
            domain: None,
            number: Some(number),
            payload: Payload::None,
        }
    } else {
        JournalEntry::ScopeBegin { time, number }
    };
    intake.write(record.name(), entry);
}

#[inline]
fn end_scope(number: u64) {
    if let Some(intake) = intake::recording() {
        intake.write(&[], JournalEntry::ScopeEnd { time: clock::now(), number });
    }
}
