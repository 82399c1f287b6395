"""The values that float weights would have if they were quantized, for training towards them."""

import dataclasses
import functools

import jax

from jmoe.formats.dequantize import dequantize
from jmoe.formats.quantize import quantize
from jmoe.formats.spec import Format


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounding:
    """How a set of experts is to be quantized: each projection's format, and the method."""

    formats: tuple[tuple[str, Format], ...]
    method: str

    def __str__(self) -> str:
        names = "/".join(dict.fromkeys(str(format) for _, format in self.formats))
        return f"{names} by {self.method}"


@functools.partial(jax.jit, static_argnums=(1, 2))
def round_stack(
    weights: jax.Array, format: Format, method: str, partner: jax.Array | None = None
) -> jax.Array:
    """Float `[E, K, N]` weights through the real quantizer and back, as float32."""
    packed = quantize(weights, format, method=method, partner=partner)
    # Without the barrier, XLA may drop a narrowing cast that dequantizing undoes.
    return dequantize(jax.lax.optimization_barrier(packed))
