"""Puts the arrays that are read from a checkpoint on the attached device.

A CPU's memory is the host's. There, arrays are written straight into memory that JAX then adopts,
so nothing is compiled, and nothing is copied twice.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from jmoe.backends.targets import attached_device
from jmoe.formats.stacking import Arrays, is_traced, stack_experts

#: JAX adopts only memory that starts on a cache line.
_CACHE_LINE = 64
#: NumPy asks Linux for huge pages, and gets them where an array covers one whole.
_HUGE_PAGE = 2**21
#: Files hold matrices transposed. A strip of this many columns turns within a cache.
_STRIP = 512


def read_experts(count: int, read: Callable[[int], Arrays]) -> Arrays:
    """The arrays of `read(0)`, `read(1)`, ... stacked, with one expert at a time in scratch."""
    first = read(0)
    if attached_device().platform != "cpu" or is_traced(first):
        return stack_experts(count, lambda index: read(index) if index else first)
    stack = {name: _empty((count, *array.shape), array.dtype) for name, array in first.items()}
    for index in range(count):
        for name, array in (read(index) if index else first).items():
            _copy(np.asarray(array), stack[name][index, ...])
    return jax.device_put(stack)


def place(array: np.ndarray | jax.Array) -> jax.Array:
    """One array, such as a dense matrix, on the attached device."""
    if not isinstance(array, np.ndarray) or attached_device().platform != "cpu":
        return jax.device_put(array)
    out = _empty(array.shape, array.dtype)
    _copy(array, out)
    return jax.device_put(out)


def _empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _CACHE_LINE
    memory = np.empty(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(dtype).reshape(shape)


def _copy(source: np.ndarray, out: np.ndarray) -> None:
    bits = f"u{source.itemsize}"  # NumPy copies its own types faster than bfloat16.
    source, out = source.view(bits), out.view(bits)
    if source.ndim != 2 or source.flags.c_contiguous:
        out[...] = source
        return
    for start in range(0, source.shape[1], _STRIP):
        out[:, start : start + _STRIP] = source[:, start : start + _STRIP]
