//! Filters what the replay emits while it follows a previewed event, so that nothing is written
//! twice.

use super::item::{Anchor, CallLinks, FIRST_OF_SEVERAL, Item, Timeline};
use super::preview::PreviewOutcome;
use crate::trace::activity::Call;

/// A timeline that lets through only what the preview could not emit.
pub struct Remainder<'a, T> {
    pub out: &'a mut T,
    pub outcome: PreviewOutcome,
}

impl<T: Timeline> Timeline for Remainder<'_, T> {
    fn emit(&mut self, item: Item<'_>) -> Option<Anchor> {
        match item {
            Item::RangeBegin { track, .. } | Item::RangeEnd { track, .. }
                if track.over.is_none() =>
            {
                None
            }
            Item::RangeEnd { .. } => self.out.emit_admitted(item),
            Item::Call(call, links) => {
                if self.outcome.is_admitted {
                    self.emit_links(call, links);
                }
                if self.outcome.is_in_trace { Some(Anchor::default()) } else { None }
            }
            _ if self.outcome.is_admitted => self.out.emit_admitted(item),
            _ => None,
        }
    }
}

impl<T: Timeline> Remainder<'_, T> {
    /// Emits the links that a previewed call lacked, as children of the call.
    fn emit_links(&mut self, call: &Call, links: CallLinks) {
        let Call { thread, time, .. } = *call;
        let last = links.launched.filter(|last| last.index > FIRST_OF_SEVERAL);
        let (stack, gpu_time) = (call.stack.as_ref(), links.gpu_time);
        if last.is_some() || stack.is_some() && gpu_time > 0 {
            let time = time.start;
            self.out.emit_admitted(Item::LateWork { thread, time, last, stack, gpu_time });
        }
        if let Some(awaited) = links.awaited {
            // At the call's very end, Perfetto would put it after the call and not inside.
            let time = time.end.saturating_sub(1).max(time.start);
            self.out.emit_admitted(Item::Resumed { thread, time, awaited });
        }
    }
}
