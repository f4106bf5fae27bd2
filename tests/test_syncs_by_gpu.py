"""Tests that each synchronization counts for the GPU that it waited for, and only if it blocked."""

from harness import MS
from harness.report import named, report


def sources(lab, function):
    return named(report(lab, lab.output)["syncs"], function)["sources"]


def test_each_synchronization_counts_for_the_gpu_that_it_waited_for(each):
    # The first GPU has most of the work, and the host waits for the second.
    trace = each.record("""
        n = nvtx(); init()
        for _ in range(6):
            n.push(b"step")
            launch("slow", device=1, stream=8, duration=30 * MS)
            for _ in range(3): launch("quick", device=0, stream=7)
            sync_stream(8); sync_device(0); time.sleep(0.002); n.pop()""")
    gpu_of = dict(trace.tuples("SELECT DISTINCT name, gpu FROM gpufetto_work"))
    (slow,), (quick,) = [sources(each, f"cuda{it}Synchronize") for it in ["Stream", "Device"]]
    assert (slow["gpu"], slow["count"]) == (gpu_of["slow"], 6)
    assert (quick["gpu"], quick["count"]) == (gpu_of["quick"], 6)
    text = each.gpufetto("report", "--all", each.output).stdout
    assert f"cudaStreamSynchronize for GPU {gpu_of['slow']}" in text
    paths = {path["gpu"]: path for path in report(each, each.output)["critical_path"]}
    assert paths[gpu_of["slow"]]["compute_ns"] >= 30 * MS


def test_a_copy_that_stays_on_the_gpus_is_no_synchronization(lab):
    """NVIDIA's "API synchronization behavior" says that the host does not wait for those."""
    lab.record("""
        init()
        for api, kind in [("cudaMemcpyPeer_v4000", PEER_COPY), ("cudaMemcpy_v3020", COPY)]:
            launch(duration=20 * MS); call(api, works=[work(kind=kind, bytes=64)])""")
    assert [it["name"] for it in report(lab, lab.output)["syncs"]] == ["cudaMemcpy"]
