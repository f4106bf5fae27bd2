//! Fuzzes the reader named in `READER`, one of those in `readers.rs`:
//!
//!     READER=convert cargo fuzz run --dev --sanitizer none readers fuzz/corpus/convert tests/data
#![no_main]

mod readers;

use std::sync::LazyLock;

static READER: LazyLock<readers::Reader> = LazyLock::new(|| {
    let name = std::env::var("READER").unwrap_or_default();
    readers::ALL.iter().find(|(known, _)| *known == name).expect("READER names no reader").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| READER(bytes));
