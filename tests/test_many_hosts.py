"""Many ranks' files: cut down, set to one clock, and merged as machines."""

import pytest
from harness import GPUFETTO, MS, wait_for
from harness.collectives import kernels
from harness.job import Cluster, compute
from harness.lab import finish, need_ftrace
from harness.report import report
from harness.trace import FTRACE_GAPS

ENDS = """
    SELECT max(ts + dur) - min(ts + dur) AS ns FROM gpufetto_collective
    GROUP BY communicator, sequence"""


def rank_10_is_late(job, _step):
    job.host(9000 * (job.rank == 10))
    compute(job)


def test_a_view_of_two_ranks_knows_of_all(each):
    folder = Cluster(12).steps(rank_10_is_late).save(each.folder / "job")
    each.gpufetto("convert", folder, "-o", "all.pftrace", *each.layout_flags)
    at = report(each, folder)["stragglers"][0]["at_ns"]
    for source in [folder, "all.pftrace"]:
        flags = ["-o", each.output, *each.layout_flags, "--ranks", "5,0"]
        each.gpufetto("convert", source, *flags)
        trace = each.load()
        assert trace.column("SELECT name FROM process WHERE name GLOB 'rank*' ORDER BY 1") == [
            "rank 0",
            "rank 5",
        ]
        assert [it["last_rank"] for it in kernels(trace)] == [10] * 24
        each.gpufetto("convert", source, *flags, "--from", f"{at}ns", "--to", f"{at + 1}ns")
        assert len(kernels(each.load())) == 2
    failed = each.gpufetto("convert", folder, "-o", "none.pftrace", "--ranks", "12", status=1)
    assert (
        "there is no rank 12, only 0, 1, 2" in failed.stderr
        and not (each.folder / "none.pftrace").exists()
    )


@pytest.mark.parametrize("kind", ["json", "pftrace"])
def test_clocks_are_corrected_on_request(lab, kind):
    """Rank 3 shares no communicator with rank 0, and rank 4 none with any."""

    def communicate(cluster):
        for ranks in [[0, 1, 2], [2, 3]]:
            cluster.collective(ranks=ranks)

    cluster = Cluster(5).steps(compute, communicate=communicate)
    for job, host, error in zip(cluster.jobs, "aabcd", [0, 0, 1_500_000, -2500, 7], strict=True):
        job.host_name, job.clock_error = host, error
    files = sorted(cluster.save(lab.folder / "job").iterdir())
    if kind == "pftrace":
        for path in files:
            lab.gpufetto("convert", path, "-o", path.with_suffix(".pftrace"))
        files = [path.with_suffix(".pftrace") for path in files]
    convert = ["convert", *files, "-o", lab.output]
    assert "clock" not in lab.gpufetto(*convert).stderr and max(lab.load().column(ENDS)) > 1500 * MS
    said = lab.gpufetto(*convert, "--align-clocks").stderr
    trace = lab.load()
    assert set(trace.column(ENDS)) == {0} and all("last_rank" in it for it in kernels(trace))
    assert "set the clocks by that of host a: host b by -1.5 s, host c by +2.5 ms" in said
    assert "no collective ties these clocks to the others, so they stay: host d" in said
    words = ["convert", "-", *files[1:], "-o", lab.output, "--align-clocks"]
    piped = finish(lab.spawn(GPUFETTO, *words, stdin=lab.spawn("cat", files[0]).stdout))
    assert "set the clocks by that of host a: host b by -1.5 s" in piped.stderr
    assert set(lab.load().column(ENDS)) == {0}


RANK = """
    import nccl; init(); rank = int(os.environ["RANK"]); world = nccl.init_rank(0xABC, rank, 2)
    def step():
        launch("gemm"), world.call("AllReduce", 8, 0, duration=(3 - 2 * rank) * MS), sync()"""
BY_MACHINE = """
    SELECT count(DISTINCT coalesce(machine_id, 0)) AS n
    FROM gpufetto_work JOIN process USING (upid)"""


