"""A machine with the stand-ins for CUDA, which every lab has."""

import struct

REMEDY = "pip install nvidia-cuda-cupti"
TRACING_LIBRARY = "CUPTI"
# All that a job without graphs says on CUPTI 13.0, when a late session ends before it does.
AFTER_A_SESSION = (
    "gpufetto: CUPTI stays attached, since detaching it can crash a job. That slows launch-bound"
    " work by about 6%; the setting finalize=on detaches it. CUPTI 13.0 will leak if the job makes"
    " a graph later. Install 13.4 or later (`pip install -U nvidia-cuda-cupti`)\n"
)

# The worker flushes CUPTI before it reads the threads' buffers, and so waits while this is held.
HOLD_WORKER = """
    import contextlib
    @contextlib.contextmanager
    def worker_held():
        cupti().sim_hold_flushes(1); wait_for(lambda: state().flushes_held)
        yield
        cupti().sim_hold_flushes(0)
        flushes = state().flushes; wait_for(lambda: state().flushes > flushes + 2)
    n = nvtx(); init()"""


def environment(builds):
    return {"LD_LIBRARY_PATH": f"{builds.cuda}/driver:{builds.cuda}/cuda-13"}


def with_nvml(builds, folder):
    """Returns the environment of a machine with NVML, whose first GPU draws 300 W."""
    state = folder / "nvml"
    state.write_bytes(struct.pack("6Q48x", 300_000, 1980, 0, 0, 1, 0))
    return {"SIM_NVML": str(state), "LD_LIBRARY_PATH": str(builds.cuda / "nvml")}


def without_tracing_library(env):
    return {"LD_LIBRARY_PATH": env["LD_LIBRARY_PATH"].split(":")[0], "SIM_NO_CUPTI": "1"}
