//! Writes stacks as the interned call stacks that Perfetto shows and makes flame graphs of.

use std::cell::OnceCell;
use std::sync::Arc;

use prost::Message;
use rustc_hash::FxHashMap;

use super::intern::{Interner, StringTable};
use super::sequence::{Sequence, Stamp};
use super::wire::FieldWriter;
use crate::trace::activity::{ByAddress, Callsite, CodeAddress, Frame, Module, Nanos, Stack};
use crate::trace::proto::field::{
    callstack, frame, interned_data, interned_string, mapping, trace_packet, track_event,
};
use crate::trace::proto::field_descriptor_proto::Type;
use crate::trace::proto::{
    ExtensionDescriptor, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
};

/// Weights are rounded to this step, since exact ones would cost 1.5 more compressed bytes for each
/// kernel. What rounding leaves is carried to the stack's next weight, so that sums stay true.
const WEIGHT_STEP: Nanos = 1000;

/// The stacks and frames that were interned since the last fresh start.
#[derive(Default)]
pub struct Callstacks {
    /// Each stack's iid, and the time that its weights have yet to show plus half a step.
    stacks: FxHashMap<ByAddress<Callsite>, (u64, Nanos)>,
    /// Each frame's iid, by the iids of its function and its file, and by its line.
    frames: FxHashMap<(u64, Option<u64>, u32), u64>,
    /// Each native frame's iid, by the iid of its module and by its offset.
    native_frames: FxHashMap<(u64, u64), u64>,
    modules: FxHashMap<Arc<Module>, u64>,
    frame_iids: Vec<u64>,
    declaration: OnceCell<Vec<u8>>,
}

impl Callstacks {
    /// Declares the fields for stacks if this is the first stack since a fresh start, and so must
    /// be called before each packet with a stack. Perfetto reports fields that it does not know as
    /// errors, and it has known stacks only since v53 and weights since v58.
    #[inline]
    pub fn declare_fields(&self, sequence: &mut Sequence) {
        if self.stacks.is_empty() {
            let declaration = self.declaration.get_or_init(declaration);
            let field = trace_packet::EXTENSION_DESCRIPTOR;
            sequence.packet(Stamp::None, |packet, _| packet.bytes(field, declaration));
        }
    }

    /// Gives a `TrackEvent` its stack, and `gpu_time` as its weight in flame graphs.
    #[inline]
    pub fn write(
        &mut self,
        stack: &Stack,
        gpu_time: Nanos,
        event: &mut FieldWriter<'_>,
        interner: &mut Interner,
    ) {
        let key = ByAddress(stack.clone());
        let (iid, carried) = match self.stacks.get_mut(&key) {
            Some(known) => known,
            None => self.define(key, interner),
        };
        event.varint(track_event::CALLSTACK_IID, *iid);
        let due = gpu_time.saturating_add(*carried);
        *carried = due % WEIGHT_STEP;
        if due >= WEIGHT_STEP {
            event.fixed64(track_event::CALLSTACK_WEIGHT, ((due - *carried) as f64).to_bits());
        }
    }

    /// Returns the iid of `stack`, and interns the stack if it is new.
    pub fn iid(&mut self, stack: &Stack, interner: &mut Interner) -> u64 {
        let key = ByAddress(stack.clone());
        match self.stacks.get(&key) {
            Some(&(iid, _)) => iid,
            None => self.define(key, interner).0,
        }
    }

    pub fn has(&self, stack: &Stack) -> bool {
        self.stacks.contains_key(&ByAddress(stack.clone()))
    }

    pub fn clear(&mut self) {
        self.stacks.clear();
        self.frames.clear();
        self.native_frames.clear();
        self.modules.clear();
    }

