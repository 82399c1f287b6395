"""The backend that runs every format, shape and target, in plain XLA on the portable layout."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.protocol import Context, Groups, Problem, Target
from jmoe.formats.packed import PackedWeights, unpack_fields
from jmoe.formats.spec import ELEMENT_BITS, FLOAT_DTYPES


def _expert(weights: PackedWeights, expert: jax.Array) -> jax.Array:
    format, k, n = weights.format, weights.k, weights.n
    arrays = {name: array[expert] for name, array in weights.arrays.items()}
    if not format.is_quantized:
        return arrays["codes"].astype(jnp.float32)
    block_k, block_n = format.block_shape(k, n)

    def spread(blocks: jax.Array) -> jax.Array:
        return jnp.repeat(jnp.repeat(blocks, block_k, 0), block_n, 1)[:k, :n].astype(jnp.float32)

    fields = unpack_fields(arrays["codes"], format.bits, k)
    if format.is_integer:
        zero = spread(arrays["zero_points"]) if format.zero_points else 2 ** (format.bits - 1)
        values = fields.astype(jnp.float32) - zero
    elif format.element == "e4m3":
        values = fields.view(jnp.float8_e4m3fn).astype(jnp.float32)
    else:
        table = jnp.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], jnp.float32)
        values = jnp.concatenate([table, -table])[fields]
    scales = arrays["scales"]
    if format.scale in ("e4m3", "e8m0"):
        scales = scales.view(jnp.float8_e4m3fn if format.scale == "e4m3" else jnp.float8_e8m0fnu)
    values *= spread(scales)
    return values * arrays["expert_scales"] if format.expert_scale else values


class XlaBackend:
    name = "xla"
    platforms: tuple[str, ...] = ("*",)
    priority = 0
    layout = "portable-v1"
    features = frozenset(
        ["bfloat16 arithmetic", "float32 arithmetic"]
        + ["zero points", "expert scales", "input permutations"]
        + [f"{element} elements" for element in ELEMENT_BITS]
        + [f"{scale} scales" for scale in (*FLOAT_DTYPES, "e4m3", "e8m0")]
    )

    def objections(self, problem: Problem, target: Target) -> Iterable[str]:
        return ()

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        return weights.arrays

    unpack = pack

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
    ) -> jax.Array:
        rows, bounds = len(x), groups.bounds
        height = min(rows, 32)
        tiles = -(-jnp.diff(bounds) // height)
        ends = jnp.cumsum(tiles, dtype=jnp.int32)
        slots = jnp.arange(min(rows, len(tiles) + rows // height), dtype=jnp.int32)

        def multiply(slot: jax.Array) -> tuple[jax.Array, jax.Array]:
            group = jnp.minimum((ends <= slot).sum(dtype=jnp.int32), len(tiles) - 1)
            start = bounds[group] + (slot - (ends - tiles)[group]) * height
            index = start + jnp.arange(height, dtype=jnp.int32)
            expert = groups.first_expert + group
            tile = x[jnp.minimum(index, rows - 1)].astype(jnp.float32)
            if weights.format.permuted:
                tile = tile[:, weights.arrays["permutation"][expert]]
            product = jnp.dot(tile, _expert(weights, expert), precision="highest")
            return jnp.where(index < bounds[group + 1], index, rows), product.astype(out_dtype)

        index, products = jax.lax.map(multiply, slots)
        return jnp.zeros((rows, weights.n), out_dtype).at[index].set(products, mode="drop")


BACKEND = XlaBackend()
