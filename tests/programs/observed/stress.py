"""Plays each scene while another thread samples it. It runs on 3.9 and later.

    stress.py SAMPLES

First each scene is played under `sys.settrace`, which writes the stacks that it can have to the
file `possible`. The samples go to one file for each scene. Three more files have those of a forked
child, of daemon threads that compete for the GIL, and of the shutdown beside those threads.
"""

import _thread
import dis
import gc
import json
import os
import pathlib
import sys
import threading
from functools import cache, partial
from operator import methodcaller

import scenes
from observer import Observer

ROUNDS = 20
# Python 3.9 has no event for a jump into the middle of a line, and a traced frame's `f_lineno` is
# that of its last event.
MISSES_LINES = sys.version_info < (3, 10)
possible = set()


@cache
def line_starts(code, _table):
    """Code objects can be equal although their line tables differ, so the key has the table too."""
    return list(dis.findlinestarts(code))[::-1]


def line_of(frame):
    if MISSES_LINES:
        for start, line in line_starts(frame.f_code, frame.f_code.co_lnotab):
            if start <= frame.f_lasti:
                return line
    return frame.f_lineno


def note(frame, _event, _argument):
    frame.f_trace_opcodes = MISSES_LINES
    stack = []
    while frame:
        code = frame.f_code
        stack.append((code.co_filename, getattr(code, "co_qualname", code.co_name), line_of(frame)))
        frame = frame.f_back
    possible.add((threading.get_native_id() == os.getpid(), tuple(stack[::-1])))
    return note


def trace_scenes(start_thread=_thread.start_new_thread):
    def start_traced(function, arguments):
        # These are C functions, so the thread starts with the same frames as an untraced one.
        calls = [partial(sys.settrace, note), partial(function, *arguments)]
        start_thread(list, (map(methodcaller("__call__"), calls),))

    _thread.start_new_thread = start_traced
    for scene in scenes.SCENES:
        # The first time fills the caches of the standard library.
        scene(2)
        sys.settrace(note)
        scene(2)
        sys.settrace(None)
    _thread.start_new_thread = start_thread
    pathlib.Path("possible").write_text(json.dumps(list(possible)))


def sample(name, observer, played, samples):
    observer.send(samples=samples)
    while not observer.has_answered():
        for scene in played:
            scene(ROUNDS)
    pathlib.Path(f"{name}.samples").write_text(observer.answers.readline())


def play_for_ever(scene):
    while True:
        scene(ROUNDS)


def main(total):
    samples = total // (len(scenes.SCENES) + 2) + 1
    # A collection could run finalizers on any line.
    gc.disable()
    trace_scenes()
    possible.clear()
    line_starts.cache_clear()
    observer = Observer()
    for scene in scenes.SCENES:
        sample(scene.__name__, observer, [scene], samples)
        gc.collect()
    if not (child := os.fork()):
        sample("forked_child", Observer(), [scenes.recursion, scenes.thread_churn], samples)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

    for scene in [scenes.recursion, scenes.generators, scenes.exec_churn]:
        threading.Thread(target=play_for_ever, args=[scene], daemon=True).start()
    observer.send(samples=samples, then_until_shutdown="shutdown.samples")
    pathlib.Path("daemons.samples").write_text(observer.answers.readline())


main(int(sys.argv[1]))
