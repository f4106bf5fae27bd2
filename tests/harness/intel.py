"""Gives the environment of a machine with Intel's real libraries and a stand-in for the driver."""

import re
import subprocess

from .build import SOURCES, built_once, compile_c
from .downloads import fetched

REMEDY = "pip install intel-pti"
TRACING_LIBRARY = "PTI"


def headers():
    return fetched("debian") / "root/usr/include"


def loader():
    return fetched("level-zero") / "env/lib/libze_loader.so.1"


def environment(builds, pti="1.2"):
    """Puts Level Zero on the library path, and that release of PTI in the Python environment."""
    return {
        "ZE_ENABLE_ALT_DRIVERS": str(driver(builds)),
        "LD_LIBRARY_PATH": str(loader().parent),
        "VIRTUAL_ENV": str(fetched(f"pti-{pti}")),
        "SIM_PTI_PROFILER": str(profiler(builds, pti)),
    }


def without_tracing_library(env):
    return env | {"VIRTUAL_ENV": ""}


@built_once
def driver(builds):
    text = "".join(path.read_text() for path in headers().glob("level_zero/ze[st]_ddi.h"))
    filled = re.findall(r"\nSYSMAN_TABLE\((\w+)", (SOURCES / "ze_sysman.c").read_text())
    tables = set(re.findall(r"ze[st]Get\w+ProcAddrTable(?=\()", text))
    tables -= {f"zesGet{name}ProcAddrTable" for name in filled}
    # The loader insists on the other tables for tools and system management too.
    empty = builds.folder / "ze_empty_tables.c"
    empty.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in tables))
    more = [empty, "-isystem", headers()]
    return compile_c(SOURCES / "ze_driver.c", builds.folder / "libze_standin.so", *more)


@built_once
def profiler(builds, pti):
    folder = fetched(f"pti-{pti}") / "lib"
    link = [folder / "libpti_view.so", f"-Wl,--disable-new-dtags,-rpath,{folder}"]
    output = builds.folder / f"pti-{pti}/libprofiler.so"
    return compile_c(SOURCES / "pti_profiler.c", output, *link)


def link_with_loader(source, output, *flags):
    link = [loader(), f"-Wl,-rpath-link,{loader().parent}"]
    return compile_c(source, output, "-isystem", headers(), *flags, *link)


@built_once
def level_zero_program(builds):
    return link_with_loader(SOURCES / "ze_program.c", builds.folder / "ze_program")


@built_once
def sycl_program(builds):
    sycl = fetched("sycl")
    output = builds.folder / "sycl_program"
    flags = ["-std=c++17", "-w", "-isystem", sycl / "include", f"-Wl,-rpath,{sycl}/lib"]
    inputs = [SOURCES / "sycl_program.cpp", sycl / "lib/libsycl.so"]
    subprocess.run(["c++", *flags, *inputs, "-o", output], check=True)
    return output


def waits(trace):
    """Returns the work and the call at the ends of each arrow to a wait, in the order of the work.

    PTI reports a wait twice, as a call and as a synchronization. The arrow may end on either.
    """
    return trace.tuples("""
        SELECT w.name AS work, call.name AS call
        FROM flow JOIN gpufetto_work w ON w.id = slice_out JOIN slice b ON b.id = slice_in
        JOIN slice call ON call.track_id = b.track_id AND call.name GLOB 'ze*Synchronize'
          AND b.ts = iif(b.name = 'resumed', call.ts + call.dur, call.ts)
        ORDER BY w.ts, call.ts""")
