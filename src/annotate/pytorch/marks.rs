//! `record_function`, with which PyTorch also marks `Optimizer.step` and the DataLoader's wait.

use super::record::{Observer, Record, Scope};
use crate::intake::{Entry, Intake};
use crate::os::clock;

pub struct Marks;

impl Observer for Marks {
    const SCOPES: &[Scope] = &[Scope::RecordFunction];

    fn on_start(record: Record, intake: &'static Intake) {
        if record.pytorch.emits_nvtx() {
            return;
        }
        let (time, number) = (clock::now(), record.id());
        let entry = match record.is_async() {
            true => Entry::RangeBegin { time, domain: None, number: Some(number), payload: None },
            false => Entry::ScopeBegin { time, number, args: None },
        };
        intake.write(record.name(), entry);
    }

    fn on_end(id: u64) {
        super::end_scope(id);
    }
}
