"""Two ways to multiply rows by one expert's matrix. Both give float32 `[rows, N]`."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jmoe.backends.xla import portable
from jmoe.formats.packed import PackedWeights

#: `(x, weights, expert)` to `x @ weights[expert]`, leaving out any permutation and expert scale.
Product = Callable[[jax.Array, PackedWeights, jax.Array], jax.Array]

_add = functools.partial(functools.reduce, operator.add)


def project(x: jax.Array, weights: PackedWeights, expert: jax.Array, product: Product) -> jax.Array:
    """`x @ weights[expert]`."""
    if weights.format.permuted:
        x = jnp.take(x, portable.of_expert(weights.arrays["permutation"], expert), 1, mode="clip")
    y = product(x, weights, expert)
    if weights.format.expert_scale:
        y *= portable.of_expert(weights.arrays["expert_scales"], expert)
    return y


@functools.partial(jax.jit, static_argnames=("dtype", "panel_size", "on_cpu"))
def expanded_product(
    x: jax.Array,
    weights: PackedWeights,
    expert: jax.Array,
    *,
    dtype: DTypeLike,
    panel_size: int,
    on_cpu: bool,
) -> jax.Array:
    """Expands the matrix to `dtype`, about `panel_size` weights at a time, for an ordinary dot."""
    format, codes, k, n = weights.format, weights.arrays["codes"], weights.k, weights.n
    per_word, (block_k, _) = portable.codes_per_word(format), format.block_shape(k, n)
    width = min(n, 64 * math.ceil(n / 64 / math.ceil(k * n / panel_size)))
    x = x.astype(dtype)
    scales, zeros = portable.block_parameters(weights, expert)
    truncated = on_cpu and dtype == jnp.bfloat16 and format.is_quantized
    if truncated and scales is not None:
        scales *= portable.HALF_A_PLACE_UP
    # Each scale serves many weights: without the barrier it would be decoded again for each.
    blocks = lax.optimization_barrier((scales, zeros))

    def multiply(start: portable.Position) -> jax.Array:
        def for_each_input(blocks: jax.Array) -> jax.Array:
            blocks = portable.window(blocks, 0, start, shape=(len(blocks), width))
            return jnp.repeat(blocks, block_k, axis=0)[:k]

        scale, zero = jax.tree.map(for_each_input, blocks)
        words = portable.window(codes, expert, 0, start, shape=(1, codes.shape[1], width))[0]
        words = jnp.repeat(words, per_word, axis=0)[:k]
        position = jnp.arange(k, dtype=jnp.uint32)[:, None] % per_word
        if on_cpu and format.element in portable.GAINS:
            panel = portable.decode_for_cpu(words, position, format, zero)
            panel *= portable.GAINS[format.element]
        else:
            panel = portable.decode(words, position, format, zero)
        panel = panel if scale is None else panel * scale
        panel = portable.truncate_to_bfloat16(panel) if truncated else panel.astype(dtype)
        return _plain_dot(x, panel) if on_cpu else _any_dot(x, panel)

    if width == n:
        return multiply(0)
    # The last panel ends at the edge, so it may repeat columns of the one before.
    ys = lax.map(multiply, np.minimum(np.arange(0, n, width, dtype=np.int32), n - width))
    whole = ys[:-1].swapaxes(0, 1).reshape(len(x), -1)
    return jnp.concatenate([whole, ys[-1, :, -n % width :]], axis=1)


def can_stream(weights: PackedWeights) -> bool:
    """Whether `streamed_product` applies: every word is full, and lies within one block."""
    block_k, _ = weights.format.block_shape(weights.k, weights.n)
    return math.gcd(weights.k, block_k) % portable.codes_per_word(weights.format) == 0


@functools.partial(jax.jit, static_argnames="unroll")
def streamed_product(
    x: jax.Array, weights: PackedWeights, expert: jax.Array, *, unroll: int
) -> jax.Array:
    """Multiplies a single row by codes as they stream from memory, on a CPU, in float32.

    XLA:CPU vectorizes an elementwise loop well and a reduction badly. So each step, of up to
    `unroll` inputs that share a scale, is written out as multiply-adds along N, and a small dot
    then sums the steps.

    Every term keeps the shape in which its words are read, `[1, steps, 1, N]`. With a reshape in
    each term, XLA would pass the masks and shifts to the loop as variables.
    """
    format, k, n = weights.format, weights.k, weights.n
    per_word, (block_k, _) = portable.codes_per_word(format), format.block_shape(k, n)
    step = math.gcd(k, block_k, max(unroll, per_word))
    steps = k // step
    codes = weights.arrays["codes"].reshape(-1, steps, step // per_word, n)
    inputs = lax.optimization_barrier(x.astype(jnp.float32)).reshape(1, steps, step, 1)
    scale, zero = jax.tree.map(
        lambda blocks: jnp.repeat(blocks, block_k // step, axis=0)[None, :steps, None],
        portable.block_parameters(weights, expert),
    )

    def word_sum(first: int) -> jax.Array:
        words = portable.window(codes, expert, 0, first // per_word, shape=(1, steps, 1, n))
        return _add(
            portable.decode_for_cpu(words, j, format, zero) * lax.index_in_dim(inputs, first + j, 2)
            for j in range(per_word)
        )

    sums = _add(map(word_sum, range(0, step, per_word)))
    if scale is not None:
        sums = sums * portable.GAINS.get(format.element, 1) * scale
    # Ones that depend on the expert are batched by `vmap`; constant ones would transpose the sums.
    return _dot(jnp.full((1, steps), expert >= 0, jnp.float32), sums.reshape(steps, n))


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return lax.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def _plain_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A dot that nothing is folded into.

    XLA:CPU runs a bfloat16 dot only in its matrix library. If the dot changes after the library
    has accepted it, say by absorbing a transpose, it compiles and then fails when it runs.
    """
    return lax.optimization_barrier(_dot(*lax.optimization_barrier((a, b))))


def _any_dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A dot that accelerators may fuse as they like, and that a CPU can still run."""
    if a.dtype == jnp.float32:
        return _dot(a, b)
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: _dot(a.astype(jnp.float32), b.astype(jnp.float32)), default=_dot
    )
