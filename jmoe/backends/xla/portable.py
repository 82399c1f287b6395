"""Reading one expert out of portable arrays, in ways that XLA fuses into the reader."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.formats.elements import MINIFLOATS, Minifloat, decode_scales
from jmoe.formats.packed import PackedWeights
from jmoe.formats.spec import Format

Position = int | jax.Array

#: The power of two that `decode_for_cpu` leaves for its caller to multiply by, by element.
GAINS = {name: 2.0 ** (15 - minifloat.bias) for name, minifloat in MINIFLOATS.items()}
#: Adds 0.35 to 0.71 of a bfloat16's last place, so that `truncate_to_bfloat16` rounds.
HALF_A_PLACE_UP = 1 + 2**-8.5


def window(array: jax.Array, *starts: Position, shape: tuple[int, ...]) -> jax.Array:
    """The part of `array` that has this `shape` and begins at `starts`, clamped to fit."""
    origin = [jnp.asarray(start, jnp.int32) for start in starts]
    origin += [jnp.int32(0)] * (array.ndim - len(starts))

    def plainly(array: jax.Array, origin: list[jax.Array]) -> jax.Array:
        return lax.dynamic_slice(array, origin, shape, allow_negative_indices=False)

    def as_bits(array: jax.Array, origin: list[jax.Array]) -> jax.Array:
        # Untied from the position, the cast would be hoisted out of loops, as a whole copy.
        array, origin = lax.optimization_barrier((array, origin))
        return plainly(array.view(jnp.uint16), origin).view(jnp.bfloat16)

    if array.dtype != jnp.bfloat16:
        return plainly(array, origin)
    # XLA:CPU can widen a whole bfloat16 array to slice it; a TPU would copy it to see its bits.
    return lax.platform_dependent(array, origin, cpu=as_bits, default=plainly)


def of_expert(array: jax.Array, expert: jax.Array) -> jax.Array:
    """`array[expert]`."""
    return window(array, expert, shape=(1, *array.shape[1:]))[0]


def codes_per_word(format: Format) -> int:
    """How many inputs one row of `codes` holds."""
    return 32 // format.bits if format.is_quantized else 1


def block_parameters(
    weights: PackedWeights, expert: jax.Array
) -> tuple[jax.Array | None, jax.Array | None]:
    """An expert's scales and zero points, if it has them, as float32 `[blocks along K, N]`."""
    format, arrays = weights.format, weights.arrays
    if not format.is_quantized:
        return None, None
    _, block_n = format.block_shape(weights.k, weights.n)

    def for_each_column(blocks: jax.Array) -> jax.Array:
        if block_n == 1:
            return blocks
        # Fused with this reshape, a loop would divide each column by block_n and not vectorize.
        repeated = lax.broadcast_in_dim(blocks, (*blocks.shape, block_n), (0, 1))
        return lax.optimization_barrier(repeated).reshape(len(blocks), -1)[:, : weights.n]

    scales = for_each_column(decode_scales(of_expert(arrays["scales"], expert), format))
    if not format.zero_points:
        return scales, None
    return scales, for_each_column(of_expert(arrays["zero_points"], expert).astype(jnp.float32))


def decode(
    words: jax.Array, position: Position, format: Format, zero: jax.Array | None
) -> jax.Array:
    """The values of the codes at `position` in `words`, less their zero point, on any device."""
    if not format.is_quantized:
        return words
    codes = (words >> position * format.bits) & (2**format.bits - 1)
    if format.is_integer:
        return codes.astype(jnp.float32) - _zero_point(format, zero)
    return MINIFLOATS[format.element].decode(codes)


def decode_for_cpu(
    words: jax.Array, position: Position, format: Format, zero: jax.Array | None
) -> jax.Array:
    """Exactly `decode`, but for any of the `GAINS`, in about half the vector instructions.

    Both tricks work within one 16-bit half of a word, so a word's codes share one shift.
    """
    if not format.is_quantized:
        return words.astype(jnp.float32)
    per_half = 16 // format.bits
    half, low_bit = words >> position // per_half * 16, position % per_half * format.bits
    if format.is_integer:
        return _through_mantissa(half, low_bit, format.bits, _zero_point(format, zero))
    return _through_float16(half, low_bit, MINIFLOATS[format.element])


def truncate_to_bfloat16(x: jax.Array) -> jax.Array:
    """Keeps the top half of each float32, which takes a CPU far less work than rounding does.

        float32    s eeeeeeee mmmmmmm mmmmmmmmmmmmmmmm
        bfloat16   s eeeeeeee mmmmmmm

    If `HALF_A_PLACE_UP` was folded into a factor of `x`, the error is unbiased and under one
    place, and a value that bfloat16 can hold is exact.
    """
    return (x.view(jnp.uint32) >> 16).astype(jnp.uint16).view(jnp.bfloat16)


def _zero_point(format: Format, zero: jax.Array | None) -> jax.Array | int:
    return 2 ** (format.bits - 1) if zero is None else zero


def _through_mantissa(
    half: jax.Array, low_bit: Position, bits: int, zero: jax.Array | int
) -> jax.Array:
    """Leaves an integer code where it lies, under the exponent that makes its lowest bit worth 1.

        word      ........ ........ ....cccc ....      low_bit = 4
        float32   0 eeeeeeee 0...00 0000cccc 0000      2^(23 - low_bit) + code

    Taking away that power of two and the zero point is exact.
    """
    exponent = jnp.uint32((127 + 23 - low_bit) << 23)
    raised = (half & ((2**bits - 1) << low_bit)) | exponent
    return raised.view(jnp.float32) - (exponent.view(jnp.float32) + zero)


def _through_float16(half: jax.Array, low_bit: Position, minifloat: Minifloat) -> jax.Array:
    """Lines a small float up with a float16, whose conversion keeps subnormals.

        shifted to the top           s ee m ............
        then right, with its sign    s sssee m .........
        and masked                   s 000ee m 000000000

    Only the bias differs, so the result is the value times 2^(bias - 15).
    """
    magnitude_bits = minifloat.bits - 1
    last_bit = 10 - minifloat.mantissa_bits
    mask = np.uint16(0x8000 | (2**magnitude_bits - 1) << last_bit).view(np.int16)
    top = half.astype(jnp.int16) << jnp.int16(16 - minifloat.bits - low_bit)
    aligned = top >> (15 - magnitude_bits - last_bit)
    return (aligned & mask).view(jnp.float16).astype(jnp.float32)
