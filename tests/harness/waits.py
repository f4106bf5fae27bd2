"""For tests of how long a program waits for us."""

from . import ROOT
from .build import SOURCES, compile_c


def counting(lab):
    """Makes a program print the milliseconds of its waits that ran out, as its last line."""
    library = compile_c(ROOT / "tests/waits_in_vain.c", lab.folder / "waits_in_vain.so")
    return ["sh", "-c", 'LD_PRELOAD="$0 $LD_PRELOAD" exec "$@"', library]


def waited(result):
    return int(result.stdout.splitlines()[-1])


def in_constructor(lab, line):
    """Python that runs `line` in a library's constructor, and so under the loader's lock."""
    library = compile_c(SOURCES / "constructor.c", lab.folder / "constructor.so")
    return (
        f"def construct(): {line}\n"
        "callback = c.CFUNCTYPE(None)(construct)\n"
        "os.environ['SIM_CONSTRUCTOR'] = str(c.cast(callback, c.c_void_p).value)\n"
        f"c.CDLL('{library}')\n"
    )
