"""The backward pass of every backend: plain XLA, on a tile of one expert's rows at a time.

A tile expands its expert, computes its rows again and pulls their cotangents back. So nothing is
kept from the forward pass but its arguments, and an expert with no rows is never read.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe.backends.protocol import Backend, Context, Experts, Groups
from jmoe.backends.selection import PORTABLE_LAYOUT
from jmoe.backends.xla.forms import count_up_to
from jmoe.backends.xla.portable import window
from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights
from jmoe.formats.rows import round_rows

#: Projections and biases by name, each with a first axis of experts.
Stacks = Mapping[str, PackedWeights | jax.Array]
#: Float32 `(rows [m, K], routing weights [m, 1], one expert's arrays)` to `[m, N]`.
Apply = Callable[[jax.Array, jax.Array, dict[str, jax.Array]], jax.Array]

_PROJECTIONS = ("gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class Backward:
    """Takes `((rows, dy), shared)` to the cotangents of `(rows, shared)`; None stands for zero.

    Attributes:
        shards: The ids were drawn from this many times the experts that are here.
    """

    backend: Backend
    context: Context
    shards: int = 1

    def learns(self, shared: Any) -> bool:
        """Whether any of the weights or biases in `shared` gets a gradient."""
        stacks = jax.tree.leaves(shared, is_leaf=lambda node: isinstance(node, PackedWeights))
        return any(map(self._is_plain, stacks))

    def multiply_groups(self, rows: Any, shared: tuple[PackedWeights, Groups]) -> Any:
        (x, dy), (weights, groups) = rows, shared
        count = len(groups.bounds) - 1
        passed = count_up_to(groups.bounds, jnp.arange(x.shape[0], dtype=jnp.int32))
        ids = jnp.where(passed > 0, passed - 1, count)[:, None]

        def apply(rows: jax.Array, _: jax.Array, expert: dict[str, jax.Array]) -> jax.Array:
            return self._dot(self._rounded(rows), expert["w"])

        tokens = x, ids, jnp.ones(ids.shape, jnp.float32)
        dx, _, stacks = self._walk(apply, tokens, dy, {"w": weights}, groups.first_expert, count)
        return dx, (stacks["w"], None)

    def run_experts(self, rows: Any, experts: Experts) -> Any:
        tokens, dy = rows

        def apply(rows: jax.Array, weight: jax.Array, expert: dict[str, jax.Array]) -> jax.Array:
            def project(name: str, rows: jax.Array, share: jax.Array | int = 1) -> jax.Array:
                y, bias = self._dot(share * self._rounded(rows), expert[name]), f"{name}_bias"
                return y + share * expert[bias][None] if bias in expert else y

            rows, share = (rows * weight, 1) if experts.weight_on_input else (rows, weight)
            gate = project("gate", rows) if "gate" in expert else None
            # With the weight on the rows that enter it, down's product is not needed again.
            return project("down", experts.activation(gate, project("up", rows)), share)

        names = (*_PROJECTIONS, *(f"{name}_bias" for name in _PROJECTIONS))
        stacks = {name: value for name in names if (value := getattr(experts, name)) is not None}
        dx, dweights, stacks = self._walk(
            apply, tokens, dy, stacks, experts.first_expert, experts.count
        )
        return (dx, None, dweights), dataclasses.replace(experts, first_expert=None, **stacks)  # type: ignore[arg-type]

    def _walk(
        self,
        apply: Apply,
        tokens: tuple[jax.Array, jax.Array, jax.Array],
        dy: jax.Array,
        stacks: Stacks,
        first: jax.Array,
        count: int,
    ) -> tuple[jax.Array, jax.Array, dict[str, Any]]:
        """Pulls `dy` back through the sum of `apply` over each token's experts.

        It takes the pairs in the order of their experts, and stops at those that have none.
        """
        x, ids, weights = tokens
        height = self._height(ids.size, count)
        padded = jnp.pad(ids.ravel(), (0, height), constant_values=count)
        sorted_ids, order = lax.sort((padded, jnp.arange(padded.size, dtype=jnp.int32)))
        plain = {name: _array(stack) for name, stack in stacks.items() if self._is_plain(stack)}

        def step(carry: Any) -> Any:
            start, dx, dweights, sums = carry
            # Already sorted, but XLA:CPU may run a loop that has no sort in it on a single thread.
            groups = lax.sort(window(sorted_ids, start, shape=(height,)))
            group, own = groups[0], groups == groups[0]
            # The rest of the tile reads zeros, and its results are dropped.
            pairs = jnp.where(own, window(order, start, shape=(height,)), ids.size)
            owners = lax.div(pairs, np.int32(ids.shape[1]))
            expert = {name: self._expanded(stack, first + group) for name, stack in stacks.items()}
            _, pull = jax.vjp(apply, _take(x, owners), _take(weights.reshape(-1, 1), pairs), expert)
            drows, dweight, dexpert = pull(_take(dy, owners))
            return (
                start + own.sum(dtype=jnp.int32),
                dx.at[owners].add(drows, mode="drop"),
                dweights.at[pairs].set(dweight[:, 0], mode="drop"),
                {name: _add_at(total, group, dexpert[name]) for name, total in sums.items()},
            )

        zeros = {name: jnp.zeros((count, *a.shape[1:]), jnp.float32) for name, a in plain.items()}
        start = jnp.int32(0), jnp.zeros(x.shape, jnp.float32), jnp.zeros(ids.size, jnp.float32)
        _, dx, dweights, sums = lax.while_loop(
            lambda carry: sorted_ids[carry[0]] < count, step, (*start, zeros)
        )
        cotangents = dict.fromkeys(stacks) | {
            name: _cotangent(stacks[name], total, first) for name, total in sums.items()
        }
        return dx.astype(x.dtype), dweights.reshape(ids.shape), cotangents

    def _height(self, pairs: int, count: int) -> int:
        """An expert's last tile is half empty, but each tile expands the whole expert again."""
        if jax.export.is_symbolic_dim(pairs):
            return 128
        tiles, most = (2, 512) if self.context.target.platform == "cpu" else (1, 4096)
        return min(8 * -(-pairs // (8 * tiles * count * self.shards)), most)

    def _is_plain(self, stack: PackedWeights | jax.Array) -> bool:
        """Whether these are floats of logical shape. Anything packed is frozen."""
        if isinstance(stack, PackedWeights):
            return self.backend.layout == PORTABLE_LAYOUT and not stack.format.is_quantized
        return jnp.issubdtype(stack.dtype, jnp.floating)

    def _expanded(self, stack: PackedWeights | jax.Array, expert: jax.Array) -> jax.Array:
        """One expert's matrix or bias, in float32."""
        one = jax.tree.map(lambda array: window(array, expert, shape=(1, *array.shape[1:])), stack)
        if not isinstance(one, PackedWeights):
            return one[0].astype(jnp.float32)
        portable = dataclasses.replace(one, arrays=self.backend.unpack(one, self.context.target))
        return dequantize(portable)[0]

    def _rounded(self, rows: jax.Array) -> jax.Array:
        if not self.context.activations:
            return rows
        return straight_through(rows, round_rows(lax.stop_gradient(rows)))

    def _dot(self, rows: jax.Array, matrix: jax.Array) -> jax.Array:
        """By default that is bfloat16 on a TPU and TF32 on a GPU, accumulated in float32."""
        exact = self.context.dtype == jnp.float32
        return jnp.dot(rows, matrix, precision="highest" if exact else "default")


def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """The value of `rounded`, with the gradient of `exact`."""
    return lax.stop_gradient(rounded) + (exact - lax.stop_gradient(exact))


def _array(stack: PackedWeights | jax.Array) -> jax.Array:
    return stack.arrays["codes"] if isinstance(stack, PackedWeights) else stack


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, fill_value=0).astype(jnp.float32)


def _add_at(total: jax.Array, index: jax.Array, part: jax.Array) -> jax.Array:
    before = lax.dynamic_index_in_dim(total, index, keepdims=False)
    return lax.dynamic_update_index_in_dim(total, before + part, index, 0)


def _cotangent(stack: PackedWeights | jax.Array, total: jax.Array, first: jax.Array) -> Any:
    """`total`, which is for the experts from `first` on, in the shape and type of `stack`."""
    array = _array(stack)
    total = total.astype(array.dtype)
    if len(total) < len(array):
        # As a scatter, XLA merges this with the sum over a stack's layers, and makes no zeros.
        numbers = lax.ScatterDimensionNumbers(tuple(range(total.ndim)), (), (0,))
        total = lax.scatter_add(jnp.zeros_like(array), first[None], total, numbers)
    return jax.tree.map(lambda _: total, stack)
