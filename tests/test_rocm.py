"""Tests the AMD backend on stand-ins for ROCm's libraries. Nothing here runs on AMD hardware."""

import collections
import gzip
import json
import shutil
import sys
import textwrap

import pytest
from harness import GPUFETTO, MS, amd, exhaustive, shared
from harness.build import compile_c
from harness.trace import LOSSES
from harness.waits import counting, waited

START = "import hip; hip.call('hipGetDevice')\n"
ONE_KERNEL = START + "hip.load('k'); hip.launch(0); hip.sync(); print('done')"


@pytest.fixture(params=[6, 7, 10.2])
def rocm(request, builds):
    """Returns the environment of a machine, once for each major release of ROCm."""
    remedy = amd.WITHOUT_INTERPOSITION if request.param == 10 else {}
    return amd.environment(builds, request.param) | remedy


@pytest.fixture
def latest(builds):
    return amd.environment(builds)


def record(lab, rocm, source, **options):
    return lab.record(START + textwrap.dedent(source), env=rocm, **options)


def names(trace):
    return [item.name for item in trace.work("launch_id IS NOT NULL")]


def test_dispatches_copies_waits_and_ranges(each, rocm):
    trace = record(
        each,
        rocm,
        """
        hip.load("_Z4gemmv", "reduce")
        roctx = hip.roctx()
        hip.call("hipGetDevice")
        roctx.roctxRangePushA(b"layer"); request = roctx.roctxRangeStartA(b"request")
        hip.launch(0x1000, queue=3, threads=49152)
        roctx.roctxRangePop(); roctx.roctxRangeStop(u64(request)); roctx.roctxMarkA(b"here")
        hip.call("hipEventRecord", 0xE, 0x1000)
        hip.call("hipStreamWaitEvent", 0x2000, 0xE)
        hip.launch(0x2000, kernel=2)
        hip.copy(0x2000)
        hip.call("hipStreamSynchronize", 0x2000)
        hip.call("hipSetDevice", 1)
        hip.launch(0, kernel=2, gpu=1)
        hip.call("hipDeviceSynchronize")""",
    )
    gemm, _, copy, other = trace.work()
    expected = {
        "kernel_name": "_Z4gemmv",
        "launch.grid_size.x": 192,
        "launch.workgroup_size.x": 256,
        "registers_per_thread": 24,
        "shared_mem_static": 512,
        "queue": 3,
        "arch": "gfx950",
        "device": 0,
    }
    assert trace.args(gemm).items() >= expected.items()
    assert (copy.direction, copy.bytes, copy.gpu) == ("DtoH", 4096, gemm.gpu)
    assert (trace.args(other)["device"], other.stream) == (1, 0)
    assert trace.arrows() == [
        ("Memcpy DtoH", "hipStreamSynchronize"),
        ("gemm()", "reduce"),
        ("hipLaunchKernel", "gemm()"),
        *[("hipLaunchKernel", "reduce")] * 2,
        ("hipMemcpyAsync", "Memcpy DtoH"),
        ("reduce", "hipDeviceSynchronize"),
    ]
    shadows = trace.tuples("SELECT name, ts FROM slice WHERE category = 'gpu_range' ORDER BY 1")
    assert shadows == [("layer", gemm.ts), ("request", gemm.ts)]
    assert len(trace.slices("here")) == 1 and "hipGetDevice" not in trace.calls()


def test_eight_streams_on_four_queues_stay_apart(lab, rocm):
    trace = record(
        lab,
        rocm,
        """
        hip.load("k")
        for index in range(8):
            hip.launch(index << 32 | 0x1000, queue=index % 4)
            hip.copy(index << 32 | 0x1000)""",
    )
    streams = (
        "SELECT count() AS n, count(DISTINCT kind) AS kinds FROM gpufetto_work GROUP BY stream"
    )
    assert trace.tuples(streams) == [(2, 2)] * 8
    assert [trace.args(item)["queue"] for item in trace.work("kind = 'kernel'")] == [0, 1, 2, 3] * 2


