"""Checks the fields that are too new for tests/schema.rs against PyPI's copy of the schema."""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from harness import ROOT
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as upstream

# No published schema has these yet. The tests on a trace processor of v55 or later need them all.
EXTENSIONS = {
    "InternedData.compute_kernels",
    "InternedData.compute_arg_names",
    "TrackEvent.gpu_correlation",
    "GpuCorrelation.render_stage_submission_event_ids",
    "GpuCorrelation.render_stage_wait_event_ids",
}


def declarations(messages, enums, prefix=""):
    """Yields the lines that tests/schema.rs would make of these messages and enums."""
    for enum in enums:
        yield from (f"{prefix}{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        scope = f"{prefix}{message.name}."
        for field in message.field:
            label = FieldDescriptorProto.Label.Name(field.label).removeprefix("LABEL_").lower()
            form = "packed" if field.options.packed else label
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.type_name.removeprefix(".perfetto.protos.") or scalar
            yield f"{scope}{field.name} = {field.number} {form} {kind}"
        yield from declarations(message.nested_type, message.enum_type, scope)


def test_every_newer_field_is_upstreams():
    schema = FileDescriptorProto.FromString(upstream.DESCRIPTOR.serialized_pb)
    theirs = set(declarations(schema.message_type, schema.enum_type))
    lines = (ROOT / "tests/data/newer_fields.txt").read_text().splitlines()
    ours = {line for line in lines if not line.startswith("#")}
    assert {line.split()[0] for line in ours - theirs} == EXTENSIONS


def test_upstream_does_not_use_the_number_of_our_own_fields():
    schema = FileDescriptorProto.FromString(upstream.DESCRIPTOR.serialized_pb)
    theirs = list(declarations(schema.message_type, schema.enum_type))
    extended = ("TrackDescriptor.", "InternedGpuRenderStage", "GpuCounterDescriptor.", "GpuInfo.")
    for message in (*extended, "TracePacket."):
        fields = [line for line in theirs if line.startswith(message)]
        assert fields and not any(f" = {n} " in line for line in fields for n in range(2044, 2048))
