"""A GPU tracer native to Perfetto.

>>> with gpufetto.record("step.pftrace"):
...     with gpufetto.range("forward"):
...         loss = model(batch)
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from . import _library

__all__ = ["Error", "counter", "is_recording", "mark", "range", "record", "register", "trigger"]

_Function = TypeVar("_Function", bound="Callable[..., Any]")


class Error(Exception):
    """A recording could not be started or finished."""


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str], settings: str = "", *, operators: bool = False
) -> Iterator[None]:
    """Records this process's GPU work and ranges to the file at `path`.

    In `path`, %r is the rank, %p the pid, %h the host and %% a percent sign. If the trace
    cannot have that name, for example because another recording is using it, the trace is
    saved under another name, which is printed on standard error.

    CUDA may already be running. `settings` are KEY=VALUE pairs separated by spaces.
    With `operators`, each kernel is labelled with the PyTorch operator that launched it.
    """
    pid = os.getpid()
    if operators:
        settings = f"operators=on {settings}"
    handle = _library.releasing_gil().gpufetto_record(os.fsencode(path), _library.encode(settings))
    _check(handle != 0)
    try:
        with _serve_nvtx():
            yield
    finally:
        # A forked child also leaves this block, but the recording belongs to its parent.
        if os.getpid() == pid:
            _check(_library.releasing_gil().gpufetto_finish(handle) == 0)


def register(settings: str = "") -> None:
    """Makes this process a dormant data source of `traced`, which need not be running yet."""
    _check(_library.releasing_gil().gpufetto_register(_library.encode(settings)) == 0)


class range(contextlib.ContextDecorator):
    """A range on this thread, as a context manager or a decorator.

    It is also drawn on the GPU, over the work launched inside it. In code that
    `torch.compile` traces it does nothing, since a call there would break the graph.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        if not _is_being_compiled():
            _library.holding_gil().gpufetto_range_push(_library.encode(self._name))

    def __exit__(self, *exception: object) -> None:
        if not _is_being_compiled():
            _library.holding_gil().gpufetto_range_pop()

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def inside_range(*args: object, **keywords: object) -> object:
            # Dynamo can enter a context manager only if it has traced its construction.
            with range(self._name) if _is_being_compiled() else self:
                return function(*args, **keywords)

        return cast(_Function, inside_range)


def mark(name: str) -> None:
    """Marks this moment on this thread, except in code that `torch.compile` traces."""
    if not _is_being_compiled():
        _library.holding_gil().gpufetto_mark(_library.encode(name))


def counter(name: str, value: float) -> None:
    """Sets the process's counter track called `name`."""
    _library.holding_gil().gpufetto_counter(_library.encode(name), float(value))


def trigger(name: str) -> None:
    """Has `record --last` save, and fires a trigger in the `traced` sessions that wait for `name`.

    The second needs `register`, or `gpufetto run`.
    """
    _library.holding_gil().gpufetto_trigger(_library.encode(name))


def is_recording() -> bool:
    """Returns whether any session is recording."""
    return bool(_library.holding_gil().gpufetto_is_recording())


def _check(succeeded: bool) -> None:
    if not succeeded:
        raise Error(_library.releasing_gil().gpufetto_last_error().decode(errors="replace"))


@contextlib.contextmanager
def _serve_nvtx() -> Iterator[None]:
    """Names our library as the NVTX tool during the block, unless another tool is named.

    A library reads the variable at its first NVTX call, and remembers what it found.
    """
    name = "NVTX_INJECTION64_PATH"
    is_ours = name not in os.environ
    os.environ.setdefault(name, _library.PATH)
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(name, None)


def _is_being_compiled() -> bool:
    """Returns whether Dynamo, the front end of `torch.compile`, is tracing the caller.

    As it traces, Dynamo replaces the call of `is_dynamo_compiling` with True.
    """
    is_tracing = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    return is_tracing is not None and bool(is_tracing())
