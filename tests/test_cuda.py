"""The CUDA backend, injected into a program that runs on the stand-in CUPTI."""

import shutil

import pytest
from harness import CAPTURE, MS, US
from harness.trace import LOSSES

LAUNCH = "cudaLaunchKernel"


def test_work_is_on_its_stream_with_its_details_and_an_arrow(each):
    trace = each.record("""
        init()
        launch("_Z4saxpyifPfS_".replace("4", "5"), stream=13, duration=50 * US)
        copy(1 << 20, stream=14, duration=40 * US)
        copy(4096, kind=FILL)
        copy(512, kind=PEER_COPY, stream=15)
        time.sleep(0.01)""")
    work = {item.name: item for item in trace.work()}
    kernel = work["saxpy(int, float, float*, float*)"]
    assert (kernel.dur, kernel.stream) == (50 * US, 13)
    expected = {
        "kernel_name": "_Z5saxpyifPfS_",
        "kernel_demangled_name": kernel.name,
        "launch.grid_size.x": 264,
        "launch.grid_size.y": 2,
        "launch.workgroup_size.x": 256,
        "thread_count": 264 * 2 * 256,
        "registers_per_thread": 64,
        "shared_mem_static": 1024,
        "shared_mem_dynamic": 2048,
        "arch": "sm_90",
        "device": 0,
        "queue": 1,
        # 64 registers for 256 threads fit four times in 65,536, which is 32 of 64 warps.
        "occupancy_limit_registers": 4,
        "sm__maximum_warps_per_active_cycle_pct": 50,
        "waves_per_multiprocessor": 1,
    }
    assert trace.args(kernel).items() >= expected.items()
    copy = trace.args(work["Memcpy HtoD (Pinned -> Device)"])
    assert (copy["bytes"], copy["direction"]) == (1 << 20, "HtoD")
    assert copy["bandwidth_gb_per_s"] == pytest.approx(26.2144)
    assert trace.args(work["Memset (Device)"])["value"] == 7
    assert trace.args(work["Memcpy PtoP (Device -> Device)"])["destination_device"] == 1
    assert [source for source, _ in trace.arrows()] == [
        LAUNCH,
        *["cudaMemcpyAsync"] * 2,
        "cudaMemsetAsync",
    ]
    tracks = "SELECT track.name FROM slice JOIN track ON track.id = track_id"
    assert trace.value(f"{tracks} WHERE slice.id = {kernel.id}").split()[:2] == ["Stream", "13"]


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        (["host_calls=default"], [LAUNCH, "cuLaunchKernel", "cudaMalloc"]),
        (["host_calls=records"], [LAUNCH, "cuLaunchKernel", "cudaMalloc"]),
        (["host_calls=all"], ["cudaGetDevice", LAUNCH, *["cuLaunchKernel"] * 2, "cudaMalloc"]),
        (["host_calls=none"], []),
        (["calls=+cudaGetD*,-cudaMalloc"], ["cudaGetDevice", LAUNCH, "cuLaunchKernel"]),
    ],
)
def test_host_calls_are_the_chosen_ones_and_each_launch_has_one_arrow(lab, settings, calls):
    source = """
        init()
        call("cudaGetDevice_v3020")
        launch("a")
        launch("b", api="cuLaunchKernel")
        call("cudaMalloc_v3020")
        print(state().subscribed)
        time.sleep(0.01)"""
    trace = lab.record(source, *(f"--set={setting}" for setting in settings))
    assert trace.calls() == calls
    assert trace.count() == 2
    assert trace.arrows() == ([("cuLaunchKernel", "b"), (LAUNCH, "a")] if calls else [])
    assert int(trace.stdout) == (settings != ["host_calls=records"])


@pytest.mark.parametrize("mode", ["default", "records"])
def test_calls_are_on_their_named_threads(each, mode):
    source = """
        init()
        def feed():
            c.CDLL(None).prctl(15, b"feeder")
            launch("fed")
            print(threading.get_native_id())
            time.sleep(0.5)
        thread = threading.Thread(target=feed)
        thread.start()
        thread.join()"""
    trace = each.record(source, "--set", f"host_calls={mode}")
    launcher = "gpufetto_work w JOIN thread ON utid = launch_utid JOIN process p ON p.upid = w.upid"
    assert trace.tuples(
        f"SELECT tid, thread.name, p.name GLOB 'python* program0.py' AS ok FROM {launcher}"
    ) == [(int(trace.stdout), "feeder", 1)]


def test_calls_that_are_new_or_unknown_get_their_arrows(each):
    trace = each.record("""
        init()
        launch("a", api="cudaLaunchTomorrow_v15000")
        launch("b", api="cudaLaunchKernel_ptsz_v7000")
        launch("c", api="cudaMystery_v15000")
        time.sleep(0.01)""")
    assert trace.arrows() == [
        ("cudaLaunchKernel_ptsz", "b"),
        ("cudaLaunchTomorrow", "a"),
        ("cudaMystery", "c"),
    ]


