"""The decoder's dense layers. They hold weights as the file does, and compute in float32."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jmoe.backends.matmul import grouped_matmul
from jmoe.backends.weights import QuantizedWeights
from jmoe.layers.experts import PackedVariable


class Linear(nnx.Module):
    """`[..., K]` to `[..., N]`. The kernel is a float `[K, N]`, or a packed stack of one matrix."""

    def __init__(
        self, kernel: jax.Array | QuantizedWeights, bias: jax.Array | None, dtype: np.dtype
    ):
        packed = isinstance(kernel, QuantizedWeights)
        self.kernel = PackedVariable(kernel) if packed else nnx.Param(kernel)
        self.bias = None if bias is None else nnx.Param(bias)
        self.dtype = dtype

    def __call__(self, x: jax.Array) -> jax.Array:
        rows, kernel = x.reshape(-1, x.shape[-1]), self.kernel.get_value()
        if isinstance(kernel, QuantizedWeights):
            y = grouped_matmul(rows, kernel, jnp.full(1, rows.shape[0]), dtype=self.dtype)
        else:
            elsewhere = functools.partial(_dot, dtype=self.dtype)
            y = lax.platform_dependent(rows, kernel, cpu=_dot_on_cpu, default=elsewhere)
        if self.bias is not None:
            y += self.bias.get_value().astype(jnp.float32)[None]
        return y.reshape(*x.shape[:-1], y.shape[-1])


class RMSNorm(nnx.Module):
    """Normalizes the last axis."""

    def __init__(self, scale: jax.Array, epsilon: float):
        self.scale = nnx.Param(scale)
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        scale = jnp.broadcast_to(self.scale.get_value().astype(jnp.float32), x.shape)
        return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon) * scale


def precision_of(dtype: np.dtype) -> lax.Precision:
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def _dot(rows: jax.Array, kernel: jax.Array, dtype: np.dtype) -> jax.Array:
    rows, kernel = rows.astype(dtype), kernel.astype(dtype)
    return jnp.dot(rows, kernel, precision=precision_of(dtype), preferred_element_type=jnp.float32)


def _dot_on_cpu(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """XLA:CPU copies a matrix in order to multiply by it, which for one row costs the most.

    So a single row is written out as multiply-adds along N, which read the matrix once, in place.
    """
    if rows.shape[0] != 1:
        return _dot(rows, kernel, np.dtype(np.float32))
    # Each term is one long run of memory, which the CPU prefetches. Eight such runs go fastest,
    # but sixteen leave half as many sums, and those of a large matrix do not fit a cache.
    runs = math.gcd(len(kernel), 8 if kernel.size <= 2**22 else 16)
    kernel = kernel.reshape(runs, -1, kernel.shape[1])
    inputs = lax.optimization_barrier(rows).reshape(runs, -1, 1)
    terms = (kernel[j].astype(jnp.float32) * inputs[j] for j in range(runs))
    sums = functools.reduce(operator.add, terms)
    return _dot(jnp.ones((1, len(sums)), jnp.float32), sums, np.dtype(np.float32))
