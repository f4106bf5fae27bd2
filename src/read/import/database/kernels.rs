//! Builds a kernel's names and args once for all the rows that launch it the same way.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use crate::trace::activity::{Kernel, Launch, Name};

const MAX_KEPT: usize = 8 << 10;

/// By what the database calls a kernel.
#[derive(Default)]
pub struct Kernels<Id>(FxHashMap<(Id, Option<Launch>), Kernel>);

impl<Id: Hash + Eq> Kernels<Id> {
    /// `names` looks up the symbol and the readable name. Either stands in for the other.
    #[inline]
    pub fn get(
        &mut self,
        id: Id,
        launch: Option<Launch>,
        names: impl FnOnce() -> [Option<Name>; 2],
    ) -> Kernel {
        if self.0.len() > MAX_KEPT {
            self.0.clear();
        }
        let kernel = self.0.entry((id, launch)).or_insert_with(|| {
            let [symbol, name] = names().map(|name| name.filter(|name| !name.is_empty()));
            let name = name.or(symbol.clone()).unwrap_or_else(|| "(unnamed)".into());
            Kernel::new(symbol.unwrap_or(name.clone()), name, launch, |_| {})
        });
        kernel.clone()
    }
}
