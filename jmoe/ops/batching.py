"""Cuts long batches into chunks, and folds `vmap` into the batch that is already there."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.export import is_symbolic_dim

from jmoe import _compat

SCRATCH_LIMIT = 2**30
"""The temporary bytes that one call aims to stay under, however many tokens it has."""

_CHUNK_MULTIPLE = 128


def in_chunks(
    compute: Callable[[Callable[[jax.Array], jax.Array], jax.Array | int], jax.Array],
    rows: int,
    bytes_per_row: int,
) -> jax.Array:
    """All `rows` rows of a result, computed in as few equal chunks as the scratch limit allows.

    `compute(take, start)` returns the chunk that begins at row `start`; `take` cuts the same rows
    out of any array. `rows` may be symbolic, as in an exported program.
    """
    most = max(SCRATCH_LIMIT // bytes_per_row, 1)
    if min_dim(rows, most) == rows:  # For symbolic rows, only if that holds for every value.
        return compute(lambda array: array, 0)
    multiple = _CHUNK_MULTIPLE if most >= _CHUNK_MULTIPLE else 1
    count = -(-rows // (most - most % multiple))
    if is_symbolic_dim(rows):
        # The bounds change no value. They let JAX prove that a chunk fits, and is not empty.
        size = min_dim(min_dim(max_dim(-(-rows // count), 1), most), rows)
    else:
        size = -(-rows // (count * multiple)) * multiple

    def chunk(start: jax.Array) -> jax.Array:
        return compute(lambda array: jax.lax.dynamic_slice_in_dim(array, start, size), start)

    def step(out: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        return jax.lax.dynamic_update_slice_in_dim(out, chunk(start), start, 0), None

    # The last chunk overlaps the one before it, where padding would copy the whole batch.
    starts = jnp.minimum(jnp.arange(count, dtype=jnp.int32) * size, rows - size)
    like = jax.eval_shape(chunk, starts[0])
    out = _compat.vary(jnp.zeros((rows, *like.shape[1:]), like.dtype), _compat.varying_axes(like))
    return jax.lax.scan(step, out, starts)[0]


def fold_vmap(
    function: Callable[[Any, Any], Any],
    widen: Callable[[Any, int], Any] = lambda shared, copies: shared,
) -> Callable[[Any, Any], Any]:
    """`function(rows, shared)`, which `vmap` calls once, with each row's copies side by side.

    `widen(shared, copies)` adapts what is shared to that many copies of each row. If `vmap` maps
    over what is shared too, there is nothing to fold, and the calls run one after another.
    """
    folding = jax.custom_batching.custom_vmap(function)

    @folding.def_vmap
    def rule(size: int, batched: Any, rows: Any, shared: Any) -> tuple[Any, Any]:
        if size == 0 or any(jax.tree.leaves(batched[1])):
            arguments, mapped = (rows, shared), tuple(batched)

            def one(sliced: Any) -> Any:
                return folding(*jax.tree.map(lambda a, s: a if s is None else s, arguments, sliced))

            slices = jax.tree.map(lambda a, m: a if m else None, arguments, mapped)
            return _all_mapped(jax.lax.map(one, slices))

        def fold(array: jax.Array, mapped: bool) -> jax.Array:
            if not mapped:
                return jnp.repeat(array, size, axis=0)
            return array.swapaxes(0, 1).reshape(-1, *array.shape[2:])

        def unfold(array: jax.Array) -> jax.Array:
            return array.reshape(-1, size, *array.shape[1:]).swapaxes(0, 1)

        out = folding(jax.tree.map(fold, rows, batched[0]), widen(shared, size))
        return _all_mapped(jax.tree.map(unfold, out))

    return folding


def _all_mapped(out: Any) -> tuple[Any, Any]:
    return out, jax.tree.map(lambda _: True, out)
