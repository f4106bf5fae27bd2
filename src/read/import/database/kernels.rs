//! Builds a kernel's name and args from the two names that a database has for it.

use crate::trace::activity::{Kernel, LaunchConfig, Name};

/// Either name stands in for the other if that one is missing. The readable name is the profiler's
/// own, which is why the live backends' `KernelCache`, which demangles the symbol, is not used.
pub fn kernel(
    symbol: Option<Name>,
    readable: Option<Name>,
    launch: Option<LaunchConfig>,
) -> Kernel {
    let [symbol, readable] = [symbol, readable].map(|name| name.filter(|name| !name.is_empty()));
    let readable = readable.or(symbol.clone()).unwrap_or_else(|| "(unnamed)".into());
    Kernel::new(symbol.unwrap_or(readable.clone()), readable, launch, |_| {})
}
