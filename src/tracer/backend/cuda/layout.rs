//! The offsets of the fields in CUPTI's records.
//!
//! A sole client gets whole records. From CUDA 12.0 to 13.5 each of those has only grown at its
//! end, so one set of offsets holds for all these versions, and for the known prefix of a newer
//! record. A client that shares CUPTI gets only the fields that it chose, and CUPTI passes their
//! offsets with each buffer.

use RecordField::*;

use crate::tracer::backend::record::{Malformed, RecordBytes};

/// `CUpti_ActivityKind`.
pub mod kind {
    pub const COPY: u32 = 1;
    pub const FILL: u32 = 2;
    pub const DRIVER_CALL: u32 = 4;
    pub const RUNTIME_CALL: u32 = 5;
    pub const KERNEL: u32 = 10;
    pub const OVERHEAD: u32 = 17;
    pub const PEER_COPY: u32 = 22;
    pub const EVENT: u32 = 36;
    pub const SYNCHRONIZATION: u32 = 38;
    pub const MEMORY: u32 = 49;
    pub const WHOLE_GRAPH: u32 = 51;
    pub const COUNT: usize = 52;
}

/// The kinds of records that every session needs of the GPU's work.
pub const WORK_KINDS: [u32; 3] = [kind::KERNEL, kind::COPY, kind::FILL];

/// A field that we read. One name serves all the kinds of records that have such a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordField {
    /// The subtype of a copy, an overhead, a wait or a memory operation, or the id of a call's
    /// function.
    Subtype,
    Correlation,
    Start,
    End,
    Device,
    Context,
    Stream,
    Graph,
    Node,
    Channel,
    ChannelType,
    Symbol,
    GridX,
    GridY,
    GridZ,
    BlockX,
    BlockY,
    BlockZ,
    StaticShared,
    DynamicShared,
    SharedConfigured,
    Registers,
    Address,
    Bytes,
    FillValue,
    SourceMemory,
    /// The kind of memory that a copy or a fill writes to, or that is allocated.
    Memory,
    SourceDevice,
    DestinationDevice,
    EndDevice,
    EndContext,
    Thread,
    Status,
    Event,
}

const FIELDS: usize = Event as usize + 1;

/// Lists the fields that we read from records of `kind`. Each comes with the id by which it is
/// chosen, and with its offset in a whole record. Fields are chosen in this order, which leaves
/// little padding.
#[rustfmt::skip]
pub const fn fields_of(kind: u32) -> &'static [(RecordField, i32, u32)] {
    match kind {
        kind::KERNEL => &[
            (Graph, 33, 156), (Correlation, 22, 92), (Start, 7, 16), (End, 8, 24), (Node, 31, 144),
            (Symbol, 24, 104), (Device, 10, 40), (Context, 11, 44), (Stream, 12, 48),
            (Channel, 35, 168), (ChannelType, 36, 172), (GridX, 13, 52), (GridY, 14, 56),
            (GridZ, 15, 60), (BlockX, 16, 64), (BlockY, 17, 68), (BlockZ, 18, 72),
            (StaticShared, 19, 76), (DynamicShared, 20, 80), (SharedConfigured, 30, 140),
            (Registers, 4, 6),
        ],
        kind::COPY => &[
            (Graph, 13, 72), (Correlation, 11, 44), (Start, 6, 16), (End, 7, 24), (Node, 12, 64),
            (Bytes, 5, 8), (Device, 8, 32), (Context, 9, 36), (Stream, 10, 40), (Channel, 14, 76),
            (ChannelType, 15, 80), (Subtype, 1, 4), (SourceMemory, 2, 5), (Memory, 3, 6),
        ],
        kind::PEER_COPY => &[
            (Graph, 17, 80), (Correlation, 15, 60), (Start, 6, 16), (End, 7, 24), (Node, 16, 72),
            (Bytes, 5, 8), (Device, 8, 32), (Context, 9, 36), (Stream, 10, 40), (Channel, 18, 84),
            (ChannelType, 19, 88), (SourceDevice, 11, 44), (DestinationDevice, 13, 52),
            (Subtype, 1, 4), (SourceMemory, 2, 5), (Memory, 3, 6),
        ],
        kind::FILL => &[
            (Graph, 12, 72), (Correlation, 8, 44), (Start, 3, 16), (End, 4, 24), (Node, 11, 64),
            (Bytes, 2, 8), (Device, 5, 32), (Context, 6, 36), (Stream, 7, 40), (Channel, 13, 76),
            (ChannelType, 14, 80), (FillValue, 1, 4), (Memory, 10, 50),
        ],
        kind::WHOLE_GRAPH => &[
            (Graph, 5, 28), (Correlation, 1, 4), (Start, 2, 8), (End, 3, 16), (Device, 4, 24),
            (Context, 6, 32), (Stream, 7, 36), (EndDevice, 8, 48), (EndContext, 9, 52),
        ],
        kind::DRIVER_CALL | kind::RUNTIME_CALL => &[
            (Subtype, 1, 4), (Start, 2, 8), (End, 3, 16), (Thread, 5, 28), (Correlation, 6, 32),
            (Status, 7, 36),
        ],
        kind::OVERHEAD => &[(Subtype, 1, 4), (Start, 4, 24), (End, 5, 32)],
        kind::SYNCHRONIZATION => &[
            (Subtype, 1, 4), (Correlation, 4, 24), (Context, 5, 28), (Stream, 6, 32),
            (Event, 7, 36),
        ],
        // The last two fields exist from CUDA 12.8 on.
        kind::EVENT => &[
            (Stream, 3, 12), (Correlation, 1, 4), (Event, 4, 16), (Start, 6, 40), (Device, 5, 24),
        ],
        kind::MEMORY => &[
            (Subtype, 1, 4), (Bytes, 5, 24), (Start, 6, 32), (Memory, 2, 8), (Device, 8, 52),
            (Address, 4, 16), (Correlation, 3, 12),
        ],
        _ => &[],
    }
}

