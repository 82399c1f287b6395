"""Two ways to multiply rows by one expert's matrix. Both give float32 `[rows, N]`."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.backends.xla import portable
from jmoe.formats.packed import PackedWeights

BlockProduct = Callable[[jax.Array, PackedWeights, jax.Array], jax.Array]


def project(
    x: jax.Array, weights: PackedWeights, expert: jax.Array, product: BlockProduct
) -> jax.Array:
    """`x @ weights[expert]`, around a `product` that knows only codes and blocks."""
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
    dtype: np.dtype,
    panel_size: int,
    on_cpu: bool,
) -> jax.Array:
    """Expands the matrix to `dtype`, about `panel_size` weights at a time, for an ordinary dot."""
    format, codes, k, n = weights.format, weights.arrays["codes"], weights.k, weights.n
    panels = min(n, -(-k * n // panel_size))
    width = min(n, -(-n // (64 * panels)) * 64)
    panels = -(-n // width)
    x = x.astype(dtype)
    if format.is_quantized:
        # Each scale serves many weights: without the barrier it would be decoded for each.
        blocks = lax.optimization_barrier(portable.block_parameters(weights, expert))

    def expand(start: portable.Position) -> jax.Array:
        words = portable.window(codes, expert, 0, start, shape=(1, codes.shape[1], width))[0]
        if not format.is_quantized:
            return words

        def for_each_input(blocks: jax.Array) -> jax.Array:
            blocks = portable.window(blocks, 0, start, shape=(len(blocks), width))
            return jnp.repeat(blocks, format.block_shape(k, n)[0], axis=0)[:k]

        scales, zero = jax.tree.map(for_each_input, blocks)
        per_word = portable.codes_per_word(format)
        words = jnp.repeat(words, per_word, axis=0)[:k]
        position = jnp.arange(k, dtype=jnp.uint32)[:, None] % per_word
        if on_cpu and not format.is_integer:
            return (
                portable.decode_for_cpu(words, position, format, zero)
                * portable.gain(format)
                * scales
            )
        return portable.decode(words, position, format, zero) * scales

    def multiply(start: portable.Position) -> jax.Array:
        return _dot(x, expand(start).astype(dtype))

    if panels == 1:
        return multiply(0)
    # The last panel ends at the edge, so it may repeat columns of the one before.
    ys = lax.map(multiply, np.minimum(np.arange(panels, dtype=np.int32) * width, n - width))
    whole = ys[:-1].swapaxes(0, 1).reshape(len(x), -1)
    return jnp.concatenate([whole, ys[-1, :, panels * width - n :]], axis=1)


def can_stream(weights: PackedWeights) -> bool:
    """Whether `streamed_product` applies: every word is full, and lies within one block."""
    return _run_length(weights) % portable.codes_per_word(weights.format) == 0


@functools.partial(jax.jit, static_argnames="unroll")
def streamed_product(
    x: jax.Array, weights: PackedWeights, expert: jax.Array, *, unroll: int
) -> jax.Array:
    """Multiplies a single row by codes as they stream from memory, on a CPU, in float32.

    XLA:CPU vectorizes an elementwise loop well and a reduction badly. So each step of `unroll`
    inputs is written out as multiply-adds along N, and a small dot then sums the steps.
    """
    format, k, n = weights.format, weights.k, weights.n
    per_word = portable.codes_per_word(format)
    step = math.gcd(k, max(unroll, per_word))
    run = math.gcd(step, _run_length(weights))
    steps = k // step
    codes = weights.arrays["codes"].reshape(-1, steps, step // per_word, n)
    inputs = lax.optimization_barrier(x.astype(jnp.float32)).reshape(1, steps, step, 1)

    def for_each_run(blocks: jax.Array) -> jax.Array:
        runs = jnp.repeat(blocks, -(-format.block_shape(k, n)[0] // run), axis=0)
        return runs[: k // run].reshape(1, steps, step // run, n)

    def word_sum(row: int, zero: jax.Array | None) -> jax.Array:
        words = portable.window(codes, expert, 0, row, shape=(1, steps, 1, n))
        return _add(
            (
                portable.decode_for_cpu(words, j, format, zero)
                if format.is_quantized
                else words.astype(jnp.float32)
            )
            * lax.index_in_dim(inputs, row * per_word + j, axis=2)
            for j in range(per_word)
        )

    def run_sum(index: int) -> jax.Array:
        rows = range(index * run // per_word, (index + 1) * run // per_word)
        if not format.is_quantized:
            return _add(word_sum(row, None) for row in rows)
        scale, zero = jax.tree.map(
            lambda a: lax.index_in_dim(for_each_run(a), index, axis=2), blocks
        )
        return _add(word_sum(row, zero) for row in rows) * portable.gain(format) * scale

    if format.is_quantized:
        blocks = portable.block_parameters(weights, expert)
    sums = _add(run_sum(index) for index in range(step // run))
    # Ones that depend on the expert are batched by `vmap`; constant ones would transpose the sums.
    return _dot(jnp.full((1, steps), expert >= 0, jnp.float32), sums.reshape(steps, n))


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A float32 product, at the full precision of its operands."""
    if a.dtype == jnp.float32:
        return lax.dot(a, b, precision=lax.Precision.HIGHEST)
    # XLA:CPU compiles some bfloat16 dots that it then refuses to run.
    return lax.platform_dependent(
        a,
        b,
        cpu=lambda a, b: _dot(a.astype(jnp.float32), b.astype(jnp.float32)),
        default=functools.partial(lax.dot, preferred_element_type=jnp.float32),
    )


def _run_length(weights: PackedWeights) -> int:
    """The most inputs such that no aligned run of them crosses a block's edge."""
    return math.gcd(weights.k, weights.format.block_shape(weights.k, weights.n)[0])


_add = functools.partial(functools.reduce, operator.add)