def as_rank(rank):
    return {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": str(rank)}


def test_system_traces_become_machines(each):
    need_ftrace(each)
    program, alone = each.program(RANK + "\n    for _ in range(5): step()"), []
    for rank, name in enumerate(["a", "b"]):
        trace = each.record(program, "--system", env=as_rank(rank), tolerating=FTRACE_GAPS)
        alone.append(
            (trace.work()[0].ts, trace.value("SELECT count() AS n FROM sched"), trace.problems())
        )
        each.output.rename(each.folder / f"{name}.pftrace")
    assert (
        "2 machines; nothing lost"
        in each.gpufetto("convert", "a.pftrace", "b.pftrace", "-o", each.output).stderr
    )
    merged = each.load(tolerating=FTRACE_GAPS)
    assert set(merged.problems()) == {*alone[0][2], *alone[1][2]} and merged.value(BY_MACHINE) == 2
    switches = """
        SELECT count() AS n FROM sched JOIN cpu ON cpu.id = sched.ucpu
        GROUP BY machine_id ORDER BY machine_id"""
    assert merged.column(switches) == [it[1] for it in alone]
    starts = merged.column("SELECT min(ts) AS ts FROM gpufetto_work GROUP BY upid ORDER BY 1")
    # Both ran here, so only the jitter of reading two clocks lies between.
    assert (
        starts == pytest.approx([it[0] for it in alone], abs=10 * MS)
        and merged.count("launch_id IS NOT NULL") == 20
    )
    (total,), (apart,) = [
        report(each, *it)["collectives"] for it in [[each.output], ["a.pftrace", "b.pftrace"]]
    ]
    assert total == apart and total["wait_ns"] == 5 * 2 * MS

    said = each.gpufetto(
        "convert", "b.pftrace", "a.pftrace", "-o", each.output, "--align-clocks"
    ).stderr
    aligned = each.load(tolerating=FTRACE_GAPS)
    assert "a.pftrace by +" in said and min(aligned.column(ENDS)) == 0
    assert aligned.column(switches) == [it[1] for it in reversed(alone)]
    firsts = [it["ts"] for it in report(each, each.output)["critical_path"]]
    assert abs(firsts[0] - firsts[1]) < (alone[1][0] - alone[0][0]) / 2

    Cluster(1).steps(compute).jobs[0].save(each.folder / "c.json")
    for more, words in [
        (["--to", "1s"], "merged whole"),
        (["c.json"], "c.json: convert it to a trace first"),
    ]:
        assert (
            words
            in each.gpufetto("convert", "a.pftrace", *more, "-o", "x.pftrace", status=1).stderr
        )


def test_two_hosts_are_recorded_live_through_a_relay(lab):
    """Each host is a network namespace, joined by virtual interfaces. The second booted earlier."""
    lab.need_perfetto("traced_relay"), lab.need("ip"), lab.need_namespaces()
    hosts = [lab.spawn("unshare", "--net", "sh", "-c", "echo; exec sleep 600") for _ in range(2)]
    assert [host.stdout.readline() for host in hosts] == ["\n"] * 2
    on = [["nsenter", "--net", "--target", host.pid] for host in hosts]
    lab.run(
        *on[0], "ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", hosts[1].pid
    )
    for number, host in enumerate(on, 1):
        lab.run(
            *host, "sh", "-ec", f"ip address add 10.0.0.{number}/24 dev wire; ip link set wire up"
        )
    on[1] += ["unshare", "--time", "--boottime", "5000", "--fork"]
    sockets = [str(lab.folder / name) for name in ["producer", "relayed"]]
    listening = {"PERFETTO_PRODUCER_SOCK_NAME": f"{sockets[0]},10.0.0.1:20001"}
    lab.spawn(*on[0], "traced", "--enable-relay-endpoint", env=listening)
    wait_for(lab.service_state, "traced")
    local = [{"PERFETTO_PRODUCER_SOCK_NAME": it} for it in sockets]
    lab.spawn(*on[1], "traced_relay", env=local[1] | {"PERFETTO_RELAY_SOCK_NAME": "10.0.0.1:20001"})
    ranks = [
        lab.dormant(RANK, under=[*on[rank], GPUFETTO, "run", "--"], env=local[rank] | as_rank(rank))
        for rank in range(2)
    ]
    lab.wait_for_producers(2)
    session = lab.session(lab.config(more="trace_all_machines: true"))
    for rank in ranks:
        rank.do("[step() for _ in range(20)] and None")
    trace = session.stop().load()
    assert trace.value(BY_MACHINE) == 2 and trace.count("launch_id IS NOT NULL") == 80
    result = report(lab, session.path)
    firsts = trace.column("SELECT min(ts) AS ts FROM gpufetto_work GROUP BY upid")
    firsts += [it["ts"] for it in result["critical_path"]]
    assert max(firsts) - min(firsts) < 60_000 * MS
    assert result["collectives"][0]["wait_ns"] == 20 * 2 * MS
    assert [it["last"] for it in result["ranks"]] == [0, 20]
