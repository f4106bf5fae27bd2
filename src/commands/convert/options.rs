//! What `convert` is asked to do.

use crate::trace::activity::Nanos;
use crate::trace::encode::{Layout, RowsBy};

/// The flags of `convert`, other than those about its output file.
#[derive(Default)]
pub struct ConvertOptions {
    /// Where these two are `None`, one of our own files keeps what it had.
    pub layout: Option<Layout>,
    pub rows: Option<RowsBy>,
    /// Only what reaches into this time is kept. Both ends count from the first event of all
    /// inputs.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// Only these ranks are kept, unless the list is empty.
    pub ranks: Vec<u32>,
    pub align_clocks: bool,
    pub annotate: bool,
}

impl ConvertOptions {
    pub fn limits_time(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    /// Returns whether a flag leaves records out, moves them or lays them out anew.
    pub fn changes_records(&self) -> bool {
        let has_style = self.layout.is_some() || self.rows.is_some();
        has_style || self.limits_time() || !self.ranks.is_empty() || self.align_clocks
    }
}
