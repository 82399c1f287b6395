"""The formats in which rows may enter a matmul: small floats, scaled by row and block of inputs.

Public fields hold a format's name, and `parse_activation_format` gives its record.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jmoe.formats.elements import CODE_DTYPES, MINIFLOATS

_SMALLEST_SCALE = 2.0**-126  # Keeps a block of zeros from dividing by zero.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActivationFormat:
    """`value = decode(code) * scale`, with float32 scales.

    Attributes:
        element: What a code is: a key of `MINIFLOATS`.
        block: How many inputs of a row have one scale.
        tolerance: How far two correct layers may differ. A last-bit difference in a hidden value
            can move its code by a whole step.
    """

    element: str
    block: int
    tolerance: float

    def quantize(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`[M, K]` floats to zero-padded codes `[M, block * blocks]`, and scales `[M, blocks]`."""
        (rows, k), largest = x.shape, MINIFLOATS[self.element].largest
        padded = jnp.pad(x, ((0, 0), (0, -k % self.block))).astype(jnp.float32)
        blocks = padded.reshape(rows, -1, self.block)
        scales = jnp.maximum(jnp.abs(blocks).max(axis=-1) * (1 / largest), _SMALLEST_SCALE)
        codes = jnp.clip(blocks / scales[..., None], -largest, largest)
        return codes.astype(CODE_DTYPES[self.element]).reshape(rows, -1), scales


ACTIVATION_FORMATS = {
    "fp8": ActivationFormat(element="e4m3", block=128, tolerance=0.15),  # A step is about 9%.
}


def parse_activation_format(name: str | None) -> ActivationFormat | None:
    """The record for a name such as `fp8`. None stands for rows that are not quantized."""
    if name not in (None, *ACTIVATION_FORMATS):
        known = ", ".join(map(repr, ACTIVATION_FORMATS))
        raise ValueError(f"activation_format is {name!r}; it should be {known} or None")
    return None if name is None else ACTIVATION_FORMATS[name]


def round_rows(x: jax.Array, name: str | None) -> jax.Array:
    """The float32 `[M, K]` values that the format of this name leaves of `x`; for None, `x`."""
    if (format := parse_activation_format(name)) is None:
        return x
    (codes, scales), minifloat = format.quantize(x), MINIFLOATS[format.element]
    # Through the bits, since XLA may drop a narrowing cast that a cast back undoes.
    values = minifloat.decode(codes.view(f"uint{minifloat.bits}"))
    return (values * jnp.repeat(scales, format.block, axis=1))[:, : x.shape[1]]
