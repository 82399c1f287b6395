"""Takes tokens to the devices that hold their experts, and brings the results back.

The routes run inside `shard_map`, over the expert axes `over`, with the same number of tokens on
each device. Each leaves room for every token to arrive at one device, so none is ever dropped.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.layers.sharding.axes import Names

#: `[T, H]` tokens, with `[T, k]` ids among all experts and weights, through this device's experts.
Compute = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_FEWEST_TOKENS = 128
_MOST_TRAFFIC = 0.5


def ragged_pays(platform: str, tokens: int, top_k: int, shards: int) -> bool:
    """Whether `by_ragged_all_to_all` is to be used, for this many tokens on each device.

    It takes five collectives where gathering takes four, sorts, and copies rows on both sides, so
    it must save at least half the traffic of a batch that is large enough for traffic to matter.

    GPUs are left out: XLA's default kernel for it is reported to corrupt gradients on JAX 0.11,
    and only flags that are marked unsupported avoid that kernel.
    """
    visited = 1 - (1 - 1 / shards) ** top_k  # The part of the devices that a token goes to.
    return platform == "tpu" and tokens >= _FEWEST_TOKENS and visited <= _MOST_TRAFFIC


def by_gathering(
    compute: Compute, x: jax.Array, ids: jax.Array, weights: jax.Array, over: Names
) -> jax.Array:
    """Every device sees every token. The result is float32."""
    y = compute(*lax.all_gather((x, ids, weights), over, tiled=True))
    return lax.psum_scatter(y.astype(jnp.float32), over, tiled=True)


def reduce_scatter_is_safe(platform: str) -> bool:
    """Under `jax.distributed`, CPUs use gloo, whose reduce-scatter now and then sums wrongly."""
    return platform != "cpu" or not jax.distributed.is_initialized()


def gathered(array: jax.Array, over: Names, platform: str) -> jax.Array:
    """The devices' arrays end to end. Each device's gradient is the sum of those of its part."""
    if reduce_scatter_is_safe(platform):
        return lax.all_gather(array, over, tiled=True)
    return _gathered_by_all_to_all(array, over)


def _gathered_by_all_to_all(array: jax.Array, over: Names) -> jax.Array:
    """As `all_gather`, whose gradient is a reduce-scatter. That of this ends in a local sum."""
    return lax.all_to_all(jnp.concatenate([array] * lax.axis_size(over)), over, 0, 0, tiled=True)


def by_all_to_all(
    compute: Compute, x: jax.Array, ids: jax.Array, weights: jax.Array, over: Names
) -> jax.Array:
    """As `by_gathering`, with the same traffic and no reduce-scatter."""
    shards = lax.axis_size(over)
    y = compute(*(_gathered_by_all_to_all(array, over) for array in (x, ids, weights)))
    parts = lax.all_to_all(y.astype(jnp.float32), over, 0, 0, tiled=True)
    return parts.reshape(shards, *x.shape).sum(axis=0)


def by_ragged_all_to_all(
    compute: Compute,
    x: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    over: Names,
    owners: jax.Array,
) -> jax.Array:
    """A token goes once to each device among its `[T, k]` `owners`. The result is float32.

    A sender lays its rows out by destination, with no gaps. A receiver keeps T rows for each
    sender, which fills the first of them.
    """
    (tokens, top_k), shards = ids.shape, lax.axis_size(over)
    most = min(top_k, shards)  # Devices that one token can visit.
    devices = jnp.arange(shards, dtype=jnp.int32)
    goes = (owners[None] == devices[:, None, None]).any(axis=2)  # [shards, T]
    sizes = goes.sum(axis=1, dtype=jnp.int32)
    starts = jnp.cumsum(sizes, dtype=jnp.int32) - sizes

    # The tokens that do not go to a device sort last, and name none of its experts. So the rows
    # that stay empty there are ignored.
    order = jnp.argsort(~goes, axis=1, stable=True)
    their_ids, their_weights, their_layout = (
        lax.all_to_all(array, over, 0, 0, tiled=True)
        for array in (ids[order], weights[order], jnp.stack([starts, sizes], axis=1))
    )
    their_starts, their_sizes = their_layout.T

    sent = jnp.argsort(~goes.reshape(-1), stable=True)[: tokens * most] % tokens
    arrived = lax.ragged_all_to_all(
        x[sent],
        jnp.zeros((shards * tokens, x.shape[1]), x.dtype),
        starts,
        sizes,
        jnp.full(shards, lax.axis_index(over) * tokens, jnp.int32),
        their_sizes,
        axis_name=over,
    )
    y = compute(arrived, their_ids.reshape(-1, top_k), their_weights.reshape(-1, top_k))
    returned = lax.ragged_all_to_all(
        y.astype(jnp.float32),
        jnp.zeros((len(sent), x.shape[1]), jnp.float32),
        devices * tokens,
        their_sizes,
        their_starts,
        sizes,
        axis_name=over,
    )

    rows = starts[:, None] + jnp.cumsum(goes, axis=1, dtype=jnp.int32) - 1
    rows = jnp.sort(jnp.where(goes, rows, len(sent)), axis=0)[:most]
    return returned.at[rows].get(mode="fill", fill_value=0).sum(axis=0)
