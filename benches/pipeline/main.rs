//! What each stage costs, with no GPU: `cargo bench`.
//!
//! With `traced` and `perfetto` on PATH it also measures the shared-memory sink, and
//! its peer if that is built: `cargo build --release --manifest-path benches/peer/Cargo.toml`.

mod live;
mod native_stack;
mod stages;
#[path = "../../tests/support/mod.rs"]
mod support;
mod traced;

use gpufetto::test_support::sinks::{Bundle, Full, Medium, Sink};

fn main() {
    divan::main();
}

/// Fills bundles as a live sink does, and keeps the last full one.
#[derive(Default)]
struct Memory {
    filling: Bundle,
    full: Bundle,
}

impl Sink for Memory {
    fn medium(&self) -> Medium {
        Medium::File
    }

    fn write(&mut self, packets: &[u8], records: u64) -> Result<(), Full> {
        if self.filling.packets.len() > 192 << 10 {
            std::mem::swap(&mut self.filling, &mut self.full);
            self.filling.packets.clear();
            self.filling.records = 0;
        }
        self.filling.packets.extend_from_slice(packets);
        self.filling.records += records;
        Ok(())
    }

    fn is_full(&mut self) -> bool {
        false
    }
}
