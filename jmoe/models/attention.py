"""Causal grouped-query attention with RoPE, and its cache."""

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
        self, x: jax.Array, cache: Cache | None = None, start: jax.Array | int = 0
    ) -> tuple[jax.Array, Cache]:
        """`[..., T, H]` at the positions from `start` on. A cache must have room for them."""
        config, (*batch, length, _) = self.config, x.shape
        positions = start + jnp.arange(length, dtype=jnp.int32)
        queries = self._rotate(self._heads(self.query(x), self.query_norm), positions)
        keys = self._rotate(self._heads(self.key(x), self.key_norm), positions)
        values = self._heads(self.value(x), None)
        if cache is not None:
            keys = lax.dynamic_update_slice_in_dim(cache.keys, keys, start, -2)
            values = lax.dynamic_update_slice_in_dim(cache.values, values, start, -2)

        # Letters: key head, query head within its group, query, key, and place in a head.
        queries = queries.reshape(*batch, config.num_kv_heads, -1, length, config.head_size)
        precision = precision_of(config.dtype)
        scores = jnp.einsum("...hgqd,...hkd->...hgqk", queries, keys, precision=precision)
        visible = jnp.arange(keys.shape[-2], dtype=jnp.int32)[None] <= positions[:, None]
        visible = jnp.broadcast_to(visible, scores.shape)
        weights = jax.nn.softmax(jnp.where(visible, scores * config.attention_scale, -jnp.inf))
        mixed = jnp.einsum("...hgqk,...hkd->...qhgd", weights, values, precision=precision)
        return self.out(mixed.reshape(*batch, length, -1)), Cache(keys, values)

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

    def _rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """RoPE. Place `i` of a head's first half is paired with place `i` of its second."""
        half = self.config.head_size // 2
        rates = jnp.asarray(self.config.rope_theta ** -(np.arange(half) / half), jnp.float32)
        angles = lax.broadcast_to_rank(jnp.outer(positions.astype(jnp.float32), rates), x.ndim)
        cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
