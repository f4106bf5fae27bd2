"""A stand-in for NCCL's side on the host, after the source of 2.25 to 2.30. Its ranks never meet.

SIM_NCCL is the release that it follows, such as 2.27. Each rank launches on its own GPU, in the
stream whose number is 20 plus that GPU's ordinal.
"""

import collections
import contextlib
import ctypes as c
import functools
import itertools
import os
import threading

import cuda

NVTX = c.CDLL(str(cuda.BUILD / "libpayloads.so"))
RELEASE = tuple(map(int, os.environ.get("SIM_NCCL", "2.30").split(".")))
# This is the version of the profiler plugin. Releases before 2.27 know only older ones.
VERSION = 5 if RELEASE >= (2, 28) else 4 if RELEASE == (2, 27) else None
u64, pointer, text = c.c_uint64, c.c_void_p, c.c_char_p
TYPE, TYPE_SIZE = b"ncclFloat32", 4

# nvtx.h and nvtx_payload_schemas.h.
ID, BYTES = ("NCCL communicator ID", u64), ("Message size [bytes]", u64)
REDUCTION, ROOT, PEER = [(it, c.c_int) for it in ["Reduction operation", "Root", "Peer rank"]]
PLACE = [(it, c.c_int) for it in ["No. of ranks", "Rank", "CUDA device"]]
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
    "AlltoAll": (16, [ID, BYTES]),
}
# nccl_profiler.h.
GROUP, COLL, P2P, COLL_API, P2P_API = 1 << 0, 1 << 1, 1 << 2, 1 << 9, 1 << 10
mask, events_sent, group = c.c_int(), [], threading.local()
MESSAGES = ("Send", "Recv")
# A task runs for `duration`. On the copy engines, it first waits for its peers for `wait`.
Task = collections.namedtuple("Task", "function count peer duration wait")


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
    with contextlib.suppress(OSError, ValueError):
        library = c.CDLL(os.environ.get("NCCL_PROFILER_PLUGIN") or "libnccl-profiler.so")
        table = (pointer * 6).in_dll(library, f"ncclProfiler_v{VERSION}")
        call = c.CFUNCTYPE(c.c_int)
        return call(table[1]), call(table[2]), call(table[5])


def tell(communicator, kind, *details):
    """profiler_v4.h and profiler_v5.h. Returns the handle that the plugin gave the event.

    The padding after version 4's type holds garbage.
    """
    is_wanted = mask.value & (COLL | P2P if kind == GROUP else kind)
    if is_wanted and plugin() and (VERSION >= 5 or kind in (GROUP, COLL, P2P)):
        union = struct(*[(f"field{index}", type(it)) for index, it in enumerate(details)])
        event = struct(("type", u64), ("parent", pointer), ("rank", c.c_int), ("union", union))
        event = event(
            kind | (0xABCD00 if VERSION == 4 else 0), None, communicator.rank, union(*details)
        )
        events_sent.append(kind)
        handle = pointer()
        plugin()[1](communicator.context, c.byref(handle), c.byref(event))
        return handle.value


