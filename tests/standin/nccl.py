"""A stand-in for NCCL's side on the host, after NCCL 2.28.9's source. Its ranks never meet.

SIM_NCCL_PLUGIN is the latest version of the profiler plugin that it knows: 4 in NCCL 2.27.
"""

import contextlib
import ctypes as c
import functools
import os
import threading

import cuda

NVTX = c.CDLL(str(cuda.BUILD / "libpayloads.so"))
VERSION = int(os.environ.get("SIM_NCCL_PLUGIN", 5))
u64, pointer, text = c.c_uint64, c.c_void_p, c.c_char_p
TYPE, TYPE_SIZE = b"ncclFloat32", 4

# nvtx.h and nvtx_payload_schemas.h.
ID, BYTES = ("NCCL communicator ID", u64), ("Message size [bytes]", u64)
REDUCTION, ROOT, PEER = [(it, c.c_int) for it in ["Reduction operation", "Root", "Peer rank"]]
PLACE = [(it, c.c_int) for it in ["No. of ranks", "Rank"]]
SCHEMAS = {
    "CommInitRankConfig": (11, [ID, *PLACE]),
    "CommInitAll": (1, [ID, ("No. of devices", c.c_int)]),
    "CommSplit": (13, [ID, ("Parent NCCL communicator ID", u64), *PLACE]),
    "CommDestroy": (2, [ID, *PLACE]),
    "AllGather": (4, [ID, BYTES]),
    "AllReduce": (5, [ID, BYTES, REDUCTION]),
    "Broadcast": (6, [ID, BYTES, ROOT]),
    "ReduceScatter": (7, [ID, BYTES, REDUCTION]),
    "Send": (9, [ID, BYTES, PEER]),
    "Recv": (10, [ID, BYTES, PEER]),
}
# nccl_profiler.h.
COLL, P2P, COLL_API, P2P_API = 1 << 1, 1 << 2, 1 << 9, 1 << 10
mask, events_sent, group = c.c_int(), [], threading.local()


def struct(*fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields)})


@functools.cache
def schema(function):
    number, fields = SCHEMAS[function]
    names = (text * len(fields))(*[name.encode() for name, _ in fields])
    sizes = (c.c_size_t * len(fields))(*[c.sizeof(kind) for _, kind in fields])
    NVTX.define_numbers(b"NCCL", u64((1 << 24) + number), names, sizes, c.c_size_t(len(fields)))
    return u64((1 << 24) + number), struct(*fields)


def payload(function, values):
    if not values:
        return u64(0), None, c.c_size_t(0)
    number, layout = schema(function)
    return number, c.byref(layout(*values)), c.c_size_t(c.sizeof(layout))


@contextlib.contextmanager
def api(function, *values, at_end=()):
    NVTX.push(b"NCCL", f"nccl{function}".encode(), *payload(function, values))
    yield
    NVTX.pop(b"NCCL", *payload(function, at_end))


@functools.cache
def plugin():
    """plugin/profiler.cc, ncclProfilerPluginLoad. Gives `init`, `startEvent` and `finalize`."""
    with contextlib.suppress(OSError):
        library = c.CDLL(os.environ.get("NCCL_PROFILER_PLUGIN") or "libnccl-profiler.so")
        table = (pointer * 6).in_dll(library, f"ncclProfiler_v{VERSION}")
        call = c.CFUNCTYPE(c.c_int)
        return call(table[1]), call(table[2]), call(table[5])


def tell(communicator, kind, *details):
    """profiler_v4.h and profiler_v5.h. The padding after version 4's type holds garbage."""
    if mask.value & kind and plugin() and (VERSION >= 5 or kind in (COLL, P2P)):
        union = struct(*[(f"field{index}", type(it)) for index, it in enumerate(details)])
        event = struct(("type", u64), ("parent", pointer), ("rank", c.c_int), ("union", union))
        event = event(
            kind | (0xABCD00 if VERSION == 4 else 0), None, communicator.rank, union(*details)
        )
        events_sent.append(kind)
        plugin()[1](communicator.context, c.byref(pointer()), c.byref(event))


class Communicator:
    def __init__(self, number, rank, size, blocking=True):
        self.number, self.rank, self.size, self.blocking = number, rank, size, blocking
        self.context = pointer()
        if plugin():
            head = (
                [u64(number), c.byref(mask), None]
                if VERSION >= 5
                else [c.byref(mask), None, u64(number)]
            )
            plugin()[0](c.byref(self.context), *head, 1, size, rank, None)

    def split(self, number, rank, size):
        with api("CommSplit", at_end=(number, self.number, self.size, self.rank)):
            return Communicator(number, rank, size)

    def destroy(self):
        with api("CommDestroy", self.number, self.size, self.rank):
            if plugin():
                plugin()[2](self.context)

    def call(self, function, count, *more, duration=10 * cuda.US):
        """collectives.cc, and enqueue.cc's taskAppend. An empty collective is discarded."""
        with api(function, self.number, count * TYPE_SIZE, *more), grouping():
            is_message = function in ("Send", "Recv")
            if count or is_message:
                details = text(function.encode()), c.c_size_t(count), text(TYPE)
                tell(self, P2P_API if is_message else COLL_API, *details)
                group.tasks.append((self, function, count, duration))

    def launch(self, tasks):
        """enqueue.cc: ncclLaunchKernel, and then hostStreamPlanTask."""
        duration = max(task[3] for task in tasks)
        cuda.launch("ncclDevKernel_Generic", api="cuLaunchKernelEx", stream=20, duration=duration)
        for _, function, count, _ in tasks:
            name, count, byte = text(function.encode()), c.c_size_t(count), c.c_uint8()
            if function in ("Send", "Recv"):
                tell(self, P2P, name, pointer(), text(TYPE), count)
            else:
                buffers, choice = [pointer(), pointer()], [text(b"RING"), text(b"LL128")]
                tell(
                    self,
                    COLL,
                    u64(),
                    name,
                    *buffers,
                    count,
                    c.c_int(),
                    text(TYPE),
                    byte,
                    byte,
                    *choice,
                )


def init_rank(number, rank, size, **options):
    with api("CommInitRankConfig", at_end=(number, size, rank)):
        return Communicator(number, rank, size, **options)


def init_all(number, size):
    with api("CommInitAll", at_end=(number, size)):
        return [Communicator(number, rank, size) for rank in range(size)]


@contextlib.contextmanager
def grouping():
    """group.cc, with the order of group.h's ncclGroupCommJoin."""
    if hasattr(group, "tasks"):
        yield
        return
    group.tasks = []
    yield
    tasks = vars(group).pop("tasks")
    for communicator in sorted({task[0]: 0 for task in tasks}, key=lambda it: it.number):
        launch = functools.partial(
            communicator.launch, [it for it in tasks if it[0] is communicator]
        )
        launch() if communicator.blocking else cuda.on_a_thread(launch).join()


@contextlib.contextmanager
def grouped():
    with contextlib.ExitStack() as end:
        with api("GroupStart"):
            launches = grouping()
            launches.__enter__()
        yield
        end.enter_context(api("GroupEnd"))
        launches.__exit__(None, None, None)
