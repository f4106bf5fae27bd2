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
use crate::trace::activity::{CodeAddress, Module, Symbols};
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
    files: BTreeMap<Arc<Module>, Option<Arc<File>>>,
}

impl Symbolizer {
    /// Takes packets that the process `pid` has added to the trace. Returns about how many bytes
    /// the names of all addresses so far will take.
    pub fn follow(&mut self, pid: u32, packets: &[u8]) -> u64 {
        for address in self.addresses_in(pid, packets) {
            self.add(&address);
        }
        self.count * BYTES_PER_ADDRESS
    }

    /// Returns the addresses that some packets of the process `pid` define, and opens their modules.
    /// They are named only if they are given to [`Self::add`].
    pub fn addresses_in(&mut self, pid: u32, packets: &[u8]) -> Vec<CodeAddress> {
        let mut addresses = Vec::new();
        self.scanner.scan(packets, |address| addresses.push(address));
        let finder = ModuleFinder { pids: &[pid], unchanged_since: Some(SystemTime::now()) };
        for CodeAddress { module, .. } in &addresses {
            if self.files.len() < MAX_MODULES && !self.files.contains_key(module) {
                self.files.insert(module.clone(), finder.open(module).map(Arc::new));
            }
        }
        addresses
    }

    pub fn add(&mut self, address: &CodeAddress) {
        if self.count < MAX_ADDRESSES && self.addresses.add(address) {
            self.count += 1;
        }
    }

    /// Returns a symbolizer for another trace of the same processes, which has no addresses yet.
    pub fn for_another_trace(&self) -> Self {
        Self {
            scanner: self.scanner.without_sequences(),
            files: self.files.clone(),
            ..Self::default()
        }
    }

    pub fn finish(&self, trace: &mut TraceFile) {
        let open = |module: &Module| self.files.get(module)?.as_ref()?.try_clone().ok();
        let found = symbols::look_up(&self.addresses, open);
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
    append_packets(trace, &packets, max_bytes)
}

/// Adds all of `packets` to a finished trace, or none if they would make it larger than `max_bytes`.
pub fn append_packets(trace: &Path, packets: &[u8], max_bytes: Option<u64>) -> io::Result<()> {
    if packets.is_empty() {
        return Ok(());
    }
    let mut file = File::options().append(true).open(trace)?;
    let size = file.metadata()?.len();
    if max_bytes.is_some_and(|limit| size + packets.len() as u64 > limit) {
        return Ok(());
    }
    file.write_all(packets).or_else(|error| file.set_len(size).and(Err(error)))
}
