"""Our subset of Perfetto's schema against upstream's."""

from google.protobuf import descriptor_pb2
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
