"""Our subset of Perfetto's schema against upstream's, and our packets against its decoder."""

import zlib

from google.protobuf import descriptor_pb2
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_tools import protoc
from harness import DEPS, ROOT
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as upstream

# In no published schema yet. Tests on a trace processor of v55 or later depend on them all.
EXTENSIONS = {
    "InternedData.compute_kernels",
    "InternedData.compute_arg_names",
    "TrackEvent.gpu_correlation",
    "GpuCorrelation.render_stage_submission_event_ids",
    "GpuCorrelation.render_stage_wait_event_ids",
}


def compiled(folder, files, output):
    assert protoc.main(["protoc", f"-I{folder}", "--include_imports", f"-o{output}", *files]) == 0
    return descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file


def facts(scope, prefix=""):
    """Each field's number, type and form, and each enum value's number, by full name."""
    found = {}
    for enum in scope.enum_type:
        found |= {f"{prefix}{enum.name}.{value.name}": value.number for value in enum.value}
    for message in getattr(scope, "message_type", None) or getattr(scope, "nested_type", []):
        name = f"{prefix}{message.name}."
        found |= {
            name + f.name: (f.number, f.type, f.type_name, f.label, f.options.packed)
            for f in message.field
        }
        found |= facts(message, name)
    return found


def test_every_field_is_upstreams(tmp_path):
    theirs = {}
    for file in compiled(
        DEPS / "upstream",
        [f"protos/perfetto/ipc/{name}.proto" for name in ("wire_protocol", "producer_port")],
        tmp_path / "a",
    ):
        theirs |= facts(file)
    theirs |= facts(
        descriptor_pb2.FileDescriptorProto.FromString(upstream.DESCRIPTOR.serialized_pb)
    )
    ours = {}
    for file in compiled(ROOT / "protos", ["trace.proto", "ipc.proto"], tmp_path / "b"):
        ours |= facts(file)
    assert len(ours) > 150
    assert {name for name, fact in ours.items() if theirs.get(name) != fact} == EXTENSIONS


def packets(data):
    for packet in upstream.Trace.FromString(data).packet:
        yield from (
            packets(zlib.decompress(packet.compressed_packets))
            if packet.compressed_packets
            else [packet]
        )


def test_the_gpu_layout_decodes_with_upstreams_classes(lab):
    lab.layout = "gpu"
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
        ("a", "Compute queue 1", 5_000_000),
        ("b", "Compute queue 2", 10_000),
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
