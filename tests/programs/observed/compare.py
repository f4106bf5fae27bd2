"""Runs ../stacks.py, and has another thread read the stack at each probe. It runs on 3.9 and later.

It prints how many stacks were equal to Python's own, and fails at the first that is not.
"""

import os
import pathlib
import runpy
import sys
import threading
import types

from observer import Observer

observers, lock, compared = {}, threading.Lock(), []


def probe(is_finalizing=sys.is_finalizing):
    if is_finalizing():
        return
    frame, expected = sys._getframe().f_back, []
    while frame:
        name = getattr(frame.f_code, "co_qualname", frame.f_code.co_name)
        expected.insert(0, [frame.f_code.co_filename, name, frame.f_lineno])
        frame = frame.f_back
    with lock:
        if os.getpid() not in observers:
            observers[os.getpid()] = Observer()
        read = observers[os.getpid()].ask(thread=threading.get_native_id())["stack"]
    # The rest of the stack is this function, and what it was calling.
    if read[: len(expected)] != expected or read[len(expected)][1] != "probe":
        print(f"read {read}\nexpected {expected}", file=sys.stderr, flush=True)
        os._exit(1)
    compared.append(len(expected))


sys.setrecursionlimit(1100)
sys.modules["probe"] = types.SimpleNamespace(probe=probe)
sys.modules["cuda"] = types.SimpleNamespace(init=probe, launch=probe)
runpy.run_path(str(pathlib.Path(__file__).parent.parent / "stacks.py"))

# These need each form of a line table: long lines, and long steps forwards and backwards.
gap, long_line = "\n" * 700, "[" + "id(1), " * 300 + "probe()]"
call = f"max(probe() or 0,{gap}probe() or 0, key=lambda _: probe() or 0)"
exec(f"probe(){gap}{long_line}\nfor _ in 'ab':\n  {call}")
print(len(compared), max(compared))
