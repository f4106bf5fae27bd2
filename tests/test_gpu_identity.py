"""Tests that MIG instances, AMD's partitions and Intel's tiles are each a GPU of their own."""

import json

import pytest
from harness import GPUFETTO, amd, intel, nvidia
from harness.machine import AMD, INTEL, Machine
from harness.report import kinds, report

OFTEN = ["--set", "counter_interval=10ms"]
# Each worker launches ahead, and its kernels run while the other's leave a gap.
IN_TURNS = """
    import subprocess
    if len(sys.argv) == 1:
        environments = [os.environ | it for it in {environments}]
        command = [sys.executable, "-S", __file__]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        workers = [subprocess.Popen([*command, str(turn)], env=env, **pipes)
                   for turn, env in enumerate(environments)]
        for worker in workers: worker.stdout.readline()
        subprocess.run([os.environ["PS"], "ps", "--json"], check=True)
        start = now() + 300 * MS
        for worker in workers: print(start, file=worker.stdin, flush=True)
        sys.exit(max(worker.wait() for worker in workers))
    init(); print(flush=True); start, turn = int(input()), int(sys.argv[1])
    for step in range(20):
        begin = start + (2 * step + turn) * 10 * MS
        launch(f"turn{{turn}}", at=(begin, begin + 10 * MS))
    time.sleep(max(0, start + 400 * MS - now()) / 1e9)
    calls = nvml_state().calls; wait_for(lambda: nvml_state().calls > calls + 1200)"""


@pytest.fixture
def record_in_turns(lab, builds):
    """Gives a function that records two workers, and returns the GPUs that `ps` saw them on."""

    def record(machine, *environments):
        env = nvidia.with_nvml(builds, lab.folder) | {"PS": str(GPUFETTO)}
        command = lab.record_command(IN_TURNS.format(environments=environments), *OFTEN)
        listed = json.loads(lab.run(*machine.command(*command), env=env).stdout)
        return [process["gpus"] for process in listed["processes"]]

    return record


def on_instances(*ids):
    return [{"CUDA_VISIBLE_DEVICES": "1", "SIM_MIG": str(it)} for it in ids]


def gpus_of_work(trace):
    return dict(trace.tuples("SELECT DISTINCT name, gpu FROM gpufetto_work"))


def test_two_mig_instances_of_a_card_are_two_gpus_everywhere(lab, record_in_turns):
    machine = Machine(lab).with_nvidia_cards(2)
    assert record_in_turns(machine, *on_instances(7, 9)) == [[71], [91]]
    trace = lab.load()
    assert gpus_of_work(trace) == {"turn0": 71, "turn1": 91}
    for gpu, instance in [(71, 7), (91, 9)]:
        counters = {name: values[0] for name, values in trace.gpu_counters(gpu).items()}
        assert (counters["Memory in use"], counters["SM activity"]) == (instance << 30, instance)
        assert counters["Power"] == 600
    ours = report(lab, lab.output)
    assert [gpu["gpu"] for gpu in ours["gpus"]] == [71, 91]
    assert "other_process" not in kinds(ours["findings"])


def test_two_workers_on_one_instance_do_share_it(lab, record_in_turns):
    record_in_turns(Machine(lab).with_nvidia_cards(2), *on_instances(7, 7))
    assert gpus_of_work(lab.load()) == {"turn0": 71, "turn1": 71}
    assert "other_process" in kinds(report(lab, lab.output)["findings"])


def test_instances_whose_ids_the_driver_hides_are_told_apart_by_their_uuids(lab, record_in_turns):
    machine = Machine(lab).with_nvidia_cards(2)
    (machine.folder / "driver/nvidia-caps/mig-minors").unlink()
    record_in_turns(machine, *on_instances(7, 9))
    gpus = sorted(gpus_of_work(lab.load()).values())
    assert len(set(gpus)) == 2 and [gpu % 10 for gpu in gpus] == [1, 1]
    assert [gpu["gpu"] for gpu in report(lab, lab.output)["gpus"]] == gpus


def test_the_instances_of_one_process_are_apart(lab):
    source = "init(); launch('a', device=0, stream=1); launch('b', device=1, stream=2); sync()"
    trace = lab.record(source, env={"SIM_MIG": "1,2"})
    assert len(set(gpus_of_work(trace).values())) == 2


def launching_on_amd(*gpus):
    """Returns a program that runs a kernel on each of `gpus`, named after that GPU's ordinal."""
    return f"""
        import hip
        for gpu in {gpus}:
            hip.load(f"on{{gpu}}", first=1 + gpu)
            hip.call("hipSetDevice", gpu); hip.launch(0, kernel=1 + gpu, gpu=gpu)
        hip.sync()"""


def test_amds_partitions_have_their_own_numbers_and_only_their_cards_sensors(lab, builds):
    machine = Machine(lab)
    files = {"hwmon/hwmon4/power1_input": 410_000_000, "mem_info_vram_used": 1 << 30}
    machine.add_card(AMD, 4), machine.add_card(AMD, 5, current_compute_partition="CPX", **files)
    source = f"""{launching_on_amd(0, 1, 7)}
        wait_for(lambda: 'gpufetto-poller' in thread_names(os.getppid())); time.sleep(1)"""
    env = amd.environment(builds) | {"SIM_GPUS": "8", "SIM_PARTITIONS": "1", "SIM_UUIDS": "1"}
    stderr = lab.run(*machine.command(*lab.record_command(source, *OFTEN)), env=env).stderr
    trace = lab.load()
    assert gpus_of_work(trace) == {"on0": 1, "on1": 11, "on7": 71}
    for gpu in [1, 11, 71]:
        assert {name: set(it) for name, it in trace.gpu_counters(gpu).items()} == {"Power": {410}}
    assert "known only for the whole card" in stderr
    assert [gpu["gpu"] for gpu in report(lab, lab.output)["gpus"]] == [1, 11, 71]


