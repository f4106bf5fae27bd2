//! Ends the trace of `gpufetto record` with the names of its native addresses, so that the trace
//! can be read where the program is not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use crate::read::decode::{AddressScanner, Contents};
use crate::read::symbols::{self, MAX_MODULES, ModuleFinder};
use crate::trace::activity::{Module, Symbols};
use crate::trace::encode::encode_symbols;
use crate::trace::sink::file::TraceFile;

/// No more addresses than this are named, which bounds the memory of a long recording.
const MAX_ADDRESSES: u64 = 1 << 20;
/// The names of one address take about this much of a compressed trace, with room to spare.
const BYTES_PER_ADDRESS: u64 = 128;

/// Follows the packets that go into a trace, and names their addresses when the trace ends.
#[derive(Default)]
pub struct Symbolizer {
    scanner: AddressScanner,
    addresses: Symbols,
    count: u64,
    /// A module is opened when it first appears. By the end, its process and its container may be
    /// gone, and its file may have been replaced.
    files: BTreeMap<Arc<Module>, Option<File>>,
}

impl Symbolizer {
    /// Takes packets that the process `pid` has added to the trace. Returns about how many bytes
    /// the names of all addresses so far will take.
    pub fn follow(&mut self, pid: u32, packets: &[u8]) -> u64 {
        self.scanner.scan(packets, |address| {
            if self.count == MAX_ADDRESSES || !self.addresses.add(&address) {
                return;
            }
            self.count += 1;
            if self.files.len() < MAX_MODULES {
                self.files.entry(address.module).or_insert_with_key(|module| {
                    ModuleFinder { pids: &[pid], unchanged_since: Some(SystemTime::now()) }
                        .open(module)
                });
            }
        });
        self.count * BYTES_PER_ADDRESS
    }

    pub fn finish(&mut self, trace: &mut TraceFile) {
        let found = symbols::look_up(&self.addresses, |module| self.files.remove(module)?);
        let mut packets = Vec::new();
        encode_symbols(&found, self.scanner.layout(), |packet| packets.extend(packet));
        trace.append_names(packets);
    }
}

/// Names the addresses of a finished trace, which began at `start` and has these `contents`. The
/// names are left out if they would make the file larger than `max_bytes`.
pub fn append_symbols(
    trace: &Path,
    contents: &Contents,
    start: SystemTime,
    max_bytes: Option<u64>,
) -> io::Result<()> {
    let pids = &Vec::from_iter(contents.pids.iter().copied());
    let finder = ModuleFinder { pids, unchanged_since: Some(start) };
    let found = symbols::look_up(&contents.symbols, |module| finder.open(module));
    let mut packets = Vec::new();
    contents.encode_symbols(&found, |packet| packets.extend(packet));
    if packets.is_empty() {
        return Ok(());
    }
    let mut file = File::options().append(true).open(trace)?;
    let size = file.metadata()?.len();
    if max_bytes.is_some_and(|limit| size + packets.len() as u64 > limit) {
        return Ok(());
    }
    file.write_all(&packets).or_else(|error| file.set_len(size).and(Err(error)))
}
