"""The CUDA program's side of the stand-ins: calls, and the streams' clocks."""

import collections
import contextlib
import ctypes as c
import functools
import itertools
import json
import mmap
import os
import pathlib
import random
import struct
import threading
import time

BUILD = pathlib.Path(os.environ["SIM_BUILD"])
KERNEL, COPY, FILL, PEER_COPY = 10, 1, 2, 22
US, MS = 1_000, 1_000_000
u32, u64 = c.c_uint32, c.c_uint64


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Work(c.Structure):
    _fields_ = [
        *fields(u32, "kind device stream graph"),
        *fields(u64, "node bytes"),
        ("name", c.c_char_p),
        *fields(u64, "start end duration"),
        *fields(u32, "exact context is_untaken follows_previous destination value"),
    ]


class Call(c.Structure):
    _fields_ = [
        *fields(u32, "runtime_id driver_id status"),
        ("parameters", u64 * 2),
        *fields(u64, "until lasts preempted_for"),
        *fields(u32, "sync_type is_event_record stream event"),
        ("works", c.POINTER(Work)),
        *fields(u32, "work_count correlation graph node changes_context begins_capture"),
        ("address", u64),
        ("allocated", c.c_int64),
    ]


class State(c.Structure):
    _fields_ = [
        *fields(u64, "subscribed kinds finalized finalized_in_callback waits_for_work"),
        *fields(u64, "clock_registrations other_records flushes flushes_held attaches_in_a_change"),
        *fields(u64, "held_callback is_enabling_held"),
        *fields(
            u64, "chosen_kernel_bytes refused_calls other_subscribers buffers_out leaked_bytes"
        ),
        ("tables_allocated_late", u64),
    ]


class NvmlState(c.Structure):
    _fields_ = [
        *fields(u64, "milliwatts megahertz reasons tensor_percent has_gpm memory_status"),
        *fields(u64, "call_nanos calls users early_samples last_caller sample_nanos"),
    ]


IDS = json.loads((BUILD / "callback_ids.json").read_text())
driver = c.CDLL(str(BUILD / "driver/libcuda.so.1"))
free_at = collections.defaultdict(int)
streams_of = collections.defaultdict(set)
events = {}
is_capturing = (c.c_uint8 * 256).in_dll(driver, "sim_gpu")
captured_events = set()
nodes = itertools.count(1 << 20)


def now():
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


@functools.cache
def cupti():
    return c.CDLL(os.environ.get("SIM_CUPTI", str(BUILD / "cuda-13/libcupti.so.13")))


@functools.cache
def nvtx():
    return c.CDLL(str(BUILD / "libnvtx_user.so"))


@functools.cache
def nvml():
    return c.CDLL("libnvidia-ml.so.1")


@functools.cache
def nvml_state():
    with open(os.environ["SIM_NVML"], "r+b") as file:
        return NvmlState.from_buffer(mmap.mmap(file.fileno(), 0))


def state():
    return State.in_dll(cupti(), "sim_state")


def init(load_cupti=True):
    """Starts CUDA. As with PyTorch, the program has its own libcupti loaded by then."""
    if load_cupti:
        cupti()
    driver.cuInit(0)


def wait_for(condition, what="a condition"):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.002)


def sockets():
    """How many this process has open."""
    return sum(path.is_socket() for path in pathlib.Path("/proc/self/fd").iterdir())


def open_files(pid="self"):
    paths = []
    for link in pathlib.Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.append(os.readlink(link))
    return paths


def thread_names(pid="self"):
    names = []
    for path in pathlib.Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text().strip())
    return names


def prepare(name, under=None, parameters=(0, 0), works=(), **more):
    ids = (IDS[name], IDS.get(under, 0)) if name.startswith("cuda") else (0, IDS[name])
    return Call(
        *ids,
        parameters=parameters,
        works=(Work * len(works))(*works),
        work_count=len(works),
        **more,
    )


def call(name, **details):
    made = prepare(name, **details)
    driver.sim_call(c.byref(made))
    assert made.status == details.get("status", 0), f"{name} gave {made.status}"
    for work in made.works[: made.work_count]:
        streams_of[work.device].add(work.stream)
        if not work.exact:
            free_at[work.stream] = max(free_at[work.stream], work.end)
    return made.correlation


def work(name="k", stream=7, duration=10 * US, kind=KERNEL, at=None, **more):
    """`at` gives the start and end exactly. Otherwise the work queues on its stream."""
    start, end = at or (free_at[stream], 0)
    name = name.encode() if isinstance(name, str) else name
    return Work(
        kind,
        stream=stream,
        name=name,
        start=start,
        end=end,
        duration=duration,
        exact=bool(at),
        **{"device": driver.sim_current_device(), "destination": 1, "value": 7} | more,
    )


def launch(name="k", api="cudaLaunchKernel_v7000", **details):
    kernel = work(name, **details)
    effect = {"node": next(nodes)} if is_capturing[kernel.stream % 256] else {"works": [kernel]}
    return call(api, under="cuLaunchKernel", **effect)


def copy(size, kind=COPY, lasts=0, **details):
    api = "cudaMemsetAsync_v3020" if kind == FILL else "cudaMemcpyAsync_v3020"
    made = work(kind=kind, bytes=size, **details)
    to = made.device + (kind == PEER_COPY)
    return call(
        api, works=[made], lasts=lasts, parameters=(address_on(to), address_on(made.device))
    )


def address_on(device):
    """Returns an address in that GPU's memory."""
    return (1 << 46) + (device << 40)


def malloc(size):
    """Returns the block's address, or None if the GPU has no room."""
    address = u64()
    return None if driver.sim_malloc(c.byref(address), u64(size)) else address.value


