"""A machine with the stand-ins for CUDA, which every lab has."""

REMEDY = "pip install nvidia-cuda-cupti"
TRACING_LIBRARY = "CUPTI"


def environment(builds):
    return {"LD_LIBRARY_PATH": f"{builds.cuda}/driver:{builds.cuda}/cuda-13"}


def without_tracing_library(env):
    return {"LD_LIBRARY_PATH": env["LD_LIBRARY_PATH"].split(":")[0], "SIM_NO_CUPTI": "1"}
