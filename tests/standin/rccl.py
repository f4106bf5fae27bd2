"""The program's side of the stand-in for RCCL, with the arguments of the SDK's rccl/api_args.h."""

import ctypes as c

import hip

LIBRARY = c.CDLL(str(hip.FOLDER / "librccl.so.1"))
KINDS = {"p": c.c_void_p, "n": c.c_size_t, "i": c.c_int, "u": c.c_char * 128}
# Pointers, counts, integers and the unique id.
SIGNATURES = {
    "AllGather": "ppnipp",
    "AllReduce": "ppniipp",
    "AllToAll": "ppnipp",
    "AllToAllv": "ppppppipp",
    "Reduce": "ppniiipp",
    "Send": "pniipp",
    "Recv": "pniipp",
    "GroupStart": "",
    "GroupEnd": "",
    "CommInitRankConfig": "piuip",
    "CommInitAll": "pip",
    "CommSplit": "piipp",
}
kept = []


def call(function, *arguments, body=lambda: None):
    fields = [(f"field{index}", KINDS[it]) for index, it in enumerate(SIGNATURES[function])]
    packed = type("Arguments", (c.Structure,), {"_fields_": fields})(*arguments)
    run = c.CFUNCTYPE(c.c_int)(lambda: body() or 0)
    LIBRARY.sim_rccl(f"nccl{function}".encode(), c.byref(packed), c.c_size_t(c.sizeof(packed)), run)


def launch():
    hip.launch(0x1000)


def communicator(rank, size):
    """Its address, and that of a pointer to it."""
    kept.append((c.c_int * 2)(rank, size))
    kept.append(c.c_void_p(c.addressof(kept[-1])))
    return kept[-1].value, c.addressof(kept[-1])


def init_rank(unique_id, rank, size):
    made, place = communicator(rank, size)
    call("CommInitRankConfig", place, size, unique_id, rank, None)
    return made


def split(parent, color, rank, size):
    made, place = communicator(rank, size)
    call("CommSplit", parent, color, 0, place, None)
    return made


def init_all(size):
    made = [communicator(rank, size)[0] for rank in range(size)]
    kept.append((c.c_void_p * size)(*made))
    call("CommInitAll", c.addressof(kept[-1]), size, None)
    return made
