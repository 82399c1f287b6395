"""FP8 activations: e4m3 codes, with a float32 scale for each token and 128 inputs."""

import jax
import jax.numpy as jnp

from jmoe.formats.elements import MINIFLOATS

BLOCK = 128
_LARGEST_CODE = 448
_SMALLEST_SCALE = 2.0**-126  # Keeps a block of zeros from dividing by zero.


def quantize_rows(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[M, K]` floats to codes `[M, 128 * blocks]`, padded with zeros, and scales `[M, blocks]`."""
    rows, k = x.shape
    blocks = jnp.pad(x, ((0, 0), (0, -k % BLOCK))).astype(jnp.float32).reshape(rows, -1, BLOCK)
    scales = jnp.maximum(jnp.abs(blocks).max(axis=-1) * (1 / _LARGEST_CODE), _SMALLEST_SCALE)
    codes = jnp.clip(blocks / scales[..., None], -_LARGEST_CODE, _LARGEST_CODE)
    return codes.astype(jnp.float8_e4m3fn).reshape(rows, -1), scales


def round_rows(x: jax.Array) -> jax.Array:
    """The float32 `[M, K]` values that `quantize_rows` leaves of `x`."""
    codes, scales = quantize_rows(x)
    # Through the bits, since XLA may drop a cast to e4m3 that a cast back undoes.
    values = MINIFLOATS["e4m3"].decode(codes.view(jnp.uint8))
    return (values * jnp.repeat(scales, BLOCK, axis=1))[:, : x.shape[1]]