def test_a_uuid_selects_an_amd_gpu_although_rocm_6_reports_none(lab, builds):
    """The file follows Linux's `amdgpu_get_unique_id` in amdgpu_pm.c."""
    machine = Machine(lab)
    for bus in [5, 6]:
        machine.add_card(AMD, bus, unique_id=f"{0xABC0 + bus:016x}")
    source = "import hip; hip.load('k'); hip.launch(0, gpu=1); hip.sync()"
    env = amd.environment(builds, 6) | {"ROCR_VISIBLE_DEVICES": "GPU-000000000000abc6"}
    lab.run(*machine.command(*lab.record_command(source)), env=env)
    trace = lab.load()
    assert [(it.gpu, trace.args(it)["device"]) for it in trace.work()] == [(1, 0)]


def test_ps_finds_an_amd_partition_in_the_drivers_topology(lab, builds):
    """The files follow Linux's `amdgpu_xcp_drm_dev_alloc`, and `node_show` in kfd_topology.c."""
    machine = Machine(lab)
    machine.add_card(AMD, 4), machine.add_card(AMD, 5)
    machine.write("class/drm/renderD131/device/uevent", "MODALIAS=platform:amdgpu_xcp_2")
    properties = f"location_id {5 << 8 | 3}\ndomain 0\ndrm_render_minor 131"
    machine.write("class/kfd/kfd/topology/nodes/5/properties", properties)
    machine.write("dev/dri/renderD131", "")
    program = lab.program(f"""
        import hip, mmap
        node = open("{machine.folder}/dev/dri/renderD131", "r+b"); page = mmap.mmap(node.fileno(), 0)
        os.system("{GPUFETTO} ps --json")""")  # noqa: E501
    listed = json.loads(lab.run(*machine.command(*program), env=amd.environment(builds)).stdout)
    assert [process["gpus"] for process in listed["processes"]] == [[31]]


@pytest.mark.parametrize(
    "variables", [{}, {"SIM_PARTITIONS": "1", "SIM_UUIDS": "1"}], ids=["zero", "equal"]
)
def test_gpus_with_zero_or_equal_uuids_stay_apart_when_files_are_merged(lab, builds, variables):
    files = [f"{ordinal}.pftrace" for ordinal in range(2)]
    for ordinal, name in enumerate(files):
        command = lab.record_command(launching_on_amd(ordinal))
        lab.run(*command, env=amd.environment(builds) | variables)
        lab.output.rename(lab.folder / name)
    reported = [gpu["gpu"] for gpu in report(lab, *files)["gpus"]]
    lab.gpufetto("convert", *files, "-o", lab.output)
    assert sorted(gpus_of_work(lab.load()).values()) == reported and len(reported) == 2


def test_intels_tiles_have_their_own_numbers_and_counters(lab, builds):
    machine = Machine(lab)
    machine.add_card(INTEL, 2), machine.add_card(INTEL, 3)
    worker = lab.program("""
        import intel
        intel.start(); intel.launch("tile" + os.environ["SIM_TILE"], MS); intel.wait()
        wait_for(lambda: 'gpufetto-poller' in thread_names(os.environ["RECORDER"]))
        time.sleep(1)""")
    both = 'export RECORDER=$PPID; SIM_TILE=0 "$@" && SIM_TILE=1 "$@"'
    command = lab.record_command(["sh", "-c", both, "sh", *worker], *OFTEN)
    lab.run(*machine.command(*command), env=intel.environment(builds))
    trace = lab.load()
    assert gpus_of_work(trace) == {"tile0": 11, "tile1": 21}
    names = trace.column("SELECT name FROM gpu WHERE name IS NOT NULL ORDER BY gpu")
    assert names == ["Intel GPU tile 0 #11", "Intel GPU tile 1 #21"]
    # Only tile 1 has a power domain of its own.
    for gpu, watts in [(11, 250), (21, 100)]:
        counters = trace.gpu_counters(gpu)
        assert counters["Power"][0] == pytest.approx(watts, rel=0.01)
        assert counters["Memory in use"][0] == 3 << 30


@pytest.mark.parametrize("release", ["1.2", "0.17"])
def test_intels_work_on_the_hosts_memory_makes_no_gpu_up(lab, builds, release):
    """The real PTI names no device for it (`SetMemCpyIds` and `MemFillEvent` in view_handler.h)."""
    source = """
        from intel import *
        start(); size = c.c_size_t(64)
        one, other = c.create_string_buffer(64), c.create_string_buffer(64)
        call("zeCommandListAppendMemoryCopy", gpu.queue, one, other, size, None, 0, None)
        call("zeCommandListAppendMemoryFill", gpu.queue, one, other, c.c_size_t(1), size, None, 0, None)
        wait(); launch("gemm", MS); wait()"""  # noqa: E501
    trace = lab.record(source, env=intel.environment(builds, release))
    (gpu,) = trace.column("SELECT gpu FROM gpu WHERE name IS NOT NULL")
    work = [(it.kind, it.gpu, trace.args(it)["device"]) for it in trace.work()]
    assert work == [("copy", gpu, 0), ("fill", gpu, 0), ("kernel", gpu, 0)]
