"""Inside a kernel: a tile of activations times a tile of packed weights."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.tpu.chips import SUBLANES, Chip, round_up
from pallas_kernels.tpu.decoders import code_decoder
from pallas_kernels.tpu.layout import Encoding

_EXACT_IN_BF16 = ("bf16", "e4m3", "e8m0")


def scratch_shapes(encoding: Encoding, columns: int) -> dict[str, Any]:
    """Where decoded scales and zero points wait to be spread over their groups."""
    shape = round_up(encoding.groups, SUBLANES) // SUBLANES, SUBLANES, columns
    used = {"scales": encoding.scale, "zero_points": encoding.zero_points}
    return {name: pltpu.VMEM(shape, jnp.int32) for name in used if used[name]}


def tile_product(
    x: jax.Array,
    refs: dict[str, Any],
    scratch: dict[str, Any],
    encoding: Encoding,
    chip: Chip,
    *,
    scale_after: bool,
) -> tuple[jax.Array, float]:
    """bfloat16 `[rows, K]` times the matrix in `refs`: float32 `[rows, columns]`, and its gain.

    With `scale_after`, each group has a matmul of its own, whose result is scaled. Otherwise the
    weights are scaled, rounded once to bfloat16, and have one matmul.
    """
    decoders = encoding.decoders(chip)
    decoder = code_decoder(encoding.element, chip, for_mxu=scale_after)
    weights = decoder.decode(refs["codes"][...])
    if encoding.scale is None:
        return _dot(x, weights), decoder.gain

    def decoded(name: str) -> jax.Array:
        return decoders[name].decode(refs[name][...]).astype(jnp.float32)

    fills_registers = chip.bf16_arithmetic and encoding.group % (2 * SUBLANES) == 0
    dtype = jnp.bfloat16 if fills_registers else jnp.float32
    if encoding.zero_points:  # Differences are integers below 256, which bfloat16 holds.
        zeros = (decoded("zero_points") - 2 ** (decoder.bits - 1)) * (1 / decoder.gain)
        weights = weights.astype(dtype) - _spread(zeros, scratch["zero_points"], encoding, dtype)
    scales = decoded("scales")
    gain = decoder.gain * decoders["scales"].gain
    if scale_after:
        groups = (slice(at, at + encoding.group) for at in range(0, x.shape[1], encoding.group))
        parts = (_dot(x[:, g], weights[g]) * scales[i : i + 1] for i, g in enumerate(groups))
        return functools.reduce(operator.add, parts), gain
    if encoding.scale not in _EXACT_IN_BF16:
        dtype = jnp.float32
    weights = weights.astype(dtype) * _spread(scales, scratch["scales"], encoding, dtype)
    return _dot(x, weights), gain


def _dot(x: jax.Array, weights: jax.Array) -> jax.Array:
    if weights.dtype == jnp.float32:
        weights = weights.astype(jnp.bfloat16)
    dimensions = (((1,), (0,)), ((), ()))
    return lax.dot_general(x, weights, dimensions, lax.Precision.DEFAULT, jnp.float32)


def _spread(values: jax.Array, scratch: Any, encoding: Encoding, dtype: DTypeLike) -> jax.Array:
    """float32 `[groups or more, columns]` to `[K, columns]`, each row repeated over its group.

    The rows go through memory: a load can repeat one over the sublanes for nothing, while doing so
    in registers takes a vector operation each. bfloat16 is spread two rows to a word:

    float32   hhhhhhhhhhhhhhhh 0000000000000000
    word      hhhhhhhhhhhhhhhh hhhhhhhhhhhhhhhh
    """
    eights, _, columns = scratch.shape
    words = lax.bitcast_convert_type(values, jnp.int32)[: eights * SUBLANES]
    if dtype == jnp.bfloat16:
        words |= lax.shift_right_logical(words, 16)
    if missing := eights * SUBLANES - words.shape[0]:
        words = jnp.concatenate([words, jnp.zeros((missing, columns), jnp.int32)])
    scratch[...] = words.reshape(scratch.shape)
    shape = eights, encoding.group * jnp.dtype(dtype).itemsize // 4, columns
    sublanes = range(min(encoding.groups, SUBLANES))
    rows = [jnp.broadcast_to(scratch[:, i : i + 1, :], shape) for i in sublanes]
    spread = jnp.concatenate(rows, axis=1).reshape(-1, columns)
    return pltpu.bitcast(spread, dtype)[: encoding.padded_k]
