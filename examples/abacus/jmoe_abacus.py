"""A jmoe backend for the Abacus, an invented device that multiplies one row at a time.

It reads integer weights, a byte each, with every output's inputs side by side. Plain JAX stands in
for the kernel that a real device would have. To try it:

    pip install ./examples/abacus
    jmoe backends --target abacus-1 --quantize int8
    python -m jmoe_abacus
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends import Context, Groups, PackedWeights, Problem, Target, check_backend

LONGEST_ROW = 16384


class AbacusBackend:
    name = "abacus"
    platforms = ("abacus",)
    priority = 0
    layout = "abacus-v1"
    # jmoe refuses everything else on its behalf: int4, zero points, and whatever comes later.
    features = frozenset(
        {"int8 elements", "bf16 scales", "f32 scales", "bfloat16 arithmetic", "float32 arithmetic"}
    )

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        for k in sorted({projection.k for projection in problem.projections}):
            if k > LONGEST_ROW:
                yield f"holds rows of at most {LONGEST_ROW} inputs, and these have {k}"

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        """Portable `[E, K / 4, N]` words to `[E, N, K / 4, 4]` bytes."""
        words = weights.arrays["codes"].swapaxes(1, 2)
        beads = jax.lax.bitcast_convert_type(words, jnp.uint8)
        return {"beads": beads, "scales": weights.arrays["scales"]}

    def unpack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        words = jax.lax.bitcast_convert_type(weights.arrays["beads"], jnp.uint32)
        return {"codes": words.swapaxes(1, 2), "scales": weights.arrays["scales"]}

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
    ) -> jax.Array:
        k, n = weights.k, weights.n
        block_k, block_n = weights.format.block_shape(k, n)

        def multiply(index: jax.Array) -> jax.Array:
            # A row outside every group takes the nearest one's expert, and jmoe discards it.
            expert = groups.first_expert + (groups.bounds[1:-1] <= index).sum()
            codes = weights.arrays["beads"][expert].reshape(n, -1)[:, :k]
            scales = weights.arrays["scales"][expert].astype(jnp.float32).T
            scales = scales.repeat(block_n, axis=0).repeat(block_k, axis=1)[:n, :k]
            matrix = (codes.astype(jnp.float32) - 128) * scales
            return jnp.dot(matrix, x[index].astype(jnp.float32), precision="highest")

        return jax.lax.map(multiply, jnp.arange(len(x))).astype(out_dtype)


BACKEND = AbacusBackend()

if __name__ == "__main__":
    results = check_backend(BACKEND, target="abacus-1", interpret=True)
    print(f"{sum(result.status == 'passed' for result in results)} cases passed")
