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
from pallas_kernels.tpu.decoders import CHUNK, code_decoder
from pallas_kernels.tpu.layout import Encoding

_EXACT_IN_BF16 = ("bf16", "e4m3", "e8m0")


def scratch_shapes(encoding: Encoding, columns: int) -> dict[str, Any]:
    """Where decoded scales and zero points wait to be spread over their groups."""
    shape = round_up(encoding.groups, SUBLANES) // SUBLANES, SUBLANES, columns
    used = {"scales": encoding.scale and not encoding.plain, "zero_points": encoding.zero_points}
    return {name: pltpu.VMEM(shape, jnp.int32) for name in used if used[name]}


def tile_product(
    x: jax.Array,
    refs: dict[str, Any],
    scratch: dict[str, jax.Ref],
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
    decoder = code_decoder(encoding.element, chip, for_mxu=scale_after, in_order=encoding.plain)
    fills_registers = chip.bf16_arithmetic and encoding.group % (2 * SUBLANES) == 0
    dtype = jnp.bfloat16 if fills_registers else jnp.float32

    def decoded(name: str) -> jax.Array:
        return decoders[name].decode(refs[name][...]).astype(jnp.float32)

    gain, zeros, before, after = decoder.gain, None, None, None
    if encoding.zero_points:  # Differences are integers below 256, which bfloat16 holds.
        zeros = (decoded("zero_points") - 2 ** (decoder.bits - 1)) * (1 / decoder.gain)
        zeros = _spread(zeros, scratch["zero_points"], encoding, dtype)
    if encoding.scale:
        gain *= decoders["scales"].gain
        if scale_after:
            after = refs["scales"] if encoding.plain else decoded("scales")
        elif encoding.plain:
            shape = encoding.groups, encoding.group, refs["scales"].shape[-1]
            before = jnp.broadcast_to(refs["scales"][...], shape).reshape(encoding.k, -1)
        else:
            exact = dtype if encoding.scale in _EXACT_IN_BF16 else jnp.float32
            before = _spread(decoded("scales"), scratch["scales"], encoding, exact)

    words = refs["codes"][...]
    if encoding.plain:  # A register of a narrow type is one of words already.
        words = pltpu.bitcast(words, jnp.int32)

    def part(start: int, stop: int) -> jax.Array:
        weights = decoder.decode(words[start * decoder.bits // 32 : stop * decoder.bits // 32])
        if zeros is not None:
            weights = weights.astype(zeros.dtype) - zeros[start:stop]
        if before is not None:
            weights = weights.astype(before.dtype) * before[start:stop]
        product = _dot(x[:, start:stop], weights)
        if after is None:
            return product
        group = start // encoding.group
        return product * (after[group] if encoding.plain else after[group : group + 1])

    depth = encoding.group if scale_after else encoding.stored_k
    if not chip.narrow_types:  # Given a whole tile, the compiler would spill all of it as float32.
        depth = CHUNK
    parts = (part(start, start + depth) for start in range(0, encoding.stored_k, depth))
    return functools.reduce(operator.add, parts), gain


def _dot(x: jax.Array, weights: jax.Array) -> jax.Array:
    if weights.dtype == jnp.float32:
        weights = weights.astype(jnp.bfloat16)
    dimensions = (((1,), (0,)), ((), ()))
    return lax.dot_general(x, weights, dimensions, lax.Precision.DEFAULT, jnp.float32)


def _spread(values: jax.Array, scratch: jax.Ref, encoding: Encoding, dtype: DTypeLike) -> jax.Array:
    """Repeats each row of float32 `values` over its group: `[K or more, columns]` in `dtype`.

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
    return pltpu.bitcast(spread, dtype)
