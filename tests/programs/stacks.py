"""Launches from every kind of frame that CPython has. It runs on 3.9 and later."""

import asyncio
import atexit
import os
import sys
import threading

import cuda
from probe import probe


class Layer:
    def __init__(self):
        probe()

    @property
    def weight(self):
        return probe()

    def __getitem__(self, index):
        return (lambda: [probe() for _ in range(1)])()


def classes():
    # Often enough for the interpreter to specialize these calls, which changes their frames.
    for _ in range(100):
        layer = Layer()
        _ = layer.weight, layer[0]
    sorted([1, 2], key=lambda _: probe() or 0)


def generators():
    def inner():
        try:
            yield probe()
            yield probe()
        finally:
            probe()

    def outer():
        yield from inner()

    for _ in range(50):
        list(outer())
    suspended = outer()
    next(suspended)
    suspended.close()


def coroutines():
    async def numbers():
        yield probe()

    async def task():
        probe()
        await asyncio.sleep(0)
        async for _ in numbers():
            probe()

    async def both():
        await asyncio.gather(task(), task())

    asyncio.run(both())


def recurse(depth):
    return recurse(depth - 1) if depth else probe()


def threads():
    def work(depth):
        for more in range(50):
            recurse(depth + more % 3)

    started = [threading.Thread(target=work, args=[depth]) for depth in range(4)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


def churn():
    """Each function differs from the last in one way only, and mostly takes over its memory."""
    places = set()
    for number in range(600):
        file, name, before, inside = (number % 7 * (number // 150 == way) for way in range(4))
        source = "\n" * before + f"def f{name}():\n" + "\n" * inside + "    probe()"
        scope = {"probe": probe}
        exec(compile(source, f"made{file}.py", "exec"), scope)
        places.add(id(scope[f"f{name}"].__code__))
        scope.pop(f"f{name}")()
    assert len(places) < 100, "code objects were not reused"


def odd_names():
    class Text(str):
        pass

    for file in ["é.py", "名前.py", "🚀.py", Text("subclass.py"), "a;b\nc.py"]:
        code = compile("def größe(): probe()\ngröße()", file, "exec").replace(co_filename=file)
        exec(code, {"probe": probe})


def traced():
    def tracer(*_):
        return tracer

    sys.settrace(tracer)
    recurse(3)
    sys.settrace(None)


class Farewell:
    def __del__(self, probe=probe):
        probe()


child = os.fork()
cuda.init()
if not child:
    recurse(2)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
for scene in [classes, generators, coroutines, threads, churn, odd_names, traced]:
    scene()
recurse(950)
if not (child := os.fork()):
    # This child has no CUDA of its own, and must neither crash nor write to its parent's trace.
    cuda.launch()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
atexit.register(probe)
farewell = Farewell()
