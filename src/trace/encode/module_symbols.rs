//! Writes the names of native addresses as the `ModuleSymbols` packets that end a trace.

use super::Layout;
use super::limits::cut_to;
use super::wire::FieldWriter;
use crate::trace::activity::{Frame, Symbols};
use crate::trace::proto::field::{address_symbols, line, module_symbols, trace, trace_packet};

/// These two keep a packet well within the size that the decoder reads.
const ADDRESSES_PER_PACKET: usize = 64;
const MAX_TEXT_BYTES: usize = 4 << 10;

/// Calls `write` with each packet, framed as in a trace file. Perfetto reports an error for an
/// address that no stack of the trace has, so `symbols` must have no others.
///
/// Before v53 it knows none of our stacks. The `track-event` layout is for such versions too, so
/// its names go in a field that only we read.
pub fn encode_symbols(symbols: &Symbols, layout: Layout, mut write: impl FnMut(&[u8])) {
    let field = match layout {
        Layout::Gpu => trace_packet::MODULE_SYMBOLS,
        Layout::TrackEvent => trace_packet::GPUFETTO_MODULE_SYMBOLS,
    };
    for (module, offsets) in symbols.modules() {
        let named = Vec::from_iter(offsets.iter().filter(|(_, frames)| !frames.is_empty()));
        for addresses in named.chunks(ADDRESSES_PER_PACKET) {
            let mut packet = Vec::new();
            FieldWriter(&mut packet).nested(trace::PACKET, |packet| {
                packet.nested(field, |fields| {
                    fields.text(module_symbols::PATH, &module.path);
                    fields.bytes(module_symbols::BUILD_ID, &module.build_id);
                    for &(&offset, frames) in addresses {
                        fields.nested(module_symbols::ADDRESS_SYMBOLS, |fields| {
                            fields.varint(address_symbols::ADDRESS, offset);
                            frames.iter().for_each(|frame| write_line(frame, fields));
                        });
                    }
                });
            });
            write(&packet);
        }
    }
}

fn write_line(frame: &Frame, address: &mut FieldWriter<'_>) {
    address.nested(address_symbols::LINES, |fields| {
        fields.text(line::FUNCTION_NAME, cut_to(&frame.function, MAX_TEXT_BYTES));
        if frame.line > 0 {
            fields.text(line::SOURCE_FILE_NAME, cut_to(&frame.file, MAX_TEXT_BYTES));
            fields.varint(line::LINE_NUMBER, frame.line.into());
        }
    });
}
