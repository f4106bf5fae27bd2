"""Tests which rank a process gets, when it is started as the usual launchers start workers."""

import json

import pytest
from harness import GPUFETTO

# This follows torch/multiprocessing/spawn.py's `start_processes`. The workers get the parent's
# environment as it is, and their index as an argument. A forked one would end with `_exit`, which
# loses the work of its last second.
SPAWN = """
    import multiprocessing
    def worker(index, all_started):
        all_started.wait(); {prologue}
        init(); launch(f"worker{{index}}"); sync(); all_started.wait(); c.CDLL(None).exit(0)
    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        barrier = context.Barrier(3)
        workers = [context.Process(target=worker, args=(it, barrier)) for it in range(3)]
        for it in workers: it.start()
        for it in workers: it.join(); assert it.exitcode == 0"""
# This follows Lightning's `_SubprocessScriptLauncher._call_children_scripts`. The first worker runs
# its own script again for each of the others. Here it starts its GPU only when they have ended.
LIGHTNING = """
    import subprocess
    os.environ.setdefault("NODE_RANK", "{node}")
    if "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = "0"
        for index in "12":
            env = os.environ | {{"LOCAL_RANK": index}}
            subprocess.run([sys.executable, "-S", __file__], env=env, check=True)
    init(); launch("worker" + os.environ["LOCAL_RANK"]); sync()"""
# This follows torchrun's `LocalElasticAgent._start_workers`, which sets both variables for each.
TORCHRUN = """
    import subprocess
    if len(sys.argv) == 1:
        variables = [{"RANK": str(it), "LOCAL_RANK": str(it)} for it in range(3)]
        command = [sys.executable, "-S", __file__, "worker"]
        workers = [subprocess.Popen(command, env=os.environ | it) for it in variables]
        sys.exit(max(it.wait() for it in workers))
    init(); launch("worker" + os.environ["LOCAL_RANK"]); sync()"""
# As measured with 1.3.8, the package setproctitle overwrites the variables that /proc shows.
SET_TITLE = """start, end = map(int, open("/proc/self/stat").read().split()[49:51]); \
[os.putenv(*it) for it in os.environ.items()]; c.memset(start, 0, end - start)"""


def ranks(trace):
    """Returns the rank in the name of each worker's process, in the order of the workers."""
    names = trace.column("""
        SELECT process.name FROM gpufetto_work AS work JOIN process USING (upid)
        ORDER BY work.name""")
    return [int(name.split("(rank ")[1][:-1]) if "rank" in name else None for name in names]


@pytest.mark.parametrize("variable", ["RANK", "SLURM_PROCID"])
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_spawned_workers_do_not_take_the_rank_that_they_inherit(lab, method, variable):
    trace = lab.record(SPAWN.format(method=method, prologue="pass"), env={variable: "0"})
    assert ranks(trace) == [None] * 3


def test_nor_do_workers_that_have_set_their_titles(lab):
    source = SPAWN.format(method="fork", prologue=SET_TITLE + "; all_started.wait()")
    assert ranks(lab.record(source, env={"SLURM_PROCID": "0"})) == [None] * 3


def test_a_rank_that_a_worker_sets_for_itself_counts(lab):
    source = SPAWN.format(method="spawn", prologue="os.environ['RANK'] = str(4 + index)")
    assert ranks(lab.record(source, env={"SLURM_PROCID": "1"})) == [4, 5, 6]


def test_lightnings_workers_on_the_first_node_go_by_their_local_ranks(lab):
    assert ranks(lab.record(LIGHTNING.format(node=0), env={"SLURM_PROCID": "0"})) == [0, 1, 2]


def test_a_local_rank_on_another_node_is_not_the_rank(lab):
    assert ranks(lab.record(LIGHTNING.format(node=1))) == [None] * 3


@pytest.mark.parametrize("pods_own", [{}, {"RANK": "0"}])
def test_torchruns_workers_keep_their_ranks(lab, pods_own):
    assert ranks(lab.record(TORCHRUN, env=pods_own)) == [0, 1, 2]


def test_wrappers_pass_a_rank_on_to_their_one_worker(lab):
    worker = [str(word) for word in lab.program("init(); launch(); sync()")]
    wrapper = lab.program(f"import subprocess; subprocess.run({worker}, check=True)")
    command = ["sh", "-c", '"$@" | cat', "sh", *wrapper]
    assert ranks(lab.record(command, env={"SLURM_PROCID": "5"})) == [5]


def test_a_workers_own_helper_does_not_share_its_rank(lab):
    source = """
        import subprocess
        init(); launch("helper" if sys.argv[1:] else "a worker"); sync()
        if not sys.argv[1:]: subprocess.run([sys.executable, "-S", __file__, "x"], check=True)"""
    assert ranks(lab.record(source, env={"RANK": "0", "LOCAL_RANK": "0"})) == [0, None]


@pytest.mark.parametrize("under", [[], [GPUFETTO, "run", "--"]], ids=["plain", "dormant"])
def test_ps_does_not_list_an_inherited_rank(lab, under):
    lab.need_namespaces()
    listing = f"index or os.system('{GPUFETTO} ps --json')"
    source = SPAWN.format(method="spawn", prologue=f"init(); all_started.wait(); {listing}")
    alone = ["unshare", "--pid", "--net", "--fork", "--mount-proc"]
    listed = lab.run(*alone, *under, *lab.program(source), env={"RANK": "0"}).stdout
    assert [process["rank"] for process in json.loads(listed)["processes"]] == [None] * 3
