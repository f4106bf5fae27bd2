//! Where the fields of CUPTI's records are.
//!
//! From CUDA 12.0 to 13.5 each record has only grown at its end, so these
//! offsets hold for all of them, and are the known prefix of a newer one. The
//! fields that came later say from which version on they may be read.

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
}

/// The fields that kernels, copies and fills all have.
pub struct WorkLayout {
    /// The start, then the end.
    pub time: usize,
    /// The device, then the context, then the stream.
    pub place: usize,
    pub correlation: usize,
    pub graph_node: usize,
    pub graph: usize,
    /// The channel's id, then its type.
    pub channel: usize,
}

pub const KERNEL: WorkLayout =
    WorkLayout { time: 16, place: 40, correlation: 92, graph_node: 144, graph: 156, channel: 168 };
pub const TRANSFER: WorkLayout =
    WorkLayout { time: 16, place: 32, correlation: 44, graph_node: 64, graph: 72, channel: 76 };
pub const PEER_COPY: WorkLayout =
    WorkLayout { time: 16, place: 32, correlation: 60, graph_node: 72, graph: 80, channel: 84 };

pub mod kernel {
    pub const REGISTERS: usize = 6;
    pub const GRID: usize = 52;
    pub const BLOCK: usize = 64;
    pub const STATIC_SHARED: usize = 76;
    pub const DYNAMIC_SHARED: usize = 80;
    pub const NAME: usize = 104;
    pub const SHARED_CONFIGURED: usize = 140;
}

pub mod transfer {
    /// Of a copy: its kind, its source's kind of memory, and its destination's.
    pub const KINDS: usize = 4;
    pub const FILL_VALUE: usize = 4;
    pub const BYTES: usize = 8;
    pub const SOURCE_DEVICE: usize = 44;
    pub const FILL_MEMORY: usize = 50;
    pub const DESTINATION_DEVICE: usize = 52;
}

pub mod call {
    pub const ID: usize = 4;
    pub const TIME: usize = 8;
    pub const THREAD: usize = 28;
    pub const CORRELATION: usize = 32;
    pub const STATUS: usize = 36;
}

pub mod overhead {
    pub const KIND: usize = 4;
    pub const TIME: usize = 24;
}

pub mod synchronization {
    pub const TYPE: usize = 4;
    pub const CORRELATION: usize = 24;
    pub const CONTEXT: usize = 28;
    pub const STREAM: usize = 32;
    pub const EVENT: usize = 36;
}

pub mod event {
    pub const CORRELATION: usize = 4;
    pub const STREAM: usize = 12;
    pub const ID: usize = 16;
    /// Since CUDA 12.8.
    pub const DEVICE: usize = 24;
    /// Since CUDA 12.8.
    pub const DEVICE_TIME: usize = 40;
}

pub mod memory {
    pub const OPERATION: usize = 4;
    pub const KIND: usize = 8;
    pub const BYTES: usize = 24;
    pub const TIME: usize = 32;
    pub const DEVICE: usize = 52;
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cupti::sys::*;

    use super::*;

    macro_rules! assert_offsets {
        ($record:ty { $($field:ident: $ours:expr),* }) => {
            $(assert_eq!(offset_of!($record, $field), $ours, stringify!($record.$field));)*
        };
    }

    macro_rules! assert_work {
        ($record:ty, $layout:ident) => {
            assert_offsets!($record {
                start: $layout.time,
                end: $layout.time + 8,
                deviceId: $layout.place,
                contextId: $layout.place + 4,
                streamId: $layout.place + 8,
                correlationId: $layout.correlation,
                graphNodeId: $layout.graph_node,
                graphId: $layout.graph,
                channelID: $layout.channel,
                channelType: $layout.channel + 4
            });
        };
    }

    #[test]
    fn offsets_agree_with_the_bindings_of_cudarc() {
        assert_work!(CUpti_ActivityKernel9, KERNEL);
        assert_work!(CUpti_ActivityMemcpy5, TRANSFER);
        assert_work!(CUpti_ActivityMemcpy6, TRANSFER);
        assert_work!(CUpti_ActivityMemset4, TRANSFER);
        assert_work!(CUpti_ActivityMemcpyPtoP4, PEER_COPY);
        assert_offsets!(CUpti_ActivityKernel9 {
            registersPerThread: kernel::REGISTERS,
            gridX: kernel::GRID,
            blockX: kernel::BLOCK,
            staticSharedMemory: kernel::STATIC_SHARED,
            dynamicSharedMemory: kernel::DYNAMIC_SHARED,
            name: kernel::NAME,
            sharedMemoryExecuted: kernel::SHARED_CONFIGURED
        });
        assert_offsets!(CUpti_ActivityMemcpyPtoP4 {
            copyKind: transfer::KINDS,
            dstKind: transfer::KINDS + 2,
            bytes: transfer::BYTES,
            srcDeviceId: transfer::SOURCE_DEVICE,
            dstDeviceId: transfer::DESTINATION_DEVICE
        });
        assert_offsets!(CUpti_ActivityMemset4 {
            value: transfer::FILL_VALUE,
            bytes: transfer::BYTES,
            memoryKind: transfer::FILL_MEMORY
        });
        assert_offsets!(CUpti_ActivityAPI {
            cbid: call::ID,
            start: call::TIME,
            threadId: call::THREAD,
            correlationId: call::CORRELATION,
            returnValue: call::STATUS
        });
        assert_offsets!(CUpti_ActivityOverhead3 {
            overheadKind: overhead::KIND,
            start: overhead::TIME
        });
        assert_offsets!(CUpti_ActivitySynchronization2 {
            type_: synchronization::TYPE,
            correlationId: synchronization::CORRELATION,
            contextId: synchronization::CONTEXT,
            streamId: synchronization::STREAM,
            cudaEventId: synchronization::EVENT
        });
        assert_offsets!(CUpti_ActivityCudaEvent2 {
            correlationId: event::CORRELATION,
            streamId: event::STREAM,
            eventId: event::ID,
            deviceId: event::DEVICE,
            deviceTimestamp: event::DEVICE_TIME
        });
        assert_offsets!(CUpti_ActivityMemory4 {
            memoryOperationType: memory::OPERATION,
            memoryKind: memory::KIND,
            bytes: memory::BYTES,
            timestamp: memory::TIME,
            deviceId: memory::DEVICE
        });
    }
}
