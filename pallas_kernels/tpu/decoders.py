"""From int32 words, packed along the rows, to the numbers that they hold.

`pltpu.bitcast` reads field j of word r, counted from the lowest bits, as row `r * fields + j`. So a
type that the chip knows needs no instruction at all, and the others are moved into one it knows.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.tpu.chips import Chip

CHUNK = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """How codes of one type are stored, and how a kernel reads them.

    A decoder takes one or more planes out of each word with masks and shifts. Every `CHUNK` rows
    are dealt to the planes in equal runs, so that joining the planes moves no data.

    Attributes:
        bits: In a code. Integers are two's complement.
        decode: int32 `[rows, n]` words to `[rows * 32 / bits, n]` numbers, in any type.
        planes: For each, where the low bits and the top bit of its codes sit in a field of
            `bits * len(planes)` bits.
        gain: The power of two that turns the decoded numbers into the true values.
    """

    bits: int
    decode: Callable[[jax.Array], jax.Array]
    planes: tuple[tuple[int, int], ...]
    gain: float = 1.0


def _every(width: int, field: int) -> np.int32:
    """A word with `field` in each of its fields of `width` bits."""
    return np.uint32(sum(field << shift for shift in range(0, 32, width))).view(np.int32)


def _join(planes: list[jax.Array], bits: int) -> jax.Array:
    """Interleaves planes of words, a chunk of `bits`-bit codes at a time."""
    rows, n = planes[0].shape
    chunks = [plane.reshape(-1, CHUNK * bits // 32, n) for plane in planes]
    return jnp.concatenate(chunks, axis=1).reshape(len(planes) * rows, n)


def _e2m1_as_e5m2(words: jax.Array) -> jax.Array:
    """An e2m1 code dropped into an e5m2 byte is its value times 2^-14, subnormals included.

    stored   s E E M e e m S    two codes, seem and SEEM
    first    s 0 0 0 e e m 0
    second   S 0 0 0 E E M 0
    """
    first = words & _every(8, 0x8E)
    second = ((words >> 3) & _every(8, 0x0E)) | ((words << 7) & _every(8, 0x80))
    return pltpu.bitcast(_join([first, second], 4), jnp.float8_e5m2)


def _int2_as_int4(words: jax.Array) -> jax.Array:
    """An int2 at the top of an int4 is its value times 4.

    stored   a a b b
    first    a a 0 0
    second   b b 0 0
    """
    top = _every(4, 0xC)
    return pltpu.bitcast(_join([words & top, (words << 2) & top], 2), jnp.int4)


def _e4m3_as_b11(words: jax.Array) -> jax.Array:
    """Read with an exponent bias of 11, an e4m3 byte is its value over 16, but for two codes.

    -0    1 0000000  ->  0 0000000    a sign stays only if adding 127 to the rest carries into it
    NaN   s 1111111  ->  1 0000000    1 is added only where that carries into the sign
    """
    signs = _every(8, 0x80)
    magnitude = words & ~signs
    sign = words & (magnitude + ~signs) & signs
    is_nan = ((magnitude + _every(8, 1)) >> 7) & _every(8, 1)
    return pltpu.bitcast((magnitude + is_nan) | sign, jnp.float8_e4m3b11fnuz)


def _as_float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _minifloat(top: jax.Array, exponent: int, mantissa: int) -> jax.Array:
    """The float whose code leads each word, as float32, with no subnormal on the way.

    top       s ee..e mm..m ???
    float32   s 0..0ee..e mm..m 000    plus the difference of the biases

    That gives an exponent of 0 a leading 1 that it does not have. `2 v - smallest` takes it away,
    and is below `v` for those codes alone.
    """
    bias = 2 ** (exponent - 1) - 1
    mask = (2 ** (exponent + mantissa) - 1) << (23 - mantissa)
    value = _as_float(((top >> (8 - exponent)) & mask) + ((127 - bias) << 23))
    value = jnp.minimum(value, value + value - 2.0 ** (1 - bias))
    return _as_float(lax.bitcast_convert_type(value, jnp.int32) | (top & _every(32, 1 << 31)))


def _e4m3(top: jax.Array) -> jax.Array:
    value = _minifloat(top, 4, 3)
    return jnp.where(jnp.abs(value) > 448, jnp.nan, value)


def _f16(top: jax.Array) -> jax.Array:
    """The largest exponent is infinity with no mantissa, and NaN with any."""
    value = _minifloat(top, 5, 10)
    special = jnp.where(jnp.abs(value) == 2**16, value * jnp.inf, jnp.nan)
    return jnp.where(jnp.abs(value) >= 2**16, special, value)


def _e8m0(top: jax.Array) -> jax.Array:
    """The byte is a float32's exponent, but 255 is NaN. A TPU has no 2^-127, so 0 gives zero.

    top       eeeeeeee ???
    float32   0 eeeeeeee 000
    """
    value = _as_float((top >> 1) & 0x7F800000)
    return jnp.where(value == jnp.inf, jnp.nan, value)


def _plain(bits: int, decode: Callable[[jax.Array], jax.Array], gain: float = 1.0) -> Decoder:
    return Decoder(bits=bits, decode=decode, planes=((0, bits - 1),), gain=gain)


def _native(dtype: DTypeLike) -> Decoder:
    return _plain(jax.dtypes.itemsize_bits(dtype), functools.partial(pltpu.bitcast, ty=dtype))


def _widened(bits: int, value: Callable[[jax.Array], jax.Array]) -> Decoder:
    """Has the chip widen each code, and gives it to `value` at the top of a word."""
    dtype = jnp.dtype(f"int{bits}")
    return _plain(bits, lambda w: value(pltpu.bitcast(w, dtype).astype(jnp.int32) << (32 - bits)))


def _shifted(bits: int, value: Callable[[jax.Array], jax.Array]) -> Decoder:
    """Makes each code of a word a plane, and gives it to `value` shifted to the top."""
    starts = range(0, 32, bits)
    return Decoder(
        bits=bits,
        decode=lambda words: value(_join([words << (32 - bits - at) for at in starts], bits)),
        planes=tuple((at, at + bits - 1) for at in starts),
    )


def _shifted_integer(bits: int) -> Decoder:
    return _shifted(bits, lambda top: (top >> (32 - bits)).astype(jnp.float32))


_COMMON = {
    "f32": _native(jnp.float32),
    "bf16": _native(jnp.bfloat16),
    "f16": _widened(16, _f16),
    "e4m3": _native(jnp.float8_e4m3fn),
    "e8m0": _widened(8, _e8m0),
    "e2m1": _native(jnp.float4_e2m1fn),
    "uint8": _widened(8, lambda top: lax.shift_right_logical(top, 24)),
    "int8": _native(jnp.int8),
    "int4": _native(jnp.int4),
    "int2": Decoder(bits=2, decode=_int2_as_int4, planes=((2, 3), (0, 1)), gain=0.25),
}
_WITHOUT_OCP_FLOATS = {
    "e4m3": _plain(8, _e4m3_as_b11, gain=16.0),
    "e2m1": Decoder(bits=4, decode=_e2m1_as_e5m2, planes=((1, 7), (4, 0)), gain=2.0**14),
}
# The v4 compiler widens narrow types through memory, several times slower, and aborts on int2.
_WITHOUT_NARROW_TYPES = {
    "f16": _shifted(16, _f16),
    "e4m3": _shifted(8, _e4m3),
    "e2m1": _shifted(4, functools.partial(_minifloat, exponent=2, mantissa=1)),
    **{f"int{bits}": _shifted_integer(bits) for bits in (8, 4, 2)},
}


def code_decoder(
    element: str, chip: Chip, *, for_mxu: bool = False, in_order: bool = False
) -> Decoder:
    """The cheapest decoder of weights. `for_mxu` says that they go straight into a matmul.

    The storage does not depend on `for_mxu`. `in_order` says that it is that of a plain array, not
    dealt to planes, which takes a chip with narrow types.
    """
    if in_order and element == "e2m1" and not chip.ocp_floats:
        return _widened(4, functools.partial(_minifloat, exponent=2, mantissa=1))
    if not chip.narrow_types:
        return (_COMMON | _WITHOUT_NARROW_TYPES)[element]
    if for_mxu and element == "e4m3":
        return _COMMON[element]
    return scale_decoder(element, chip)


def scale_decoder(scale: str, chip: Chip) -> Decoder:
    """The cheapest decoder of scales or zero points. It has one plane, so needs no whole chunk."""
    if chip.narrow_types and not chip.ocp_floats:
        return (_COMMON | _WITHOUT_OCP_FLOATS)[scale]
    return _COMMON[scale]