    #[cold]
    fn define(&mut self, stack: ByAddress<Callsite>, interner: &mut Interner) -> &mut (u64, Nanos) {
        self.frame_iids.clear();
        for Callsite { frame, address, .. } in stack.0.callsites() {
            let iid = match address {
                Some(address) => self.native_frame_iid(frame, address, interner),
                None => self.frame_iid(frame, interner),
            };
            self.frame_iids.push(iid);
        }
        let iid = self.stacks.len() as u64 + 1;
        interner.define(interned_data::CALLSTACKS, |entry| {
            entry.varint(callstack::IID, iid);
            self.frame_iids.iter().rev().for_each(|&id| entry.varint(callstack::FRAME_IDS, id));
        });
        self.stacks.entry(stack).or_insert((iid, WEIGHT_STEP / 2))
    }

    fn frame_iid(&mut self, frame: &Frame, interner: &mut Interner) -> u64 {
        let function = interner.iid(StringTable::FunctionName, &frame.function);
        let file = if frame.file.is_empty() {
            None
        } else {
            Some(interner.iid(StringTable::SourcePath, &frame.file))
        };
        let next = self.next_frame_iid();
        *self.frames.entry((function, file, frame.line)).or_insert_with(|| {
            interner.define(interned_data::FRAMES, |entry| {
                entry.varint(frame::IID, next);
                entry.varint(frame::FUNCTION_NAME_ID, function);
                if let Some(file) = file {
                    entry.varint(frame::SOURCE_PATH_IID, file);
                    entry.varint(frame::LINE_NUMBER, frame.line.into());
                }
            });
            next
        })
    }

    /// Perfetto shows the frame's own name, which has its module and its offset, unless the trace
    /// ends with a better one.
    fn native_frame_iid(
        &mut self,
        frame: &Frame,
        address: &CodeAddress,
        interner: &mut Interner,
    ) -> u64 {
        let module = self.module_iid(&address.module, interner);
        let next = self.next_frame_iid();
        *self.native_frames.entry((module, address.offset)).or_insert_with(|| {
            let function = interner.iid(StringTable::FunctionName, &frame.function);
            interner.define(interned_data::FRAMES, |entry| {
                entry.varint(frame::IID, next);
                entry.varint(frame::FUNCTION_NAME_ID, function);
                entry.varint(frame::MAPPING_ID, module);
                entry.varint(frame::REL_PC, address.offset);
            });
            next
        })
    }

    fn next_frame_iid(&self) -> u64 {
        (self.frames.len() + self.native_frames.len()) as u64 + 1
    }

    /// A module's path and its build id get the same iid as the module, each in its own table.
    fn module_iid(&mut self, module: &Arc<Module>, interner: &mut Interner) -> u64 {
        let next = self.modules.len() as u64 + 1;
        *self.modules.entry(module.clone()).or_insert_with(|| {
            for (table, bytes) in [
                (interned_data::MAPPING_PATHS, module.path.as_bytes()),
                (interned_data::BUILD_IDS, &module.build_id),
            ] {
                interner.define(table, |entry| {
                    entry.varint(interned_string::IID, next);
                    entry.bytes(interned_string::STR, bytes);
                });
            }
            interner.define(interned_data::MAPPINGS, |entry| {
                entry.varint(mapping::IID, next);
                entry.varint(mapping::BUILD_ID, next);
                entry.varint(mapping::PATH_STRING_IDS, next);
                entry.varint(mapping::EXACT_OFFSET, module.code_offset);
                entry.varint(mapping::LOAD_BIAS, module.load_bias);
            });
            next
        })
    }
}

fn declaration() -> Vec<u8> {
    let field = |name: &str, number: u32, kind: Type| FieldDescriptorProto {
        name: Some(name.to_owned()),
        extendee: Some(".perfetto.protos.TrackEvent".to_owned()),
        number: Some(number.cast_signed()),
        r#type: Some(kind.into()),
    };
    let file = FileDescriptorProto {
        name: Some("gpufetto.proto".to_owned()),
        package: Some("perfetto.protos".to_owned()),
        extension: vec![
            field("callstack_iid", track_event::CALLSTACK_IID, Type::Uint64),
            field("callstack_weight", track_event::CALLSTACK_WEIGHT, Type::Double),
        ],
    };
    ExtensionDescriptor { extension_set: Some(FileDescriptorSet { file: vec![file] }) }
        .encode_to_vec()
}
