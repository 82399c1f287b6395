"""Causal grouped-query attention with RoPE, and its cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jmoe.models.config import DecoderConfig
from jmoe.models.linear import Linear, RMSNorm, precision_of


class Cache(NamedTuple):
    """One layer's keys and values: float32 `[..., key heads, capacity, head size]`."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def empty(cls, config: DecoderConfig, capacity: int) -> "Cache":
        shape = (config.num_kv_heads, capacity, config.head_size)
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def grown(self, capacity: int) -> "Cache":
        more = ((0, 0), (0, capacity - self.keys.shape[-2]), (0, 0))
        return Cache(jnp.pad(self.keys, more), jnp.pad(self.values, more))


class Positions(NamedTuple):
    """Where T consecutive tokens lie in their sequence. All the blocks of a step share it.

    Attributes:
        start: The position of the first token.
        real: How many of the tokens are real, the rest being padding; None if all are.
        unused: How many of the first are needed only for their keys and values.
        cos: `[T, head size / 2]`, of RoPE's angles.
        sin: Likewise.
    """

    start: jax.Array
    real: jax.Array | None
    unused: jax.Array
    cos: jax.Array
    sin: jax.Array

    @classmethod
    def of(
        cls,
        config: DecoderConfig,
        length: int,
        start: jax.Array | int = 0,
        real: jax.Array | None = None,
    ) -> "Positions":
        half = config.head_size // 2
        rates = jnp.asarray(config.rope_theta ** -(np.arange(half) / half), jnp.float32)
        angles = jnp.outer((start + jnp.arange(length, dtype=jnp.int32)).astype(jnp.float32), rates)
        return cls(jnp.int32(start), real, jnp.int32(0), jnp.cos(angles), jnp.sin(angles))

    def rotate(self, x: jax.Array) -> jax.Array:
        """RoPE on `[..., T, D]`. Place `i` of a head's first half pairs with `i` of its second."""
        cos, sin = (lax.broadcast_to_rank(table, x.ndim) for table in (self.cos, self.sin))
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(
        self,
        config: DecoderConfig,
        *,
        query: Linear,
        key: Linear,
        value: Linear,
        out: Linear,
        query_norm: RMSNorm | None,
        key_norm: RMSNorm | None,
    ):
        self.config = config
        self.query, self.key, self.value, self.out = query, key, value, out
        self.query_norm, self.key_norm = query_norm, key_norm

    def __call__(
        self, x: jax.Array, cache: Cache | None = None, positions: Positions | None = None
    ) -> tuple[jax.Array, Cache]:
        """`[..., T, H]` at `positions`, by default from 0 on. A cache must have room for them."""
        config, (*batch, length, _) = self.config, x.shape
        positions = positions or Positions.of(config, length)
        queries = positions.rotate(self._heads(self.query(x, positions.real), self.query_norm))
        keys = positions.rotate(self._heads(self.key(x, positions.real), self.key_norm))
        values = self._heads(self.value(x, positions.real), None)
        if cache is not None:
            keys = lax.dynamic_update_slice_in_dim(cache.keys, keys, positions.start, -2)
            values = lax.dynamic_update_slice_in_dim(cache.values, values, positions.start, -2)

        mixed = self._mix(queries * config.attention_scale, keys, values, positions.start)
        mixed = mixed.swapaxes(-2, -3).reshape(*batch, length, -1)
        return self.out(mixed, positions.real), Cache(keys, values)

    def _mix(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, start: jax.Array
    ) -> jax.Array:
        """Each query's weighted mean of the values that it can see: `[..., heads, T, D]`."""
        # The queries of the heads that share a key head are the rows of one matrix.
        *_, length, size = queries.shape
        rows = queries.reshape(*keys.shape[:-2], -1, size)
        product = functools.partial(jnp.einsum, precision=precision_of(self.config.dtype))
        scores = product("...qd,...kd->...qk", rows, keys)
        position = start + jnp.arange(rows.shape[-2]) % length
        visible = jnp.arange(keys.shape[-2])[None] <= position[:, None]
        scores = jnp.where(jnp.broadcast_to(visible, scores.shape), scores, -jnp.inf)
        if length == 1:
            mixed = product("...qk,...kd->...qd", jax.nn.softmax(scores), values)
        else:  # Dividing last saves a pass over the scores.
            weights = jnp.exp(scores - scores.max(-1, keepdims=True))
            mixed = product("...qk,...kd->...qd", weights, values) / weights.sum(-1, keepdims=True)
        return mixed.reshape(queries.shape)

    def _heads(self, x: jax.Array, norm: RMSNorm | None) -> jax.Array:
        """`[..., T, heads * D]` to `[..., heads, T, D]`."""
        config = self.config
        if norm is not None and config.qk_norm == "whole":
            x = norm(x)
        x = x.reshape(*x.shape[:-1], -1, config.head_size)
        if norm is not None and config.qk_norm == "head":
            x = norm(x)
        if config.qkv_limit:
            x = jnp.clip(x, -config.qkv_limit, config.qkv_limit)
        return x.swapaxes(-2, -3)
