"""Portable weights back to floats."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe.formats.elements import MINIFLOATS, decode_scales
from jmoe.formats.packed import PackedWeights, from_blocks, to_blocks, unpack_fields
from jmoe.formats.spec import FLOAT_DTYPES

__all__ = ["decode_scales", "dequantize"]


def dequantize(packed: PackedWeights, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The logical `[E, K, N]` weights, computed in int32 and float32 and rounded once.

    Any permutation is undone. XLA may flush float scales and results below 2^-126 to zero.
    """
    if jnp.dtype(dtype) not in FLOAT_DTYPES.values():
        raise ValueError(f"dtype is {jnp.dtype(dtype)}; it should be float32, bfloat16 or float16")
    return _dequantize(packed, jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(packed: PackedWeights, dtype: DTypeLike) -> jax.Array:
    if not packed.format.is_quantized:
        return packed.arrays["codes"].astype(dtype)
    return jax.vmap(lambda a: _matrix(dataclasses.replace(packed, arrays=a), dtype))(packed.arrays)


def _matrix(expert: PackedWeights, dtype: DTypeLike) -> jax.Array:
    """`[K, N]` from one expert's arrays."""
    arrays, format = expert.arrays, expert.format
    fields = to_blocks(unpack_fields(arrays["codes"], format.bits, expert.k), format)
    if format.zero_points:
        zero = arrays["zero_points"].astype(jnp.int32)[:, None, :, None]
        values = (fields.astype(jnp.int32) - zero).astype(jnp.float32)
    elif format.is_integer:
        values = (fields.astype(jnp.int32) - 2 ** (format.bits - 1)).astype(jnp.float32)
    else:
        values = MINIFLOATS[format.element].decode(fields)
    scales = arrays["scales"][:, None, :, None]
    if format.scale == "e8m0":
        # 2^-127 would be flushed to zero, though most of its multiples are normal numbers.
        values, scales = jnp.where(scales == 0, values / 2, values), jnp.maximum(scales, 1)
    values *= decode_scales(scales, format)
    if format.expert_scale:
        values *= arrays["expert_scales"]
    weights = from_blocks(values.astype(dtype), expert.k, expert.n)
    return weights[jnp.argsort(arrays["permutation"])] if format.permuted else weights
