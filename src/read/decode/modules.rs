//! Reads the modules and the addresses of native stacks, and the names that a trace gives them.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::limits::{MemoryBudget, cost, name_cut_to};
use super::packet::Packet;
use super::wire::{Damage, Decoded, FieldReader, WireField, each, pick};
use crate::trace::activity::{CodeAddress, Frame, Module, Name, Symbols};
use crate::trace::encode::Layout;
use crate::trace::encode::limits::MAX_NAME_BYTES;
use crate::trace::proto::field::{
    address_symbols, frame, interned_data, interned_string, line, mapping, module_symbols,
    trace_packet,
};
use crate::trace::sink::Packets;

/// No longer path can be opened, and the linkers' build ids have at most 32 bytes.
const MAX_PATH_BYTES: usize = 4096;
const MAX_BUILD_ID_BYTES: usize = 256;
const UNDEFINED: Damage = Damage("it refers to a module that no earlier packet defined");

/// The modules that one sequence has interned since its last fresh start.
#[derive(Default)]
pub struct InternedModules {
    paths: FxHashMap<u64, Name>,
    build_ids: FxHashMap<u64, Box<[u8]>>,
    modules: FxHashMap<u64, Arc<Module>>,
}

impl InternedModules {
    /// Adds an entry of an `InternedData` if it is about a module, and returns what it costs.
    pub fn intern(&mut self, entry: WireField<'_>) -> Decoded<usize> {
        let string = || pick(entry.bytes, [interned_string::IID, interned_string::STR]);
        let size = match entry.number {
            interned_data::MAPPING_PATHS => {
                let [iid, path] = string()?;
                self.paths.insert(iid.value, name_cut_to(path.bytes, MAX_PATH_BYTES));
                path.bytes.len()
            }
            interned_data::BUILD_IDS => {
                let [iid, id] = string()?;
                self.build_ids.insert(iid.value, build_id(id.bytes));
                id.bytes.len()
            }
            interned_data::MAPPINGS => {
                let [iid, path, id] =
                    pick(entry.bytes, [mapping::IID, mapping::PATH_STRING_IDS, mapping::BUILD_ID])?;
                let path = self.paths.get(&path.value).ok_or(UNDEFINED)?.clone();
                let build_id = self.build_ids.get(&id.value).ok_or(UNDEFINED)?.clone();
                let [code_offset, load_bias] =
                    pick(entry.bytes, [mapping::EXACT_OFFSET, mapping::LOAD_BIAS])?
                        .map(|field| field.value);
                self.modules
                    .insert(iid.value, Arc::new(Module { path, build_id, code_offset, load_bias }));
                MAX_BUILD_ID_BYTES
            }
            _ => return Ok(0),
        };
        Ok(cost::TABLE_ENTRY + size)
    }

    /// Returns the address of an interned `Frame`, if it is a native one.
    pub fn address_of(&self, frame: &[u8]) -> Decoded<Option<CodeAddress>> {
        let [module, offset] = pick(frame, [frame::MAPPING_ID, frame::REL_PC])?;
        if !module.is_present() {
            return Ok(None);
        }
        let module = self.modules.get(&module.value).ok_or(UNDEFINED)?.clone();
        Ok(Some(CodeAddress { module, offset: offset.value }))
    }
}

/// Adds the names in a `ModuleSymbols` to `symbols`, unless no stack so far is in its module.
pub fn read_symbols(message: &[u8], symbols: &mut Symbols, budget: &mut MemoryBudget) -> Decoded {
    let [path, id] = pick(message, [module_symbols::PATH, module_symbols::BUILD_ID])?;
    let path = name_cut_to(path.bytes, MAX_PATH_BYTES);
    let Some(module) = symbols.module(path, build_id(id.bytes)).cloned() else { return Ok(()) };
    each(message, module_symbols::ADDRESS_SYMBOLS, |entry| {
        let mut frames = Vec::new();
        each(entry.bytes, address_symbols::LINES, |entry| {
            let numbers = [line::FUNCTION_NAME, line::SOURCE_FILE_NAME, line::LINE_NUMBER];
            let [function, file, line] = pick(entry.bytes, numbers)?;
            let [function, file] =
                [function, file].map(|text| name_cut_to(text.bytes, MAX_NAME_BYTES));
            budget.charge(2 * cost::TABLE_ENTRY + function.len() + file.len())?;
            // The last frame is the function that was not inlined, so it is always kept.
            frames.truncate(Symbols::MAX_FRAMES - 1);
            frames.push(Frame { file, function, line: line.value as u32 });
            Ok(())
        })?;
        let offset = pick(entry.bytes, [address_symbols::ADDRESS])?[0].value;
        symbols.set_frames(CodeAddress { module: module.clone(), offset }, frames);
        budget.charge(cost::TABLE_ENTRY)
    })
}

fn build_id(bytes: &[u8]) -> Box<[u8]> {
    bytes[..bytes.len().min(MAX_BUILD_ID_BYTES)].into()
}

/// Finds the native addresses in live recordings, and decodes nothing else.
#[derive(Default)]
pub struct AddressScanner {
    sequences: FxHashMap<u32, InternedModules>,
    has_gpu_layout: bool,
}

impl AddressScanner {
    /// Calls `found` with each address that `packets` define, up to the first that is damaged.
    pub fn scan(&mut self, packets: &[u8], mut found: impl FnMut(CodeAddress)) {
        // A damaged packet is reported when the trace is read.
        let _ = Packets(packets).try_for_each(|packet| self.scan_packet(packet, &mut found));
    }

    /// Returns a scanner that knows the same layout, and nothing that any sequence has interned.
    pub fn without_sequences(&self) -> Self {
        Self { has_gpu_layout: self.has_gpu_layout, ..Self::default() }
    }

    /// Returns the layout of the work in the packets so far.
    pub fn layout(&self) -> Layout {
        if self.has_gpu_layout { Layout::Gpu } else { Layout::TrackEvent }
    }

    fn scan_packet(&mut self, packet: &[u8], found: &mut impl FnMut(CodeAddress)) -> Decoded {
        let packet = Packet::parse(packet)?;
        self.has_gpu_layout |= packet.payload.0 == trace_packet::GPU_RENDER_STAGE_EVENT;
        if packet.starts_afresh {
            self.sequences.remove(&packet.sequence);
        }
        let mut unread = FieldReader(packet.interned);
        while let Some(entry) = unread.field()? {
            let modules = self.sequences.entry(packet.sequence).or_default();
            if entry.number != interned_data::FRAMES {
                modules.intern(entry)?;
            } else if let Some(address) = modules.address_of(entry.bytes)? {
                found(address);
            }
        }
        Ok(())
    }
}
