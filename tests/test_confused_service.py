"""A peer that breaks the protocol, which the real `traced` cannot be made to do.

It only provokes faults. All that is meant to work is tested against the real service.
"""

import fcntl
import os
import socket
import struct

import pytest

METHODS = """InitializeConnection GetAsyncCommand RegisterDataSource Sync RegisterTraceWriter
    CommitData NotifyDataSourceStarted"""
# The third request, after the bind and the first call.
COMMANDS = 3


def field(number, value):
    if isinstance(value, int):
        return bytes([number << 3, value])
    size = len(value)
    return (
        bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + value
    )


def frame(request, number, message):
    payload = field(2, request) + field(number, message)
    return struct.pack("<I", len(payload)) + payload


def command(number, message):
    return frame(COMMANDS, 6, field(1, 1) + field(3, field(number, message)))


def share(peer, size, page_kb=4, content=b"", sealed=True):
    memory = os.memfd_create("confused", os.MFD_ALLOW_SEALING)
    os.write(memory, content)
    os.ftruncate(memory, size)
    if sealed:
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    socket.send_fds(peer, [command(3, field(1, page_kb))], [memory])
    os.close(memory)


START = command(1, field(1, 1))
FAULTS = {
    "over the limit": lambda peer: peer.sendall(struct.pack("<I", 1 << 30)),
    "failed to decode": lambda peer: peer.sendall(struct.pack("<I", 4) + b"\xff" * 4),
    "4097 bytes of shared memory": lambda peer: share(peer, 4097),
    "in pages of 3 KiB": lambda peer: share(peer, 3072, page_kb=3),
    "not sealed": lambda peer: share(peer, 8192, sealed=False),
    "no shared memory came": lambda peer: peer.sendall(command(3, field(1, 4))),
    "before shared memory came": lambda peer: peer.sendall(START),
    "is damaged": lambda peer: (share(peer, 8192, content=b"\xee" * 8192), peer.sendall(START)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_connection_and_nothing_more(lab, fault):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(lab.env["PERFETTO_PRODUCER_SOCK_NAME"])
        listener.listen()
        # Damage to shared memory shows only once there is something to write.
        source = "init(); keep(lambda: nvtx().mark(b'tick'), lambda: time.sleep(0.01))"
        program = lab.dormant(source, under=lab.record_command([]))
        peer, _ = listener.accept()
        methods = (
            field(3, field(1, id) + field(2, name.encode()))
            for id, name in enumerate(METHODS.split(), 1)
        )
        peer.sendall(frame(1, 4, field(1, 1) + field(2, 1) + b"".join(methods)))
        FAULTS[fault](peer)
        while peer.recv(4096):
            pass
        # It comes back for another try.
        listener.accept()[0].close()
    program.do("launch(), sync()")
    assert fault in program.finish().stderr
    assert lab.load().count("launch_id IS NOT NULL") == 1
