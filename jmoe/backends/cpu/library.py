"""Loads the library that installing jmoe builds from `cpu_kernels/`."""

import ctypes
import functools
import importlib.metadata
import itertools
import json
from pathlib import Path

import jax
from packaging.version import Version

OPERATIONS = ("jmoe_grouped_matmul", "jmoe_run_experts")

_FOLDER = Path(__file__).parent
_REMEDY = "install jmoe again, with GCC or Clang at hand"


class LibraryUnavailable(Exception):
    """Says why there is no library to call."""


def instruction_sets() -> tuple[str, ...]:
    """Those of the library's that this processor has, best first."""
    names = map(load().jmoe_instruction_set, itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def take_peak_scratch_bytes() -> int:
    """The most that the kernels held at once since this was last asked. XLA cannot see it."""
    return load().jmoe_take_peak_scratch_bytes()


@functools.cache
def load() -> ctypes.CDLL:
    """The library, with its handlers registered. This starts no device."""
    try:
        record = json.loads((_FOLDER / "build.json").read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise LibraryUnavailable(f"its library was never built; {_REMEDY}") from None
    if "failure" in record:
        raise LibraryUnavailable(f"its library was not built, as {record['failure']}; {_REMEDY}")
    # XLA refuses a handler from newer headers, and takes its whole CPU backend down with it.
    if Version(record["jaxlib"]) > Version(importlib.metadata.version("jaxlib")):
        raise LibraryUnavailable(f"its library needs jaxlib {record['jaxlib']} or later; {_REMEDY}")
    try:
        library = ctypes.CDLL(str(_FOLDER / "libkernels.so"))
    except OSError as error:
        raise LibraryUnavailable(f"its library does not load: {error}; {_REMEDY}") from error
    library.jmoe_instruction_set.argtypes = [ctypes.c_size_t]
    library.jmoe_instruction_set.restype = ctypes.c_char_p
    library.jmoe_take_peak_scratch_bytes.restype = ctypes.c_int64
    for name in OPERATIONS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return library