def free(address):
    driver.sim_free(u64(address))


def take_elsewhere(size):
    """Has the context and other processes hold this much of the GPU's memory."""
    u64.in_dll(driver, "sim_taken_elsewhere").value = size


def instantiate(graph=1):
    cupti().sim_instantiate(graph)


def load_module(symbol):
    cubin = b"\x7fELF" + bytes(60) + symbol + bytes(60)
    cupti().sim_load_module(cubin, c.c_size_t(len(cubin)))


def driver_count(name):
    """Returns one of the counts at the top of cuda_driver.c."""
    return c.c_int.in_dll(driver, f"sim_{name}").value


def hold_event_creation(is_held):
    c.c_int.in_dll(driver, "sim_holds_event_creation").value = is_held


def launch_graph(works, stream=7, graph=1, api="cudaGraphLaunch_v10000", **more):
    details = {"parameters": (graph, stream << 8), "works": works, "graph": graph}
    return call(api, under="cuGraphLaunch", **details, **more)


def destroy_graph(graph=1):
    cupti().sim_destroy_graph(graph)


def begin_capture(stream=7):
    is_capturing[stream] = 1
    call("cudaStreamBeginCapture_v10000", under="cuStreamBeginCapture_v2", begins_capture=1)


def end_capture():
    """Ends the capture, on all the streams that have joined it."""
    is_capturing[:] = bytes(256)
    captured_events.clear()
    call("cudaStreamEndCapture_v10000", under="cuStreamEndCapture")


def change_context(api, duration):
    call(api, changes_context=1, lasts=duration)


def storm(count, name="k", period=0, **details):
    made = prepare("cudaLaunchKernel_v7000", works=[work(name, duration=1, **details)])
    driver.sim_storm(c.byref(made), u64(count), u64(period))


def record(event, stream):
    events[event] = free_at[stream]
    if is_capturing[stream]:
        captured_events.add(event)
    details = {"is_event_record": 1, "stream": stream, "event": event}
    return call("cudaEventRecord_v3020", parameters=(event, stream << 8), **details)


def wait(stream, event):
    free_at[stream] = max(free_at[stream], events.get(event, 0))
    is_capturing[stream] |= event in captured_events
    details = {"sync_type": 2, "stream": stream, "event": event}
    call("cudaStreamWaitEvent_v3020", parameters=(stream << 8, event), **details)


def sync_event(event):
    details = {"sync_type": 1, "event": event, "until": events[event]}
    call("cudaEventSynchronize_v3020", parameters=(event, 0), **details)


def sync_stream(stream):
    details = {"sync_type": 3, "stream": stream, "until": free_at[stream]}
    call("cudaStreamSynchronize_v3020", parameters=(stream << 8, 0), **details)


def sync():
    call("cudaDeviceSynchronize_v3020", sync_type=4, until=max(free_at.values(), default=0))


# This makes a GPU the calling thread's, as cudaSetDevice does.
set_device = driver.sim_set_device


def sync_device(ordinal):
    """Waits for one GPU alone, where `sync` waits for all."""
    set_device(ordinal)
    until = max((free_at[stream] for stream in streams_of[ordinal]), default=0)
    call("cudaDeviceSynchronize_v3020", sync_type=4, until=until)


# This waits for the GPU as the real driver does by default. `sync` sleeps, to spare the CPU.
spin = driver.sim_spin


def stamp(boot_time):
    """The same time on the clock of CUPTI's records."""
    cupti().sim_stamp.restype = u64
    return cupti().sim_stamp(u64(boot_time))


def raw(record, size=0, busy_until=0):
    cupti().sim_record(record, c.c_size_t(size), u64(busy_until))


def play(capture, seed=None):
    """Plays a real capture's records as if made just now, shuffled if given a seed."""
    data, chunks = pathlib.Path(capture).read_bytes(), collections.defaultdict(list)
    while data:
        end = 5 + struct.unpack_from("<I", data, 1)[0]
        chunks[chr(data[0])].append(bytearray(data[5:end]))
        data = data[end:]
    strings = {bytes(s[:8]): c.create_string_buffer(bytes(s[8:])) for s in chunks["S"]}
    times = {
        1: (16, 24),
        2: (16, 24),
        10: (16, 24),
        4: (8, 16),
        5: (8, 16),
        17: (24, 32),
        49: (32,),
    }
    stamps = [(r, at) for r in chunks["R"] for at in times.get(r[0], ())]
    values = [struct.unpack_from("<Q", r, at)[0] for r, at in stamps]
    shift = stamp(now()) - min(values)
    for (item, at), value in zip(stamps, values, strict=True):
        struct.pack_into("<Q", item, at, value + shift)
    if seed is not None:
        random.Random(seed).shuffle(chunks["R"])
    for item in chunks["R"]:
        if item[0] == KERNEL:
            struct.pack_into("<Q", item, 104, c.addressof(strings[bytes(item[104:112])]))
            struct.pack_into("<Q", item, 32, 0)
        elif item[0] in (4, 5):
            struct.pack_into("<I", item, 28, os.getpid())
        # Held until exit, so that no timer releases some records before all are in.
        raw(bytes(item), busy_until=2**63)
    time.sleep((max(values) - min(values)) / 1e9)


def on_a_thread(body):
    thread = threading.Thread(target=body, daemon=True)
    thread.start()
    return thread


def keep(*steps):
    """Starts a thread that goes through `steps` for ever. Returns a list that grows each time."""
    rounds = []

    def loop():
        while True:
            rounds.append([step() for step in steps] and None)

    on_a_thread(loop)
    return rounds


def wait_for_rounds(rounds, more=2):
    target = len(rounds) + more
    wait_for(lambda: len(rounds) >= target, "the thread's next rounds")
