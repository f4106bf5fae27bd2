//! Keeps the job's threads from crashing inside CUPTI while we subscribe to it.
//!
//! CUPTI marks itself as subscribed, then calls `calloc` for its table of enabled callbacks, and
//! only then stores the table's address. A thread that makes or destroys a graph in between finds
//! the mark and reads through a null pointer. The allocation takes about 5 µs, which is long enough
//! to crash a third of the jobs that make graphs in a tight loop. CUPTI 12.9, 13.0 and 13.5 all
//! have this order.
//!
//! [`placeholder`] removes the crash, in the builds of CUPTI that it recognises. In any other,
//! [`ready_table`] makes it rare.

mod placeholder;
mod ready_table;

/// Calls `subscribe` with the job's threads protected. `code_in_cupti` is any of CUPTI's functions.
///
/// Only one thread may be in here at a time, which holds because sessions start under one lock.
pub fn subscribe_safely<T>(code_in_cupti: usize, subscribe: impl FnOnce() -> T) -> T {
    if placeholder::install(code_in_cupti) {
        subscribe()
    } else {
        ready_table::with_ready_table(code_in_cupti, subscribe)
    }
}