def test_kernels_that_overlap_on_a_stream_keep_their_times(each):
    trace = each.record("""
        init()
        base = now() + 500 * MS
        for name, start, end in [("A", 0, 100), ("B", 60, 160), ("C", 150, 170)]:
            launch(name, at=(base + start, base + end))""")
    work = trace.work()
    times = [(item.name, item.ts - work[0].ts, item.dur) for item in work]
    assert times == [("A", 0, 100), ("B", 60, 100), ("C", 150, 20)]
    assert trace.arrows() == [(LAUNCH, name) for name in "ABC"]


def test_a_running_kernel_is_flagged_and_holds_nothing_back_for_good(each):
    trace = each.record("""
        init()
        launch("long", stream=13, duration=60_000 * MS)
        storm(1000, stream=14)
        time.sleep(0.3)""")
    assert trace.count("name = 'k' AND launch_id IS NOT NULL") == 1000
    (long,) = trace.work("name = 'long'")
    assert trace.args(long)["unfinished"] == 1
    assert long.ts >= long.launch_ts and long.dur >= 300 * MS
    assert "1 of them had not finished" in trace.stderr


def test_work_that_outlasts_the_hold_still_gets_its_arrow(each):
    trace = each.record("""
        init()
        launch("slow", duration=5500 * MS)
        launch("next")
        sync()""")
    assert trace.arrows() == [(LAUNCH, "next"), (LAUNCH, "slow")]
    assert trace.totals()["unresolved_waits"] == 1


def test_untimed_kernels_are_counted_and_not_drawn(each):
    source = """
        init()
        launch("good")
        far = now() + 10**14
        for at in [(0, now()), (now(), 0), (now(), now() - MS), (far, far + 1)]:
            launch("bad", at=at)
        time.sleep(0.3)"""
    trace = each.record(source, tolerating=LOSSES)
    assert [item.name for item in trace.work()] == ["good"]
    assert trace.totals()["lost_untimed"] == 4
    assert [trace.args(call).get("untimed_work") for call in trace.slices(LAUNCH)] == [
        None,
        *[1] * 4,
    ]
    assert trace.value("SELECT end_ts - start_ts AS span FROM trace_bounds") < 60_000 * MS
    assert trace.problems() == {"traced_buf_trace_writer_packet_loss": 4}


def test_the_order_of_records_does_not_matter(each):
    source = f"""
        seeds = [None, *range(100)]
        for batch in [seeds[start : start + 10] for start in range(0, len(seeds), 10)]:
            for seed in batch:
                if os.fork() == 0:
                    init()
                    play({str(CAPTURE)!r}, seed)
                    sys.exit()
            for _ in batch:
                os.wait()"""
    trace = each.record(source, "--set", "host_calls=records")
    stories = trace.tuples("""
        WITH first AS (SELECT upid, min(ts) AS zero FROM gpufetto_work GROUP BY 1),
        line AS (
          SELECT upid, printf(
            '%s %d %d %d < %s %d', w.name, w.ts - zero, w.dur, stream, a.name, a.ts - zero) AS text
          FROM gpufetto_work w JOIN first USING (upid)
          JOIN flow ON slice_in = w.id JOIN slice a ON a.id = slice_out
          ORDER BY 1, 2),
        story AS (SELECT group_concat(text) AS text, count() AS arrows FROM line GROUP BY upid)
        SELECT count() AS processes, arrows FROM story GROUP BY text""")
    # 78 pieces of work, each with its launch, and 24 waits between streams.
    assert stories == [(101, 78 + 24)]
    assert trace.totals()["unresolved_waits"] == 0


def test_launches_without_kernels_are_warned_of(lab):
    trace = lab.record("""
        init()
        for _ in range(100):
            call("cudaLaunchKernel_v7000")""")
    assert "100 kernel launches got no kernel" in trace.stderr
    assert "100 kernel launches got no kernel" in trace.notices()


def test_a_failed_query_for_drops_means_unknown(lab):
    env = {"SIM_FAIL": "cuptiActivityGetNumDroppedRecords"}
    trace = lab.record("init(); launch(); sync()", env=env)
    assert trace.totals()["vendor_loss_unknown"] > 0
    assert "could not say whether it lost any" in trace.stderr


HOLD_A_BUFFER = 'launch("held", stream=13, duration=60_000 * MS), cupti().cuptiActivityFlushAll(0)'


def test_a_spent_pool_is_refused_where_cupti_survives_that(lab):
    trace = lab.record(f"init(); [({HOLD_A_BUFFER}) for _ in range(450)]", tolerating=LOSSES)
    lost = trace.totals()["lost_vendor"]
    assert trace.count() + lost == 450 and lost > 0


