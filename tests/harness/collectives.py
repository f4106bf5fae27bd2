"""Collectives as Perfetto sees them."""

import textwrap


def kernels(trace, where="1"):
    """The args of each kernel that has a collective's, in the order of the launches."""
    rows = trace.rows(f"""
        SELECT id FROM gpufetto_collective JOIN gpufetto_work AS work USING (id)
        WHERE {where} ORDER BY launch_ts, work.ts""")
    return [trace.args(row) for row in rows]


def by_rank(trace):
    processes = "SELECT upid FROM process WHERE name GLOB '*rank *' ORDER BY name"
    return [kernels(trace, f"work.upid = {upid}") for upid in trace.column(processes)]


def seen(trace, keys):
    """Returns a tuple for each collective, of the args that `keys` names."""
    return [tuple(it.get(key) for key in keys.split()) for it in kernels(trace)]


def record_nccl(lab, builds, source, release="2.30", gpus=2, flags=()):
    """Records a program that calls the stand-in for NCCL.

    Our plugin is offered only where the driver can be found, so the driver is on the library path.
    """
    env = {"LD_LIBRARY_PATH": f"{builds.cuda}/driver", "SIM_NCCL": release, "SIM_GPUS": str(gpus)}
    program = f"import nccl; init()\n{textwrap.dedent(source)}\nsync()"
    return lab.record(program, *flags, env=env)