def test_replays_number_their_nodes_alike(each, rocm):
    trace = record(
        each,
        rocm,
        """
        hip.load(*"abcd")
        for _ in range(2):
            nodes = [hip.work(n, queue=n) for n in range(1, 5)]
            hip.call("hipGraphLaunch", 0x6000, 0x1000, works=nodes)""",
    )
    nodes = [(item.name, trace.args(item)["graph_node_id"]) for item in trace.work()]
    assert nodes[:4] == nodes[4:] and len({node for _, node in nodes}) == 4
    assert trace.arrows() == sorted([("hipGraphLaunch", name) for name in "abcd"] * 2)
    assert "rocprofiler-sdk " in trace.notices()


def test_launches_that_name_their_stream_in_other_ways(lab, rocm):
    source = """
        hip.load("plain", "extended", "driver", "several")
        config = (u64 * 8)(0, 0, 0, 0, 0x1000)
        hip.launch(0x1000)
        hip.call("hipLaunchKernelExC", c.addressof(config), works=[hip.work(2)])
        hip.call("hipDrvLaunchKernelEx", c.addressof(config), works=[hip.work(3)])
        hip.call("hipDrvMemcpy3DAsync", 0, 0x1000, works=[hip.work(0)])
        on_both_gpus = [hip.work(4, gpu=n) for n in (0, 1)]
        hip.call("hipExtLaunchMultiKernelMultiDevice", works=on_both_gpus)"""
    trace = record(lab, rocm, source)
    assert names(trace) == ["plain", "extended", "driver", "Memcpy DtoH", "several", "several"]
    assert len({item.stream for item in trace.work("name != 'several'")}) == 1


def test_ranges_of_the_older_roctx_library_that_pytorch_uses_appear(lab, rocm):
    source = f"""
        roctx = c.CDLL("{amd.old_roctx()}")
        import hip; hip.load("k")
        roctx.roctxRangePushA(b"layer"); request = roctx.roctxRangeStartA(b"request")
        hip.launch(0)
        roctx.roctxRangePop(); roctx.roctxRangeStop(u64(request)); roctx.roctxMarkA(b"here")"""
    trace = lab.record(source, env=rocm)
    shadows = trace.column("SELECT name FROM slice WHERE category = 'gpu_range' ORDER BY 1")
    assert shadows == ["layer", "request"] and len(trace.slices("here")) == 1


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        ({"HIP_VISIBLE_DEVICES": "3,1"}, [3, 1]),
        ({"CUDA_VISIBLE_DEVICES": "2,0,1"}, [2, 0, 1]),
        ({"ROCR_VISIBLE_DEVICES": "3, 2"}, [3, 2]),
        ({"ROCR_VISIBLE_DEVICES": "1,3,0", "HIP_VISIBLE_DEVICES": "2,1"}, [0, 3]),
        ({"HIP_VISIBLE_DEVICES": "1,1,2", "CUDA_VISIBLE_DEVICES": "3"}, [1, 2]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000ABC2,0"}, [2, 0]),
        ({"HIP_VISIBLE_DEVICES": "GPU-000000000000abc3,1"}, [3, 1]),
    ],
    ids=str,
)
def test_device_is_hips_number_for_the_gpu(lab, latest, variables, visible):
    """`visible` is what ROCr's RvdFilter::BuildUsrDeviceList and clr's Device::init select.

    The program sets the variables after the import, and after its profiler has started the SDK.
    """
    source = f"""
        import amd, hip
        amd.load_profiler(); amd.kineto.ensure_registered()
        os.environ.update({variables})
        for device, gpu in enumerate({visible}):
            hip.call("hipSetDevice", device); hip.load(f"on{{gpu}}", first=gpu + 1)
            hip.launch(0, kernel=gpu + 1, gpu=gpu); hip.copy(0, gpu=gpu)"""
    trace = lab.record(source, env=latest | {"SIM_GPUS": "4", "SIM_UUIDS": "1"})
    kernels, copies = trace.work("kind = 'kernel'"), trace.work("kind = 'copy'")
    assert [item.name for item in kernels] == [f"on{gpu}" for gpu in visible]
    for items in [kernels, copies]:
        assert [trace.args(item)["device"] for item in items] == list(range(len(visible)))
        assert [item.gpu - items[0].gpu for item in items] == [gpu - visible[0] for gpu in visible]


