"""Loads the C API of the shared library that lies beside this file."""

import ctypes
import functools
import os
from ctypes import c_char_p, c_double, c_int, c_uint64

# Under `gpufetto record` or `run` the injected copy does the tracing, so no other is needed.
PATH = os.environ.get("GPUFETTO_LIBRARY") or os.path.join(
    os.path.dirname(os.path.abspath(__file__)), "libgpufetto.so"
)


@functools.cache
def releasing_gil() -> ctypes.CDLL:
    """Returns the functions that may take milliseconds. Other Python threads run meanwhile."""
    library = ctypes.CDLL(PATH)
    library.gpufetto_record.argtypes = [c_char_p, c_char_p]
    library.gpufetto_record.restype = c_uint64
    library.gpufetto_finish.argtypes = [c_uint64]
    library.gpufetto_register.argtypes = [c_char_p]
    library.gpufetto_last_error.restype = c_char_p
    return library


@functools.cache
def holding_gil() -> ctypes.PyDLL:
    """Returns the functions that take nanoseconds. Releasing the GIL would cost far more."""
    library = ctypes.PyDLL(PATH)
    library.gpufetto_counter.argtypes = [c_char_p, c_double]
    library.gpufetto_is_recording.restype = c_int
    return library


def encode(text: str) -> bytes:
    return text.replace("\0", "\ufffd").encode(errors="replace")
