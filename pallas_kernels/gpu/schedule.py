"""Turns groups of rows, or routed tokens, into the kernel's list of tiles.

The list is int32 `[3, most tiles + 1]`. A column holds a tile's expert, first row and row count;
the last column holds, at its top, how many tiles there are. At decode every launch counts, so all
of this is comparisons and sums, which XLA fuses, instead of sorts, scans and scatters.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Ranking by comparing every two (token, expert) pairs beats a sort up to this many.
_MOST_COMPARED = 2048


def _sum(where: jax.Array, values: jax.Array | int = 1) -> jax.Array:
    return jnp.where(where, values, 0).sum(axis=-1, dtype=jnp.int32)


def _iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def group_tiles(bounds: jax.Array, first_expert: jax.Array, *, rows: int, height: int) -> jax.Array:
    """Cuts each group `bounds[g]:bounds[g + 1]` of at most `rows` rows in all into tiles."""
    groups = len(bounds) - 1
    most = min(rows, (rows + groups * (height - 1)) // height)
    group, tile = _iota(groups)[None], _iota(most + 1)[:, None]
    starts, ends = bounds[None, :-1], bounds[None, 1:]
    counts = lax.div(ends - starts + (height - 1), np.int32(height))
    nth = tile - _sum(group < group.T, counts)[None]
    start = starts + nth * height
    fields = (first_expert + group, start, jnp.minimum(ends - start, height))
    values = lax.select_n(
        jnp.broadcast_to(_iota(3)[:, None, None], (3, *start.shape)),
        *(jnp.broadcast_to(field, (3, *start.shape)) for field in fields),
    )
    values = jnp.where(((nth >= 0) & (nth < counts))[None], values, 0)
    return jnp.where((tile == most)[None], counts[None], values).sum(axis=-1, dtype=jnp.int32)


def pair_tiles(ids: jax.Array, first_expert: jax.Array, *, experts: int) -> jax.Array:
    """A tile for each of `ids`, in place: for batches so small that few share an expert."""
    pair = _iota(len(ids) + 1)
    ids = jnp.pad(ids, (0, 1))
    expert = jnp.where(pair < len(pair) - 1, first_expert + ids, pair)
    return jnp.stack([expert, pair, (ids < experts).astype(jnp.int32)])


def sort_pairs(ids: jax.Array, *, experts: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Groups `ids [P]` by expert; an id equal to `experts` goes last, outside every group.

    Returns:
        The pair at each sorted row, the sorted row of each pair, and the groups' bounds.
    """
    pair = _iota(len(ids))
    bounds = _sum(ids[None] < _iota(experts + 1)[:, None])
    if len(ids) <= _MOST_COMPARED:
        keys = ids * len(ids) + pair
        row = _sum(keys[None] < keys[:, None])
        return _sum(row[None] == pair[:, None], pair[None]), row, bounds
    _, order = lax.sort((ids, pair), num_keys=1)
    row = jnp.empty_like(pair).at[order].set(pair, unique_indices=True, mode="promise_in_bounds")
    return order, row, bounds