# Losing nothing


def test_every_flush_interval_keeps_its_kernels(lab, rocm):
    source = "hip.load('k'); [(hip.launch(0), time.sleep(0.001)) for _ in range(1000)]"
    assert record(lab, rocm, source).count("launch_id IS NOT NULL") == 1000


def test_a_burst_beyond_the_sdks_buffer_is_kept(lab, rocm):
    # These fill the SDK's 4 MiB. Their packets fit the sink's 9 MiB, however slow `record` is.
    # The worker's flushes are held, or on a slow machine they would keep the buffer nearly empty.
    source = """
        hip.load("k")
        hip.sdk().sim_hold_flushes(1)
        hip.call("hipGraphLaunch", 1, 0x1000, works=[hip.work(duration=100) for _ in range(25_000)])
        wait_for(lambda: not hip.sdk().sim_in_flight())
        hip.sdk().sim_hold_flushes(0)
        print(u64.in_dll(hip.sdk(), "sim_watermark_flushes").value)"""
    trace = record(lab, rocm, source)
    assert int(trace.stdout) > 0 and trace.count() == 25_000


def test_exit_waits_for_a_kernel_in_flight(lab, rocm):
    trace = record(lab, rocm, "hip.load('last'); hip.launch(0, duration=300 * MS)")
    assert [(item.name, item.dur) for item in trace.work()] == [("last", 300 * MS)]


def test_a_record_that_comes_after_its_session_is_counted_there_and_not_in_the_next(lab, latest):
    lab.start_traced()
    program = lab.dormant(START + "hip.load('late', 'next')", env=latest)
    lab.wait_for_producers()
    session = lab.session()
    program.do("hip.launch(0, duration=8000 * MS)")
    trace = session.stop().load(tolerating=LOSSES)
    assert trace.totals()["lost_in_flight"] == 1 and "got no kernel" not in trace.notices()
    session = lab.session()
    program.do("hip.launch(0, kernel=2), hip.sync()")
    assert [item.name for item in session.stop().load().work()] == ["next"]


# Starting


def test_importing_gpu_code_starts_nothing(lab, rocm):
    source = """
        import hip
        has_sdk = "rocprofiler-sdk" in open("/proc/self/maps").read()
        print(len(os.listdir("/proc/self/task")), has_sdk)
        hip.load("k"); hip.launch(0)"""
    trace = lab.record([*counting(lab), *lab.program(source)], env=rocm)
    assert trace.stdout.startswith("1 False\n") and waited(trace) <= 200
    assert names(trace) == ["k"]


@pytest.mark.parametrize("forks", [False, True])
def test_an_sdk_that_another_tool_starts_in_a_constructor_is_joined(lab, rocm, forks):
    """With a named tool, the SDK starts at the import, and never again in a child."""
    (lab.folder / "tool.c").write_text("void *rocprofiler_configure(void) { return 0; }")
    tool = compile_c(lab.folder / "tool.c", lab.folder / "libtool.so")
    source = f"""
        import hip
        assert hip.tools() == ["gpufetto"]
        if {forks} and os.fork(): os._exit(os.wait()[1] != 0)
        hip.load("k"); hip.launch(0)"""
    env = rocm | {"ROCP_TOOL_LIBRARIES": str(tool)}
    trace = lab.record([*counting(lab), *lab.program(source)], env=env)
    assert names(trace) == ["k"] and waited(trace) <= 200


