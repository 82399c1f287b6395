"""The walk over routed rows in the order of their groups, for the forward and backward passes.

A pair is one choice of one token: pair `t * k + j` goes to group `ids[t, j]`.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.backends.protocol import Groups
from jmoe.backends.xla.portable import window

State = TypeVar("State")


def walk_tiles(
    ids: jax.Array,
    count: int,
    height: int,
    step: Callable[[State, jax.Array, jax.Array], tuple[State, jax.Array]],
    state: State,
) -> State:
    """`state` after `step` has done every pair that has a group.

    Args:
        ids: int32 `[T, k]`, in `[0, count]`, where `count` means no group.
        step: Takes the state, the next `[height]` pairs and their groups. It returns the new state
            and a `[height]` mask of the first few pairs, which it has done.
    """
    groups, pairs = sort_pairs(ids, count, padding=height)

    def advance(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        start, state = carry
        next_pairs = window(pairs, start, shape=(height,))
        # Already sorted, but XLA:CPU may run a loop that has no sort in it on a single thread.
        next_groups = lax.sort(window(groups, start, shape=(height,)))
        state, done = step(state, next_pairs, next_groups)
        return start + done.sum(dtype=jnp.int32), state

    return lax.while_loop(lambda carry: groups[carry[0]] < count, advance, (jnp.int32(0), state))[1]


def sort_pairs(ids: jax.Array, count: int, padding: int = 0) -> Sequence[jax.Array]:
    """The groups of all pairs in rising order, and those pairs; then `padding` with no group."""
    groups = jnp.pad(ids.ravel(), (0, padding), constant_values=count)
    return lax.sort((groups, jnp.arange(groups.size, dtype=jnp.int32)))


def ids_of_rows(groups: Groups, rows: int) -> jax.Array:
    """`[rows, 1]`: each row's group, or the number of groups for a row that is in none."""
    passed = count_up_to(groups.bounds, jnp.arange(rows, dtype=jnp.int32))
    return jnp.where(passed > 0, passed - 1, len(groups.bounds) - 1)[:, None]


def count_up_to(values: jax.Array, limits: jax.Array) -> jax.Array:
    """How many of the sorted `values` are at most each limit, in one fused pass."""
    # `searchsorted` with `compare_all`, which takes no symbolic length.
    return jax.vmap(lambda value: value <= limits)(values).sum(axis=0, dtype=jnp.int32)
