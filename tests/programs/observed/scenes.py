"""Code whose frames are hard to read from another thread. It runs on 3.9 and later.

Each scene takes the same paths whenever it is played. Most have twins: two functions of one size
that are called in turn, so that each takes over the other's memory, and a torn read mixes them.
"""

import _thread
import asyncio
import difflib
import gc
import json
import os

from greenlet import greenlet


def left_leaf():
    return 1


def right_leaf():
    return 2


def through(function):
    return function()


def left():
    left_leaf()
    return through(left_leaf)


def right():
    right_leaf()
    return through(right_leaf)


def either(is_left):
    if is_left:
        return left_leaf()
    return right_leaf()


def descend(depth, function):
    if depth:
        return descend(depth - 1, function)
    return function()


def either_for_long(is_long):
    if is_long:
        for _ in range(30):
            pass
    else:
        is_long = not is_long


def tiny_calls(rounds):
    for _ in range(rounds * 10):
        either_for_long(True)
        either_for_long(False)
    for _ in range(rounds * 50):
        left_leaf()
        right_leaf()
    for _ in range(rounds * 20):
        either(True)
        either(False)
    for _ in range(rounds * 20):
        left()
        right()


def recursion(rounds):
    # The deepest of these needs more than one chunk of the data stack.
    for depth, times in [(3, rounds * 20), (25, rounds * 3), (250, rounds // 5 + 1)]:
        for _ in range(times):
            descend(depth, left)
            descend(depth, right)


class Twin:
    def __init__(self):
        left()

    @property
    def value(self):
        return right()

    def __getitem__(self, index):
        return left()

    def __del__(self):
        right()


def fail(function):
    raise ValueError(function())


def calls_from_c(rounds):
    for _ in range(rounds * 5):
        _ = Twin().value
        _ = Twin()[0]
        list(map(through, [left, left]))
        sorted([right, right], key=through)
        try:  # noqa: SIM105
            fail(left)
        except ValueError:
            pass


def produce(function):
    yield function()
    yield function()


def delegate(function):
    yield from produce(function)


def generators(rounds):
    for _ in range(rounds * 5):
        # This generator changes its caller each time that it is resumed.
        shared = produce(left_leaf)
        through(shared.__next__)
        next(shared)
        next(shared, None)
        for _ in delegate(left):
            right()
        sum(delegate(right))
        sum(left() for _ in range(3))


async def pause(function):
    function()
    await asyncio.sleep(0)
    function()


async def left_task(rounds):
    for _ in range(rounds):
        await pause(left)


async def right_task(rounds):
    for _ in range(rounds):
        await pause(right)


async def both_tasks(rounds):
    await asyncio.gather(left_task(rounds), right_task(rounds))


def coroutines(rounds):
    asyncio.run(both_tasks(rounds))


def left_greenlet(rounds, switch):
    for _ in range(rounds):
        # A call from C puts a frame on the C stack, which all greenlets share.
        list(map(through, [left, lambda: descend(3, switch), left]))


def right_greenlet(rounds, switch):
    for _ in range(rounds):
        list(map(through, [right, lambda: descend(3, switch), right]))


def greenlets(rounds):
    back = greenlet.getcurrent().switch
    first, second = greenlet(left_greenlet), greenlet(right_greenlet)
    while not second.dead:
        first.switch(rounds, back)
        second.switch(rounds, back)
        tiny_calls(1)


def template(function):
    for _ in range(20):
        function()


def made_function(name, line):
    """The code and its strings are new, and take over the memory of those made just before."""
    names = {"co_name": f"made_{name}", "co_filename": f"<made {name}>", "co_firstlineno": line}
    if hasattr(template.__code__, "co_qualname"):
        names["co_qualname"] = f"made_{name}"
    return type(template)(template.__code__.replace(**names), globals())


def exec_churn(rounds):
    for _ in range(rounds):
        made_function("a", 1000)(left)
        made_function("b", 1000)(right)
        made_function("b", 2000)(left)
        exec(compile("for _ in range(50): left()\n\n", "<made %s>" % "c", "exec"))  # noqa: UP031
        exec(compile("\n\nfor _ in range(50): right()", "<made %s>" % "d", "exec"))  # noqa: UP031


def in_thread(depth, done):
    descend(depth, left)
    tiny_calls(1)
    done.release()


def thread_churn(rounds):
    for _ in range(rounds // 5 + 1):
        locks = [_thread.allocate_lock() for _ in range(3)]
        for index, done in enumerate(locks):
            done.acquire()
            _thread.start_new_thread(in_thread, ([2, 30, 200][index], done))
        tiny_calls(1)
        for done in locks:
            done.acquire()


def forks(_rounds):
    if not (child := os.fork()):
        os._exit(0)
    tiny_calls(2)
    assert os.waitpid(child, 0)[1] == 0


TEXTS = [[f"line {number * step % 17} of the text" for number in range(12)] for step in (3, 5)]
TREE = {"a": [{"b": [1, 2.5, {"c": [None, "text"] * 3}]}] * 3}


def real_code(rounds):
    for _ in range(rounds // 20 + 1):
        list(difflib.ndiff(*TEXTS))
        for _ in range(20):
            "".join(json.JSONEncoder(indent=1).iterencode(TREE))
        gc.collect(0)


SCENES = [
    tiny_calls,
    recursion,
    calls_from_c,
    generators,
    coroutines,
    greenlets,
    exec_churn,
    thread_churn,
    forks,
    real_code,
]