def output_beside_a_profiler(lab, command, source, env):
    """Runs a program that profiles a kernel called `both`. A recording must have that too."""
    if command == "run":
        return lab.gpufetto("run", "--", *lab.program(source), env=env).stdout
    trace = lab.record(source, env=env)
    assert names(trace) == ["both"]
    return trace.stdout


@pytest.mark.parametrize("kineto", ["libtorch_cpu.so", "libtorch_hidden.so"])
@pytest.mark.parametrize("command", ["run", "record"])
def test_torch_profiler_is_not_shut_out(lab, rocm, kineto, command):
    source = """
        import amd
        amd.load_profiler(); amd.kineto.ensure_registered()
        amd.start(); amd.start_profiler(); amd.launch("both", MS); amd.wait()
        print(amd.stop_profiler(), *sorted(amd.hip.tools()))"""
    env = rocm | {"SIM_KINETO": kineto}
    assert output_beside_a_profiler(lab, command, source, env) == "1 gpufetto kineto\n"


@pytest.mark.parametrize("under", [[], [GPUFETTO, "run", "--"]], ids=["alone", "preloaded"])
def test_the_library_also_works_when_it_is_named_in_rocp_tool_libraries(lab, rocm, under):
    lab.start_traced()
    library = lab.gpufetto("run", "--", "printenv", "GPUFETTO_LIBRARY").stdout.strip()
    env = rocm | {"GPUFETTO_LIBRARY": library, "ROCP_TOOL_LIBRARIES": library}
    program = lab.dormant(START + "hip.load('k')", env=env, under=under)
    lab.wait_for_producers()
    session = lab.session()
    program.do("hip.launch(0), hip.sync()")
    assert names(session.stop().load()) == ["k"]


@pytest.mark.parametrize("kineto", ["libtorch_cpu.so", "libtorch_hidden.so"])
@pytest.mark.parametrize("command", ["run", "record"])
@pytest.mark.parametrize("rocm", [10, 10.2], indirect=True)
def test_a_profiler_that_is_loaded_after_hips_start_is_not_shut_out(lab, rocm, kineto, command):
    source = """
        import amd
        amd.start(); amd.load_profiler()
        status = amd.kineto.force_configure()
        amd.start_profiler(); amd.launch("both", MS); amd.wait()
        print(status, amd.stop_profiler())"""
    env = rocm | {"SIM_KINETO": kineto}
    assert output_beside_a_profiler(lab, command, source, env) == "0 1\n"


@pytest.mark.parametrize("rocm", [6, 7], indirect=True)
def test_the_sdk_is_not_made_to_parse_every_library(lab, rocm):
    source = START + "print(hip.counted('files_parsed'), *hip.tools())"
    assert lab.gpufetto("run", "--", *lab.program(source), env=rocm).stdout == "0 gpufetto\n"


@pytest.mark.parametrize("hash_style", ["gnu", "sysv"])
def test_the_sdk_still_searches_for_a_tool_that_is_already_loaded(lab, latest, hash_style):
    code = "int calls; void *rocprofiler_configure(void) { return calls++, (void *)0; }"
    (lab.folder / "tool.c").write_text(code)
    flag = f"-Wl,--hash-style={hash_style}"
    tool = compile_c(lab.folder / "tool.c", lab.folder / "libtool.so", flag)
    source = f"tool = c.CDLL('{tool}')\n{START}print(c.c_int.in_dll(tool, 'calls').value)"
    assert lab.gpufetto("run", "--", *lab.program(source), env=latest).stdout == "1\n"


def test_a_program_under_address_sanitizer_runs_with_the_preload(lab, latest):
    (lab.folder / "main.c").write_text("int main(void) { return 7; }")
    program = compile_c(lab.folder / "main.c", lab.folder / "main", "-fsanitize=address")
    script = f"echo $LD_PRELOAD; exec setarch --addr-no-randomize {program}"
    env = latest | {"ASAN_OPTIONS": "detect_leaks=0"}
    assert "libgpufetto" in lab.gpufetto("run", "--", "sh", "-c", script, env=env, status=7).stdout


