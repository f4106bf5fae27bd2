"""Judges whether a sampled stack is one that tests/programs/observed/scenes.py can have."""

import functools
import pathlib

# The scenes always take the same paths through these files. Other code, such as asyncio's, depends
# on timing.
REPEATABLE = ("/scenes.py", "<made ", "/difflib.py", "/json/encoder.py")
ELSEWHERE = ("", "", 0)


class PossibleStacks:
    def __init__(self, traced):
        """`traced` has each stack that `sys.settrace` saw, and whether it was the main thread's."""
        self.stacks = set()
        for is_main, frames in traced:
            path = outline(frames)
            # An instruction that cleans up after an exception or a loop may have no line.
            self.stacks.add((is_main, (*path[:-1], (*path[-1][:2], 0))))
            while path and (is_main, path) not in self.stacks:
                self.stacks.add((is_main, path))
                path = path[:-1]

    def allows(self, is_main, frames):
        others = [tuple(frame) for frame in frames if not is_repeatable(frame[0])]
        return (is_main, outline(frames)) in self.stacks and all(map(exists, others))


@functools.cache
def is_repeatable(file):
    return any(mark in file for mark in REPEATABLE)


def outline(frames):
    """Returns the frames, with one `ELSEWHERE` for each run of those that are not repeatable."""
    path = []
    for frame in frames:
        if is_repeatable(frame[0]):
            path.append(tuple(frame))
        elif path[-1:] != [ELSEWHERE]:
            path.append(ELSEWHERE)
    return tuple(path)


@functools.cache
def exists(frame):
    """Returns whether the frame's file defines such a function, and has such a line."""
    file, function, line = frame
    if file.startswith("<frozen ") or file == "<string>":
        return True
    if not pathlib.Path(file).is_file():
        return False
    source, name = pathlib.Path(file).read_text(), function.split(".")[-1]
    return line <= source.count("\n") and (name.startswith("<") or f"def {name}(" in source)