class Communicator:
    """One rank of a communicator.

    `tasks_per_kernel` stands for enqueue.cc's ncclKernelPlanBudget. `zero_cta` stands for
    NCCL_CTA_POLICY_ZERO, with buffers that lie in symmetric windows.
    """

    def __init__(
        self, number, rank, size, device=0, blocking=True, tasks_per_kernel=1000, zero_cta=False
    ):
        self.number, self.rank, self.size, self.blocking = number, rank, size, blocking
        self.device, self.stream = device, 20 + device
        self.tasks_per_kernel, self.zero_cta = tasks_per_kernel, zero_cta
        self.context = pointer()
        if plugin():
            head = (
                [u64(number), c.byref(mask), None]
                if VERSION >= 5
                else [c.byref(mask), None, u64(number)]
            )
            plugin()[0](c.byref(self.context), *head, 1, size, rank, None)

    def split(self, number, rank, size):
        with api("CommSplit", at_end=(number, self.number, self.size, self.rank, self.device)):
            return Communicator(number, rank, size, self.device)

    def destroy(self):
        with api("CommDestroy", self.number, self.size, self.rank, self.device):
            if plugin():
                plugin()[2](self.context)

    def call(self, function, count, *more, duration=10 * cuda.US, wait=0):
        """collectives.cc, and enqueue.cc's taskAppend."""
        task = Task(function, count, more[0] if function in MESSAGES else None, duration, wait)
        details = text(function.encode()), c.c_size_t(count), text(TYPE)
        with api(function, self.number, count * TYPE_SIZE, *more), grouping():
            if function in MESSAGES:
                tell(self, P2P_API, *details)
                self.join().append(task)
            elif count == 0:
                return
            elif self.size == 1:
                # device/onerank.cu's ncclLaunchOneRank copies at once, even inside a group.
                self.copy(count * TYPE_SIZE, duration)
            elif self.uses_copy_engines(task):
                # ceCollTaskAppend has told the plugin of the call since 2.29.
                if RELEASE >= (2, 29):
                    tell(self, COLL_API, *details)
                self.join().append(task)
            elif function == "AlltoAll":
                for peer, direction in itertools.product(range(self.size), MESSAGES):
                    tell(self, P2P_API, text(direction.encode()), *details[1:])
                    self.join().append(task._replace(function=direction, peer=peer))
            else:
                tell(self, COLL_API, *details)
                self.join().append(task)

    def uses_copy_engines(self, task):
        """ce_coll.cc, ncclCeImplemented."""
        return self.zero_cta and task.function in ("AllGather", "AlltoAll")

    def join(self):
        """include/group.h, ncclGroupCommJoin. Returns the rank's tasks in the thread's group.

        A rank goes in front of its siblings. The first of a communicator goes to the end of the
        list in 2.25, and to the place of its hash in later releases.
        """
        if self not in group.tasks:
            numbers = [it.number for it in group.ranks]
            if self.number in numbers:
                place = numbers.index(self.number)
            else:
                place = sum(RELEASE < (2, 26) or it < self.number for it in numbers)
            group.ranks.insert(place, self)
        return group.tasks.setdefault(self, [])

    def plans(self, tasks):
        """enqueue.cc, ncclLaunchPrepare. Returns a function that launches each plan.

        Each task for the copy engines has a plan of its own, and those come first. Kernels take the
        collectives before the messages.
        """
        copied = [it for it in tasks if self.uses_copy_engines(it)]
        rest = [it for it in tasks if not self.uses_copy_engines(it)]
        rest.sort(key=lambda it: it.function in MESSAGES)
        budget = self.tasks_per_kernel
        return [functools.partial(self.launch_copies, it) for it in copied] + [
            functools.partial(self.launch_kernel, rest[first : first + budget])
            for first in range(0, len(rest), budget)
        ]

    def launch_kernel(self, tasks):
        """enqueue.cc: ncclLaunchKernel, and then hostStreamPlanTask."""
        details = {"device": self.device, "stream": self.stream}
        duration = max(task.duration for task in tasks)
        cuda.launch("ncclDevKernel_Generic", api="cuLaunchKernelEx", duration=duration, **details)
        # In 2.27, ncclProfilerStartTaskEvents says nothing unless the plan's event has a handle.
        if not tell(self, GROUP) and VERSION == 4:
            return
        for function, count, peer, *_ in tasks:
            name, kind = text(function.encode()), text(TYPE)
            if function in MESSAGES:
                tell(self, P2P, name, pointer(), kind, c.c_size_t(count), c.c_int(peer))
                continue
            # collTaskAppend turns these two into operations on bytes.
            if function in ("AllGather", "Broadcast"):
                count, kind = count * TYPE_SIZE, text(b"ncclInt8")
            data = pointer(), pointer(), c.c_size_t(count), c.c_int(), kind
            choice = c.c_uint8(), c.c_uint8(), text(b"RING"), text(b"LL128")
            tell(self, COLL, u64(), name, *data, *choice)

    def launch_copies(self, task):
        """ce_coll.cc: ncclCeAllGather or ncclCeAlltoAll, with ncclCeLaunchBatchOps."""
        self.synchronize_with_peers(task.wait)
        size, duration = task.count * TYPE_SIZE, task.duration // self.size
        if cuda.is_capturing[self.stream]:
            for _ in range(self.size):
                self.copy(size, duration)
        else:
            copies = [self.copy_work(size, duration) for _ in range(self.size)]
            for later in copies[1:]:
                later.follows_previous = 1
            cuda.call("cudaMemcpyBatchAsync_v13000", works=copies)
        self.synchronize_with_peers(task.wait)

    def synchronize_with_peers(self, wait):
        """ce_coll.cc: ncclMemOpSync, with ncclPrepUCSync. The wait itself has no record.

        2.28 writes its flags in the batch of memory operations. Later releases copy them.
        """
        if RELEASE >= (2, 29):
            for _ in range(self.size - 1):
                self.copy(4, cuda.US)
        node = next(cuda.nodes) if cuda.is_capturing[self.stream] else 0
        cuda.call("cuStreamBatchMemOp_v2", parameters=(self.stream << 8, self.size - 1), node=node)
        cuda.free_at[self.stream] = max(cuda.free_at[self.stream], cuda.now()) + wait

    def copy_work(self, size, duration):
        details = {"device": self.device, "stream": self.stream, "duration": duration}
        return cuda.work(kind=cuda.PEER_COPY, bytes=size, **details)

    def copy(self, size, duration):
        addresses = (cuda.address_on(self.device + 1), cuda.address_on(self.device))
        if cuda.is_capturing[self.stream]:
            cuda.call("cudaMemcpyAsync_v3020", node=next(cuda.nodes), parameters=addresses)
        else:
            works = [self.copy_work(size, duration)]
            cuda.call("cudaMemcpyAsync_v3020", works=works, parameters=addresses)