@pytest.mark.parametrize("rocm", [6, 7], indirect=True)
def test_only_the_kernels_names_are_followed_between_sessions(lab, rocm):
    lab.start_traced()
    program = lab.dormant(START + "hip.load('early'); hip.launch(0)", env=rocm)
    assert program.do("hip.sdk().sim_contexts_on()") == "1"
    lab.wait_for_producers()
    session = lab.session()
    program.do("hip.launch(0), hip.sync()")
    assert [item.name for item in session.stop().load().work()] == ["early"]
    assert program.do("hip.sdk().sim_contexts_on()") == "1"


# Finding the SDK


@pytest.fixture
def bundled(lab, builds):
    """Returns the environment of a wheel that has its own HIP and register library, but no SDK."""
    site = f"lib/python3.{sys.version_info.minor}/site-packages"
    folder = lab.folder / "venv" / site / "torch/lib"
    amd.copy_without_sdk(amd.installation(builds, 7), folder)
    return {"SIM_ROCM": str(folder), "VIRTUAL_ENV": str(lab.folder / "venv")}


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("{wheel}", amd.SDK),
        ("{wheel}", f"{amd.SDK}.1"),
        ("{wheel}/../../_rocm_sdk_core/lib", f"{amd.SDK}.1"),
        ("{lab}/rocm/lib", f"{amd.SDK}.1"),
        ("{lab}/rocm/core-10.0/lib", f"{amd.SDK}.1"),
        ("{lab}/searched", f"{amd.SDK}.1"),
    ],
    ids=["pytorch", "versioned", "therock", "rocm_path", "core", "library_path"],
)
def test_the_sdk_is_found_where_users_have_it(lab, builds, bundled, place, name):
    folder = (lab.folder / place.format(wheel=bundled["SIM_ROCM"], lab=lab.folder)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(amd.installation(builds, 7) / amd.SDK, folder / name)
    env = {"ROCM_PATH": f"{lab.folder}/rocm", "LD_LIBRARY_PATH": f"{lab.folder}/searched"}
    trace = lab.record(ONE_KERNEL, env=bundled | env)
    assert names(trace) == ["k"] and f"from {folder / name}" in trace.notices()


def test_the_setting_names_the_sdk(lab, builds, bundled):
    sdk = amd.installation(builds, 7) / amd.SDK
    trace = lab.record(ONE_KERNEL, "--set", f"rocprofiler_library={sdk}", env=bundled)
    assert names(trace) == ["k"]


@pytest.mark.parametrize("sdk", ["absent", "of another release", "damaged"])
def test_a_wheel_with_no_usable_sdk_runs_as_it_does_alone(lab, builds, bundled, sdk):
    if sdk == "of another release":
        bundled["ROCM_PATH"] = amd.environment(builds, 6)["ROCM_PATH"]
    elif sdk == "damaged":
        (lab.folder / bundled["SIM_ROCM"] / amd.SDK).write_text("not a library")
    result = lab.gpufetto("run", "--", *lab.program(ONE_KERNEL), env=bundled)
    assert (result.stdout, result.stderr) == ("done\n", "")
    result = lab.run(*lab.record_command(ONE_KERNEL), env=bundled)
    assert result.stdout == "done\n" and result.stderr.count(amd.REMEDY) == 1


def test_rocp_tool_libraries_is_never_set(lab, latest):
    exported = lab.gpufetto("env", env=latest).stdout
    assert "LD_PRELOAD" in exported and "ROCP" not in exported


def test_the_interposer_for_intel_is_not_preloaded(lab, latest):
    preload = lab.gpufetto("run", "--", "printenv", "LD_PRELOAD", env=latest).stdout
    assert preload.endswith("/libgpufetto.so\n") and ":" not in preload


def test_doctor_does_not_accept_a_hip_that_no_tool_can_see(lab, latest):
    (lab.folder / "hip.c").write_text("int hipInit(void) { return 0; }")
    compile_c(lab.folder / "hip.c", lab.folder / "lib/libamdhip64.so.7")
    assert "ok      HIP " in lab.gpufetto("doctor", env=latest).stdout
    said = lab.gpufetto("doctor", env={"ROCM_PATH": str(lab.folder)}).stdout
    assert "missing HIP " in said and "built without rocprofiler-register" in said


def test_programs_that_it_starts_are_traced(lab, rocm):
    source = """
        import subprocess
        hip.load("k"); hip.launch(0)
        if len(sys.argv) == 1:
            subprocess.run([sys.executable, "-S", __file__, "child"], check=True)"""
    assert len({item.upid for item in record(lab, rocm, source).work()}) == 2


@pytest.mark.parametrize(
    "function",
    [
        "create_context",
        "create_buffer",
        "query_available_agents",
        "start_context",
        "configure_callback_tracing_service",
        "configure_buffer_tracing_service",
        "configure_external_correlation_id_request_service",
    ],
)
def test_a_failing_sdk_makes_the_backend_inert(lab, latest, function):
    env = latest | {"SIM_FAIL": function}
    result = lab.run(*lab.record_command(START + "hip.launch(0); sys.exit(7)"), env=env, status=7)
    assert result.stderr.count("HIP is not traced: rocprofiler-sdk gave status 1") == 1


def test_two_vendors_in_one_process(each, latest):
    source = "init(); hip.load('amd'); launch('nvidia'); hip.launch(0x700); time.sleep(0.01)"
    trace = record(each, latest, source)
    assert trace.arrows() == [("cudaLaunchKernel", "nvidia"), ("hipLaunchKernel", "amd")]
    assert len({item.gpu for item in trace.work()}) == 2


@pytest.mark.parametrize("rocm", [*exhaustive(6), 7], indirect=True)
def test_real_dispatch_records_come_out_with_name_time_and_queue(lab, rocm):
    path = shared("traces/amd-mi350x-rocprofv3.json.gz")
    trace = record(
        lab,
        rocm,
        f"""
        import gzip, json
        (data,) = json.load(gzip.open({str(path)!r}))["rocprofiler-sdk-tool"]
        for symbol in data["kernel_symbols"]:
            hip.runtime.sim_load_kernel(u64(symbol["kernel_id"]), symbol["kernel_name"].encode())
        records = data["buffer_records"]["kernel_dispatch"]
        # The times are moved ahead of the clock, so that no kernel comes before its launch.
        shift = now() + 20_000 * MS - min(record["start_timestamp"] for record in records)
        for record in records:
            info, stream = record["dispatch_info"], record["stream_id"]["handle"] << 8
            at = [record["start_timestamp"] + shift, record["end_timestamp"] + shift]
            hip.launch(stream, kernel=info["kernel_id"], queue=info["queue_id"]["handle"], at=at)
            time.sleep(0.00005)
        print(shift)""",
    )
    (data,) = json.loads(gzip.decompress(path.read_bytes()))["rocprofiler-sdk-tool"]
    names = {
        symbol["kernel_id"]: symbol["kernel_name"].removesuffix(".kd")
        for symbol in data["kernel_symbols"]
    }
    expected = collections.Counter(
        (
            names[r["dispatch_info"]["kernel_id"]],
            r["start_timestamp"],
            r["end_timestamp"],
            r["dispatch_info"]["queue_id"]["handle"],
        )
        for r in data["buffer_records"]["kernel_dispatch"]
    )
    shift = int(trace.stdout)
    found = trace.tuples(f"""
        SELECT extract_arg(arg_set_id, 'kernel_name') AS name, w.ts - {shift} AS start,
               w.ts + w.dur - {shift} AS end, extract_arg(arg_set_id, 'queue') AS queue
        FROM gpufetto_work w JOIN slice USING (id) WHERE launch_id IS NOT NULL""")
    assert collections.Counter(found) == expected and len(found) == 43_915
    assert trace.value("SELECT count(DISTINCT stream) AS n FROM gpufetto_work") == 567
    assert trace.count("name GLOB '_Z*'") == 0
