//! Works out once for each stack which line its work is to name.

use super::recent::Recent;
use crate::trace::activity::{ByAddress, Callsite, Name, NameCache, Stack, source_line};

/// The lines of the stacks that launched lately.
#[derive(Default)]
pub struct SourceLines {
    by_stack: Recent<ByAddress<Callsite>, Option<Option<Name>>, { 8 << 10 }>,
    /// The encoder knows a line by its address, so the stacks through one line must share it.
    lines: NameCache,
}

impl SourceLines {
    #[inline]
    pub fn of(&mut self, stack: Option<&Stack>) -> Option<&Name> {
        let stack = stack?;
        let work_out = || Some(self.lines.get(source_line::of_stack(stack)?.as_bytes()));
        self.by_stack.get_or_default(ByAddress(stack.clone())).get_or_insert_with(work_out).as_ref()
    }
}