def init_rank(number, rank, size, device=0, **options):
    """init.cc. Inside a group, the call returns before the communicator has its hash."""
    known_number = 0 if hasattr(group, "tasks") else number
    with api("CommInitRankConfig", at_end=(known_number, size, rank, device)):
        return Communicator(number, rank, size, device, **options)


def init_all(number, size, devices=None, **options):
    """init.cc, ncclCommInitAll. Rank n gets the GPU `devices[n]`, which by default is GPU n."""
    with api("CommInitAll", at_end=(number, size)):
        places = enumerate(devices or range(size))
        return [Communicator(number, rank, size, device, **options) for rank, device in places]


def do_launches(ranks, tasks):
    """group.cc, doLaunches. The ranks of a communicator take turns, with one plan in each turn."""
    for _, siblings in itertools.groupby(ranks, key=lambda it: it.number):
        for turn in itertools.zip_longest(*[it.plans(tasks[it]) for it in siblings]):
            for launch in filter(None, turn):
                launch()


@contextlib.contextmanager
def grouping():
    """group.cc, ncclGroupEndInternal. A group that does not block gets a thread of its own."""
    if hasattr(group, "tasks"):
        yield
        return
    group.ranks, group.tasks = [], {}
    yield
    launch = functools.partial(do_launches, group.ranks, vars(group).pop("tasks"))
    launch() if all(it.blocking for it in group.ranks) else cuda.on_a_thread(launch).join()


@contextlib.contextmanager
def grouped():
    with contextlib.ExitStack() as end:
        with api("GroupStart"):
            launches = grouping()
            launches.__enter__()
        yield
        end.enter_context(api("GroupEnd"))
        launches.__exit__(None, None, None)
