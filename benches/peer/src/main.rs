//! Writes a kernel's packet to `traced` with Google's SDK, as `benches/pipeline` does with ours.

use std::time::Duration;

use perfetto_sdk::data_source::{
    DataSource, DataSourceArgsBuilder, DataSourceBufferExhaustedPolicy, TraceContext,
};
use perfetto_sdk::producer::{Backends, Producer, ProducerInitArgsBuilder};
use perfetto_sdk::protos::trace::trace_packet::TracePacket;

fn write_kernel(packet: &mut TracePacket, number: u64) {
    const GPU_RENDER_STAGE_EVENT: u32 = 53;
    // Context, GPU, queue, stage, kernel, id and duration, as in protos/trace.proto.
    let fields = [(5, 4), (11, 0), (13, 1), (14, 2), (19, 1), (1, 1 << 60 | number), (2, 3000)];
    packet.set_timestamp(5000).set_sequence_flags(2);
    packet.msg.append_nested(GPU_RENDER_STAGE_EVENT, |event| {
        for (field, value) in fields {
            event.append_type0_field(field, value);
        }
    });
}

fn main() {
    divan::main();
}

#[divan::bench(sample_size = 10_000, sample_count = 200)]
fn packet_with_perfetto_sdk(bencher: divan::Bencher) {
    let producer = ProducerInitArgsBuilder::new().backends(Backends::SYSTEM);
    Producer::init(producer.shmem_size_hint_kb(8 << 10).build());
    let wait_for_room = DataSourceBufferExhaustedPolicy::StallAndAbort;
    let mut source = DataSource::new();
    let arguments = DataSourceArgsBuilder::new().buffer_exhausted_policy(wait_for_room).build();
    source.register("peer", arguments).expect("the name is new");
    while !source.is_enabled() {
        std::thread::sleep(Duration::from_millis(10));
    }

    let mut number = 0;
    bencher.bench_local(|| {
        number += 1;
        source.trace(|context: &mut TraceContext| {
            context.add_packet(|packet| write_kernel(packet, number));
        });
    });
}
