"""What an expert computes, written once for every form that is not a fused kernel.

`xla`, the form that is composed of grouped matmuls, the dense shared expert and the backward pass
differ only in how they multiply. So a new feature of an expert is a field of `Experts` and a line
here. Fused kernels opt in to it through `fused_features`.
"""

from collections.abc import Callable
from typing import Any

import jax

from jmoe.backends.protocol import Experts


def apply_expert(
    experts: Experts,
    rows: jax.Array,
    weights: jax.Array,
    *,
    multiply: Callable[[jax.Array, Any], jax.Array],
    select: Callable[[jax.Array], jax.Array],
    round_inputs: Callable[[jax.Array], jax.Array] = lambda rows: rows,
    round_hidden: Callable[[jax.Array], jax.Array] = lambda rows: rows,
    weigh_hidden: bool = False,
) -> jax.Array:
    """`weights * down(activation(gate(rows), up(rows)))`: `[m, H]` to float32 `[m, H]`.

    Args:
        weights: Float32 `[m, 1]` routing weights.
        multiply: `[m, K]` rows and a projection to float32 `[m, N]`, each row by its own expert.
            The projection is as `experts` holds it: packed, or in the backward pass expanded.
        select: An `[E, N]` bias to that of each row's expert: `[m, N]`, or `[1, N]` for all.
        round_inputs: Gives the rows that enter gate and up the precision of this form.
        round_hidden: Likewise for the rows that enter down.
        weigh_hidden: Applies `weights` before down and not after it, which is the same sum. Their
            gradient then does not need down's product.
    """

    def linear(
        rows: jax.Array, matrix: object, bias: jax.Array | None, bias_factor: jax.Array | int = 1
    ) -> jax.Array:
        y = multiply(rows, matrix)
        return y if bias is None else y + bias_factor * select(bias).astype(y.dtype)

    rows = round_inputs(rows.astype("float32") * weights if experts.weight_on_input else rows)
    gate = None if experts.gate is None else linear(rows, experts.gate, experts.gate_bias)
    hidden = round_hidden(experts.activation(gate, linear(rows, experts.up, experts.up_bias)))
    if experts.weight_on_input:
        return linear(hidden, experts.down, experts.down_bias)
    if weigh_hidden:
        return linear(weights * hidden, experts.down, experts.down_bias, weights)
    return weights * linear(hidden, experts.down, experts.down_bias)
