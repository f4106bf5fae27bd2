"""Records a stand-in node of eight GPUs, and checks that everything lands on the right one."""

import pytest
from harness import MS, nvidia
from harness.machine import Machine
from harness.report import assert_perfetto_agrees, kinds

# Rank n uses the process's GPU n, which is this card of the machine.
CARDS = [5, 2, 7, 0, 3, 6, 1, 4]
LATE_RANK, STEPS = 2, 8
# In each step, every rank computes, copies to the next rank, and joins an all-reduce. Their GPUs
# begin together, and one rank computes for 10 ms longer, which the others spend in the collective.
JOB = f"""
    import multiprocessing, nccl
    def wait_for_counters():
        calls = nvml_state().calls; wait_for(lambda: nvml_state().calls > calls + 3000)

    def train(ranks, meet):
        on = lambda it: dict(device=it.device, stream=it.stream)
        for it in ranks: launch("start", **on(it))
        sync(); meet(); wait_for_counters(); meet()
        for it in ranks: launch("head start", duration=1000 * MS, **on(it))
        for _ in range({STEPS}):
            nvtx().push(b"step")
            delay = lambda it: 10 * MS * (it.rank == {LATE_RANK})
            for it in ranks:
                launch(f"compute{{it.rank}}", duration=20 * MS + delay(it), **on(it))
                peer = (it.device + 1) % 8
                copy(1000 + it.rank, PEER_COPY, destination=peer, **on(it))
            with nccl.grouped():
                for it in ranks: it.call("AllReduce", 256, 0, duration=11 * MS - delay(it))
            nvtx().pop()
        sync(); wait_for_counters()

    def worker(rank, barrier):
        barrier.wait(); init(); set_device(rank)
        train([nccl.init_rank(0xABC, rank, 8, rank)], barrier.wait)

    if __name__ == "__main__" and os.environ["PROCESSES"] == "1":
        init(); train(nccl.init_all(0xABC, 8), lambda: None)
    elif __name__ == "__main__":
        context = multiprocessing.get_context("spawn")
        barrier = context.Barrier(8)
        workers = [context.Process(target=worker, args=(it, barrier)) for it in range(8)]
        for it in workers: it.start()
        for it in workers: it.join(); assert it.exitcode == 0"""


def record(lab, builds, processes):
    """The job is one task of Slurm's, so that all of its processes inherit the same rank."""
    env = nvidia.with_nvml(builds, lab.folder)
    env["LD_LIBRARY_PATH"] += f":{builds.cuda}/driver"
    env |= {"SIM_GPUS": "8", "SIM_CARDS": "8", "SLURM_PROCID": "0", "PROCESSES": str(processes)}
    env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, CARDS))
    command = lab.record_command(JOB, "--set", "counter_interval=10ms")
    return lab.run(*Machine(lab).with_nvidia_cards(8).command(*command), env=env).stderr


def check_work(trace, rank, card):
    work = trace.work(f"gpu = {card} AND name NOT GLOB '*start'")
    step = [f"compute{rank}", "Memcpy PtoP (Device -> Device)", "ncclDevKernel_Generic"]
    assert [it.name for it in work] == STEPS * step
    kernel, copy, collective = map(trace.args, work[-3:])
    assert (kernel["gpu"], kernel["device"]) == (card, rank)
    ends = copy["source_device"], copy["destination_device"]
    assert (copy["bytes"], ends) == (1000 + rank, (rank, (rank + 1) % 8))
    keys = ["group_rank", "group_size", "bytes", "sequence"]
    assert [collective[key] for key in keys] == [rank, 8, 1024, STEPS - 1]


def counters_of(card):
    """The stand-in for NVML gives each card figures of its own."""
    return {"Power": 300 * (1 + card), "NVLink sent": (1 + card) << 30}


@pytest.mark.parametrize("processes", [8, 1])
def test_kernels_counters_and_ranks_land_on_their_gpus(each, builds, processes):
    assert "nothing lost" in record(each, builds, processes)
    ours, trace = assert_perfetto_agrees(each, each.output)
    assert [it["gpu"] for it in ours["gpus"]] == sorted(CARDS)
    counters = {it["gpu"]: it for it in ours["counters"]}
    for rank, card in enumerate(CARDS):
        check_work(trace, rank, card)
        recorded = trace.gpu_counters(card)
        assert {name: set(recorded[name]) for name in counters_of(card)} == {
            name: {value} for name, value in counters_of(card).items()
        }
        reported = [counters[card][key] for key in ["power_w", "nvlink_sent_bytes_per_s"]]
        assert reported == pytest.approx(list(counters_of(card).values()))

    (total,) = ours["collectives"]
    assert (total["ranks"], total["paired"], total["wait_ns"]) == (8, 8 * STEPS, 70 * MS * STEPS)
    ranks = {it["gpu"]: it["rank"] for it in ours["ranks"]}
    (straggler,) = ours["stragglers"]
    assert (straggler["gpu"], straggler["cause"]) == (CARDS[LATE_RANK], "compute")
    summary = ours["findings"][kinds(ours["findings"]).index("straggler")]["summary"]
    if processes == 8:
        assert ranks == {card: rank for rank, card in enumerate(CARDS)}
        assert summary.startswith(f"Rank {LATE_RANK} arrives 10.0 ms late")
    else:
        # One process has one rank in the job, so its workers go by their GPUs.
        assert ranks == dict.fromkeys(CARDS, 0)
        assert summary.startswith(f"Rank 0, GPU {CARDS[LATE_RANK]} arrives 10.0 ms late")


def test_convert_selects_and_names_workers_by_their_ranks_in_the_communicator(lab, builds):
    record(lab, builds, processes=8)
    lab.gpufetto("convert", lab.output, "--ranks", f"{LATE_RANK},7", "-o", "two.pftrace")
    trace = lab.load(lab.folder / "two.pftrace")
    owners = "SELECT DISTINCT process.name, gpu FROM gpufetto_work JOIN process USING (upid)"
    assert {name.split(" (")[1]: gpu for name, gpu in trace.tuples(owners)} == {
        f"rank {rank})": CARDS[rank] for rank in [LATE_RANK, 7]
    }
    assert {trace.args(it)["last_rank"] for it in trace.work("name GLOB 'nccl*'")} == {LATE_RANK}
