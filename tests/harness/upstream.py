"""A trace as upstream's own decoder reads it, for what trace processor v52 does not know."""

import collections
import zlib

from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as upstream

Frame = collections.namedtuple("Frame", "file function line")
# `frames` are from the outermost.
Stacked = collections.namedtuple("Stacked", "name frames weight")
TABLES = [
    "event_categories",
    "event_names",
    "function_names",
    "source_paths",
    "frames",
    "callstacks",
]


def packets(data):
    for packet in upstream.Trace.FromString(data).packet:
        yield from (
            packets(zlib.decompress(packet.compressed_packets))
            if packet.compressed_packets
            else [packet]
        )


def stacks(path):
    """Every event that has a stack, but for the host's samples, in the order of the file."""
    sequences, found = {}, []
    for packet in packets(path.read_bytes()):
        if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
            sequences[packet.trusted_packet_sequence_id] = {name: {} for name in TABLES}
        tables, event = sequences.get(packet.trusted_packet_sequence_id), packet.track_event
        for name in TABLES if tables and packet.HasField("interned_data") else []:
            tables[name] |= {entry.iid: entry for entry in getattr(packet.interned_data, name)}
        if event.callstack_iid and "host_sample" not in categories(tables, event):
            frames = [
                frame(tables, iid) for iid in tables["callstacks"][event.callstack_iid].frame_ids
            ]
            name = tables["event_names"][event.name_iid].name
            found.append(Stacked(name, tuple(frames), event.callstack_weight))
    return found


def categories(tables, event):
    return [tables["event_categories"][iid].name for iid in event.category_iids]


def frame(tables, iid):
    entry = tables["frames"][iid]
    file = tables["source_paths"][entry.source_path_iid].str if entry.source_path_iid else b""
    function = tables["function_names"][entry.function_name_id].str
    return Frame(file.decode(), function.decode(), entry.line_number)
