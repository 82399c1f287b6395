"""Codes and scales, to and from float32."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jmoe.formats.spec import FLOAT_DTYPES, Format

CODE_DTYPES = {"e2m1": jnp.float4_e2m1fn, "e4m3": jnp.float8_e4m3fn}
SCALE_DTYPES = {**FLOAT_DTYPES, "e4m3": jnp.float8_e4m3fn, "e8m0": jnp.float8_e8m0fnu}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Minifloat:
    """A signed float of at most 8 bits, with subnormals and no infinity.

    Its normal values are float32s cut short, so a shift and a new bias convert them:

        code      s         eeee mmm
        float32   s  EEEE   EEEE mmm 00000000000000000000      E = e - bias + 127

    Its subnormals are the integers `mmm` times `step`, so no float32 subnormal ever arises.
    """

    bits: int
    mantissa_bits: int
    bias: int
    largest: float

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def step(self) -> float:
        return self.smallest_normal / 2**self.mantissa_bits

    def round_magnitude(self, x: jax.Array) -> jax.Array:
        """The value nearest to `x >= 0`, with ties to even, saturating."""
        x = jnp.minimum(x, self.largest)
        normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=self.mantissa_bits)
        return jnp.where(x < self.smallest_normal, jnp.round(x / self.step) * self.step, normal)

    def encode(self, x: jax.Array) -> jax.Array:
        """The uint8 codes nearest to float32 `x`."""
        value = self.round_magnitude(jnp.abs(x))
        normal = (value.view(jnp.int32) >> (23 - self.mantissa_bits)) - self._rebias
        subnormal = (value / self.step).astype(jnp.int32)
        sign = jnp.signbit(x).astype(jnp.int32) << (self.bits - 1)
        return (sign | jnp.where(value < self.smallest_normal, subnormal, normal)).astype(jnp.uint8)

    def decode(self, codes: jax.Array) -> jax.Array:
        """The float32 values of codes that are not NaN."""
        codes = codes.astype(jnp.int32)
        sign_bit = 1 << (self.bits - 1)
        low = codes & (sign_bit - 1)
        normal = ((low + self._rebias) << (23 - self.mantissa_bits)).view(jnp.float32)
        value = jnp.where(low < 2**self.mantissa_bits, low.astype(jnp.float32) * self.step, normal)
        return jnp.where(codes >= sign_bit, -value, value)

    @property
    def _rebias(self) -> int:
        return (127 - self.bias) << self.mantissa_bits


MINIFLOATS = {
    "e2m1": Minifloat(bits=4, mantissa_bits=1, bias=1, largest=6.0),
    "e4m3": Minifloat(bits=8, mantissa_bits=3, bias=7, largest=448.0),
}


def decode_scales(scales: jax.Array, format: Format) -> jax.Array:
    """Stored block scales as float32."""
    if format.scale == "e4m3":
        return MINIFLOATS["e4m3"].decode(scales)
    if format.scale == "e8m0":
        # A byte is a float32's exponent field, except that 0 means the subnormal 2^-127:
        #     0 bbbbbbbb 000...        0 00000000 100...
        return jnp.maximum(scales.astype(jnp.int32) << 23, 1 << 22).view(jnp.float32)
    return scales.astype(jnp.float32)


def encode_scales(scales: jax.Array, format: Format) -> jax.Array:
    """Float32 scales in their stored type, never zero or infinite.

    Powers of two are rounded up, and every other type to nearest. e4m3 and e8m0 take no negatives.
    """
    if format.scale == "e4m3":
        return jnp.maximum(MINIFLOATS["e4m3"].encode(scales), 1)
    if format.scale == "e8m0":
        # Any set mantissa bit carries into the exponent field.
        return jnp.clip((scales.view(jnp.int32) + (2**23 - 1)) >> 23, 1, 254).astype(jnp.uint8)
    info = jnp.finfo(FLOAT_DTYPES[str(format.scale)])
    smallest = max(float(info.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    sizes = jnp.clip(jnp.abs(scales), smallest, float(info.max))
    scales = jnp.where(scales < 0, -sizes, sizes)
    if format.scale == "bf16":
        # XLA may drop a cast that is undone later, and the codes must suit the stored scale.
        scales = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    return scales.astype(info.dtype)