/// A field that a record lacks has this offset. It is beyond any buffer, so reading the field
/// fails.
const ABSENT: u32 = i32::MAX.cast_unsigned();

/// The offset of each field, in each kind of record.
pub struct Layouts([[u32; FIELDS]; kind::COUNT]);

pub static WHOLE_RECORDS: Layouts = {
    let mut layouts = Layouts::EMPTY;
    let mut kind = 0;
    while kind < kind::COUNT {
        let mut fields = fields_of(kind as u32);
        while let [(field, _, offset), rest @ ..] = fields {
            layouts.0[kind][*field as usize] = *offset;
            fields = rest;
        }
        kind += 1;
    }
    layouts
};

impl Layouts {
    pub const EMPTY: Self = Self([[ABSENT; FIELDS]; kind::COUNT]);

    /// Notes where CUPTI has put the field `id` of `kind`.
    pub fn place(&mut self, kind: u32, id: i32, offset: usize) {
        if let Some(&(field, ..)) = fields_of(kind).iter().find(|&&(_, known, _)| known == id) {
            self.0[kind as usize][field as usize] = offset.min(ABSENT as usize) as u32;
        }
    }

    /// Returns the kind of `record`, and a view of its fields.
    #[inline]
    pub fn open<'a>(&'a self, record: &'a [u8]) -> Result<(u32, RecordView<'a>), Malformed> {
        let record = RecordBytes(record);
        let kind = record.u32(0)?;
        Ok((kind, RecordView { record, offsets: self.0.get(kind as usize).ok_or(Malformed)? }))
    }
}

/// One record, whose fields can be read by name.
///
/// Some fields are wider when they are chosen than in a whole record. Reading the start of such a
/// field gives its low bits, which are all that the whole record has.
#[derive(Clone, Copy)]
pub struct RecordView<'a> {
    record: RecordBytes<'a>,
    offsets: &'a [u32; FIELDS],
}

impl RecordView<'_> {
    #[inline]
    fn offset(self, field: RecordField) -> usize {
        self.offsets[field as usize] as usize
    }

    #[inline]
    pub fn u8(self, field: RecordField) -> Result<u8, Malformed> {
        self.record.array(self.offset(field)).map(|[byte]| byte)
    }

    #[inline]
    pub fn u16(self, field: RecordField) -> Result<u16, Malformed> {
        self.record.u16(self.offset(field))
    }

    #[inline]
    pub fn u32(self, field: RecordField) -> Result<u32, Malformed> {
        self.record.u32(self.offset(field))
    }

    #[inline]
    pub fn u64(self, field: RecordField) -> Result<u64, Malformed> {
        self.record.u64(self.offset(field))
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::*;

    use super::*;

    /// Checks our offsets against the struct's members, which are listed in the order of
    /// [`fields_of`].
    macro_rules! assert_offsets {
        ($kind:ident, $record:ty: $($member:ident)*) => {
            let ours = Vec::from_iter(fields_of(kind::$kind).iter().map(|field| field.2 as usize));
            assert_eq!(ours, [$(offset_of!($record, $member)),*], stringify!($record));
        };
    }

    #[test]
    fn offsets_agree_with_the_bindings_of_cudarc() {
        assert_offsets!(KERNEL, CUpti_ActivityKernel9:
            graphId correlationId start end graphNodeId name deviceId contextId streamId channelID
            channelType gridX gridY gridZ blockX blockY blockZ staticSharedMemory
            dynamicSharedMemory sharedMemoryExecuted registersPerThread);
        assert_offsets!(COPY, CUpti_ActivityMemcpy5:
            graphId correlationId start end graphNodeId bytes deviceId contextId streamId channelID
            channelType copyKind srcKind dstKind);
        assert_offsets!(COPY, CUpti_ActivityMemcpy6:
            graphId correlationId start end graphNodeId bytes deviceId contextId streamId channelID
            channelType copyKind srcKind dstKind);
        assert_offsets!(PEER_COPY, CUpti_ActivityMemcpyPtoP4:
            graphId correlationId start end graphNodeId bytes deviceId contextId streamId channelID
            channelType srcDeviceId dstDeviceId copyKind srcKind dstKind);
        assert_offsets!(FILL, CUpti_ActivityMemset4:
            graphId correlationId start end graphNodeId bytes deviceId contextId streamId channelID
            channelType value memoryKind);
        assert_offsets!(WHOLE_GRAPH, CUpti_ActivityGraphTrace2:
            graphId correlationId start end deviceId contextId streamId endDeviceId endContextId);
        assert_offsets!(RUNTIME_CALL, CUpti_ActivityAPI:
            cbid start end threadId correlationId returnValue);
        assert_offsets!(OVERHEAD, CUpti_ActivityOverhead3: overheadKind start end);
        assert_offsets!(SYNCHRONIZATION, CUpti_ActivitySynchronization2:
            type_ correlationId contextId streamId cudaEventId);
        assert_offsets!(EVENT, CUpti_ActivityCudaEvent2:
            streamId correlationId eventId deviceTimestamp deviceId);
        assert_offsets!(MEMORY, CUpti_ActivityMemory4:
            memoryOperationType bytes timestamp memoryKind deviceId address correlationId);
    }
}