def test_elsewhere_a_spent_pool_ends_the_recording(lab):
    source = f"init(); wait_for(lambda: ({HOLD_A_BUFFER}) and not state().kinds)"
    trace = lab.record(source, env={"SIM_VERSION": "26"}, tolerating=LOSSES)
    assert "holds all of our buffers" in trace.stderr and "nothing lost" not in trace.stderr
    assert trace.count() > 100 and trace.totals()["lost_vendor"] == 0


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"SIM_CUPTI": "cuda-12/libcupti.so.12"}, "CUPTI 12.9 from"),
        (
            {"SIM_VERSION": "150200", "SIM_PAD": "64"},
            "CUPTI 15.2 is newer than this gpufetto knows",
        ),
    ],
)
def test_other_versions_are_read(lab, builds, env, said):
    env = {
        key: str(builds.cuda / value) if key == "SIM_CUPTI" else value for key, value in env.items()
    }
    trace = lab.record("init(); launch('a'); copy(64); launch('b'); sync()", env=env)
    assert [item.kind for item in trace.work()] == ["kernel", "copy", "kernel"]
    assert said in trace.notices()


@pytest.mark.parametrize("program_loads_first", [True, False])
def test_there_is_one_libcupti_and_it_is_the_programs(lab, builds, program_loads_first):
    wheel = lab.folder / "venv/lib/python3.11/site-packages/nvidia/cu13/lib"
    shutil.copytree(builds.cuda / "cuda-13", wheel)
    env = {
        "LD_LIBRARY_PATH": f"{builds.cuda}/cuda-12:{builds.cuda}/cuda-13",
        "VIRTUAL_ENV": str(lab.folder / "venv"),
        "SIM_CUPTI": str(wheel / "libcupti.so.13"),
    }
    source = f"""
        init(load_cupti={program_loads_first})
        cupti()
        launch(); sync()
        print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libcupti" in line}})"""
    trace = lab.record(source, env=env)
    assert trace.stdout.split() == [env["SIM_CUPTI"]]
    assert f"CUPTI 13.0 from {env['SIM_CUPTI']}" in trace.notices()
    assert trace.count() == 1


def test_a_kernel_stamped_before_its_launch_keeps_its_link_and_time(each):
    trace = each.record("""
        init()
        early = now() - 2 * US
        launch("before", at=(early, early + 500))
        call("cudaLaunchKernel_v7000", works=[work("during")], until=now() + 5 * MS)
        print(early)""")
    assert trace.work()[0].ts == int(trace.stdout)
    assert sorted(map(sorted, trace.arrows())) == [["before", LAUNCH], [LAUNCH, "during"]]
    assert trace.totals()["inversions"] == 1


def test_gpus_are_known_by_identity_not_by_ordinal(each):
    trace = each.record("""
        for mask in ["0,1", "1,0"]:
            if os.fork() == 0:
                os.environ["CUDA_VISIBLE_DEVICES"] = mask
                init()
                launch(f"on {mask[0]}", device=0); launch(f"on {mask[2]}", device=1); sync()
                sys.exit()
            os.wait()""")
    assert trace.tuples("SELECT name, count(DISTINCT gpu) AS n FROM gpufetto_work GROUP BY 1") == [
        ("on 0", 1),
        ("on 1", 1),
    ]
    assert len({item.gpu for item in trace.work()}) == 2
    assert [trace.args(item)["device"] for item in trace.work("name = 'on 0'")] == [0, 1]
    if each.layout != "track-event":
        named = """
            SELECT DISTINCT w.name, substr(gpu.name, 1, 10) AS gpu
            FROM gpufetto_work w JOIN gpu USING (gpu)"""
        assert sorted(trace.tuples(named)) == [("on 0", "Stand-in A"), ("on 1", "Stand-in B")]


def test_any_name_stays_text(each):
    trace = each.record(r"""
        init()
        huge, deep = b"x" * (1 << 20), b"_Z" + b"N1aI" * 3000
        for name in [b"bad\xff", b"say \"hi\"\x1b[2J", None, huge, deep]:
            launch(name)
        sync()""")
    names = [item.name for item in trace.work()]
    assert names[:4] == ["bad\ufffd", 'say "hi"\x1b[2J', "(unnamed)", "x" * 16384 + "…"]
    assert names[4].startswith("_ZN1aI")
    assert "\x1b" not in trace.stderr


def test_no_arrow_crosses_between_processes(each):
    trace = each.record("""
        for rank in range(8):
            if os.fork() == 0:
                os.environ["RANK"] = str(rank)
                init(); storm(200); time.sleep(0.05); sys.exit()
        for _ in range(8):
            os.wait()""")
    launcher = "gpufetto_work w JOIN thread ON utid = launch_utid"
    assert trace.tuples(
        f"SELECT count() AS n, sum(thread.upid = w.upid) AS own FROM {launcher}"
    ) == [(1600, 1600)]
    assert len(trace.arrows()) == 1600
    assert trace.value("SELECT count() AS n FROM process WHERE name GLOB '* (rank [0-7])'") == 8
    assert "8 processes: 1600 kernels" in trace.stderr
