"""Bounds the programs that calls outside `jit` leave behind, however many token counts they have.

JAX keeps a program for each shape. On a CPU each takes about 180 memory maps, and a process aborts
when it has used Linux's 65,530. So a function's first few shapes run as they are, and any later one
is padded to a bucket. That is done on the host, since on the device it too would compile.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np

from jmoe import _compat

Arrays = TypeVar("Arrays")
Jitted = Callable[..., object]

#: How many shapes get a program of their own, for each function and kind of weights.
EXACT_SHAPES = 16
#: Where a batch cannot be padded, a function's programs are dropped after this many new shapes.
KEPT_SHAPES = 32
_WIDEST_STEP = 4096  # Buckets are the powers of two up to this, and then its multiples.


_Shapes = collections.defaultdict[tuple[Jitted, Hashable], set[tuple[int, ...]]]
_exact: _Shapes = collections.defaultdict(set)
_kept: _Shapes = collections.defaultdict(set)


@dataclasses.dataclass(frozen=True)
class Padding:
    """Turns arrays whose first axes are `shape`, one place for each token, into `rows` rows."""

    shape: tuple[int, ...]
    rows: int

    def pad(self, arrays: Arrays) -> Arrays:
        """With rows of zeros after the tokens."""

        def pad_one(array: jax.Array) -> jax.Array:
            tokens, rest = math.prod(self.shape), array.shape[len(self.shape) :]
            padded = np.zeros((self.rows, *rest), array.dtype)
            padded[:tokens] = jax.device_get(array).reshape(tokens, *rest)
            return _placed_like(padded, array)

        return jax.tree.map(pad_one, arrays)

    def mask(self, mask: jax.Array | None) -> jax.Array:
        """`[rows]` booleans: false for the new rows, and wherever the caller's `mask` is."""
        real = np.ones(self.shape, bool) if mask is None else jax.device_get(mask) != 0
        return self.pad(jax.device_put(real))

    def cut(self, arrays: Arrays) -> Arrays:
        """The inverse of `pad`."""

        def cut_one(array: jax.Array) -> jax.Array:
            own = jax.device_get(array)[: math.prod(self.shape)]
            return _placed_like(own.reshape(*self.shape, *array.shape[1:]), array)

        return jax.tree.map(cut_one, arrays)


def padding_for(
    function: Jitted, owner: Hashable, shape: tuple[int, ...], arguments: object
) -> Padding | None:
    """How to pad a batch before calling `function`, or None to pass it as it is.

    The answer for a shape never changes, so neither do the last bits of a repeated call.

    Args:
        owner: Tells apart the kinds of weights, each of which has programs of its own.
        shape: The axes that count tokens.
        arguments: A pytree of the call's arrays.
    """
    if math.prod(shape) in (0, 1):  # First, so that decoding does not pay for hashing `owner`.
        return None
    exact = _exact[function, owner]
    if shape in exact:
        return None
    if _compat.is_tracing() or any(map(_is_spread, jax.tree.leaves(arguments))):
        limit_programs(function, owner, shape)
        return None
    if len(exact) < EXACT_SHAPES:
        exact.add(shape)
        return None
    tokens = math.prod(shape)
    step = min(1 << (tokens - 1).bit_length(), _WIDEST_STEP)
    return Padding(shape, step * math.ceil(tokens / step))


def limit_programs(function: Jitted, owner: Hashable, shape: tuple[int, ...]) -> None:
    """For a call that the host cannot pad, as on a mesh or under `jax.grad` with no `jit`."""
    kept = _kept[function, owner]
    if shape not in kept and len(kept) >= KEPT_SHAPES:
        kept.clear()
        function.clear_cache()  # type: ignore[attr-defined]
    kept.add(shape)


def _is_spread(array: object) -> bool:
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def _placed_like(values: np.ndarray, array: jax.Array) -> jax.Array:
    is_committed = isinstance(array, jax.Array) and array.committed
    return jax.device_put(values, array.sharding if is_committed else None)
