"""Our packets against upstream's decoder."""

from google.protobuf.unknown_fields import UnknownFieldSet
from harness.upstream import packets, upstream


def test_the_gpu_layout_decodes_with_upstreams_classes(lab):
    lab.env["RANK"] = "0"
    lab.run(
        *lab.record_command("""
        init(); launch("a", stream=1, duration=5 * MS); record(5, stream=1)
        wait(2, 5); launch("b", stream=2); sync()""")
    )
    decoded = list(packets(lab.output.read_bytes()))
    specifications = {
        entry.iid: entry for packet in decoded for entry in packet.interned_data.gpu_specifications
    }
    a, b = (
        packet.gpu_render_stage_event
        for packet in decoded
        if packet.HasField("gpu_render_stage_event")
    )
    assert [
        (specifications[e.stage_iid].name, specifications[e.hw_queue_iid].name, e.duration)
        for e in (a, b)
    ] == [
        ("a", "Stream    1 (rank 0)", 5_000_000),
        ("b", "Stream    2 (rank 0)", 10_000),
    ]
    assert list(b.event_wait_ids) == [a.event_id]
    (gpus,) = {
        tuple(gpu.name for gpu in packet.gpu_info.gpus)
        for packet in decoded
        if packet.HasField("gpu_info")
    }
    assert gpus[a.gpu_id].startswith("Stand-in A")

    correlations = [
        f.data
        for packet in decoded
        for f in UnknownFieldSet(packet.track_event)
        if f.field_number == 3000
    ]
    ids = [
        (f.field_number, f.data)
        for data in correlations
        for f in UnknownFieldSet(upstream.Trace.FromString(data))
    ]
    assert ids == [(1, a.event_id), (1, b.event_id), (2, b.event_id)]
