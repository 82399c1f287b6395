"""The backward pass of every backend: plain XLA, on a tile of one expert's rows at a time.

A tile expands its expert, computes its rows again and pulls their cotangents back. So nothing is
kept from the forward pass but its arguments, and an expert with no rows is never read.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jmoe._math import ceil_div, round_up
from jmoe.backends.formula import apply_expert
from jmoe.backends.protocol import Backend, Context, Experts, Groups
from jmoe.backends.selection import PORTABLE_LAYOUT
from jmoe.backends.xla.portable import window
from jmoe.backends.xla.walk import ids_of_rows, walk_tiles
from jmoe.formats.activation_formats import round_rows
from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights

#: A projection or a bias, with a first axis of experts.
Parameter = PackedWeights | jax.Array
#: Any pytree of those.
Parameters = TypeVar("Parameters")
#: `[T, H]` tokens, their `[T, k]` expert ids and their `[T, k]` routing weights.
Tokens = tuple[jax.Array, jax.Array, jax.Array]
#: The cotangents so far: of the tokens, of their routing weights, and of some parameters by place.
_Sums = tuple[jax.Array, jax.Array, dict[int, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Backward:
    """Its operations take `((rows, dy), common)` to the cotangents of `(rows, common)`.

    `rows` and `common` are as in `ops.runner`. A cotangent of None stands for zero.

    Attributes:
        shards: The ids were drawn from this many times the experts that are here.
    """

    backend: Backend
    context: Context
    shards: int = 1

    def learns(self, common: object) -> bool:
        """Whether any of the weights or biases in this pytree gets a gradient."""
        return any(map(self._is_plain, jax.tree.leaves(common, is_leaf=_is_packed)))

    def multiply_groups(
        self, rows: tuple[jax.Array, jax.Array], common: tuple[PackedWeights, Groups]
    ) -> tuple[jax.Array, tuple[PackedWeights | None, None]]:
        (x, dy), (weights, groups) = rows, common
        ids = ids_of_rows(groups, x.shape[0])
        dx, _, dmatrices = self._pull_back(
            lambda matrix, rows, _: self._dot(self._rounded(rows), matrix),  # type: ignore[arg-type]
            (x, ids, jnp.ones(ids.shape, jnp.float32)),
            dy,
            weights,
            groups.first_expert,
            len(groups.bounds) - 1,
        )
        return dx, (dmatrices, None)

    def run_experts(
        self, rows: tuple[Tokens, jax.Array], experts: Experts
    ) -> tuple[tuple[jax.Array, None, jax.Array], Experts]:
        def apply(expert: Experts, rows: jax.Array, weights: jax.Array) -> jax.Array:
            return apply_expert(
                expert,
                rows,
                weights,
                multiply=self._dot,
                select=lambda bias: bias[None],
                round_inputs=self._rounded,
                round_hidden=self._rounded,
                weigh_hidden=True,
            )

        parameters = dataclasses.replace(experts, first_expert=None)  # type: ignore[arg-type]
        dx, dweights, dexperts = self._pull_back(
            apply, *rows, parameters, experts.first_expert, experts.count
        )
        return (dx, None, dweights), dexperts

    def _pull_back(
        self,
        apply: Callable[[Parameters, jax.Array, jax.Array], jax.Array],
        tokens: Tokens,
        dy: jax.Array,
        parameters: Parameters,
        first: jax.Array,
        count: int,
    ) -> tuple[jax.Array, jax.Array, Parameters]:
        """The cotangents of the tokens, their routing weights and `parameters`.

        Each token's result is the sum over its experts of `apply(expert, rows, weights)`, which
        takes one expert's `parameters`, `[m, K]` and `[m, 1]`, all as float32 arrays.
        """
        x, ids, weights = tokens
        leaves, structure = jax.tree.flatten(parameters, is_leaf=_is_packed)

        def step(sums: _Sums, pairs: jax.Array, groups: jax.Array) -> tuple[_Sums, jax.Array]:
            dx, dweights, totals = sums
            group, own = groups[0], groups == groups[0]
            # The rest of the tile reads zeros, and its results are dropped.
            pairs = jnp.where(own, pairs, ids.size)
            owners = lax.div(pairs, np.int32(ids.shape[1]))
            expert = jax.tree.map(
                lambda leaf: self._expanded(leaf, first + group), parameters, is_leaf=_is_packed
            )
            _, pull = jax.vjp(apply, expert, _take(x, owners), _take(weights.reshape(-1, 1), pairs))
            dexpert, drows, dweight = pull(_take(dy, owners))
            parts = jax.tree.leaves(dexpert)
            dx = dx.at[owners].add(drows, mode="drop")
            dweights = dweights.at[pairs].set(dweight[:, 0], mode="drop")
            totals = {place: _add_at(total, group, parts[place]) for place, total in totals.items()}
            return (dx, dweights, totals), own

        totals = {
            place: jnp.zeros((count, *_array(leaf).shape[1:]), jnp.float32)
            for place, leaf in enumerate(leaves)
            if self._is_plain(leaf)
        }
        zeros = jnp.zeros(x.shape, jnp.float32), jnp.zeros(ids.size, jnp.float32), totals
        dx, dweights, totals = walk_tiles(ids, count, self._height(ids.size, count), step, zeros)
        cotangents = [
            _cotangent(leaf, totals[place], first) if place in totals else None
            for place, leaf in enumerate(leaves)
        ]
        dparameters = jax.tree.unflatten(structure, cotangents)
        return dx.astype(x.dtype), dweights.reshape(ids.shape), dparameters

    def _height(self, pairs: int, count: int) -> int:
        """An expert's last tile is half empty, but each tile expands the whole expert again."""
        if jax.export.is_symbolic_dim(pairs):
            return 128
        tiles, most = (2, 512) if self.context.target.platform == "cpu" else (1, 4096)
        return min(round_up(ceil_div(pairs, tiles * count * self.shards), 8), most)

    def _is_plain(self, parameter: Parameter) -> bool:
        """Whether these are floats of logical shape. Anything packed is frozen."""
        if isinstance(parameter, PackedWeights):
            return self.backend.layout == PORTABLE_LAYOUT and not parameter.format.is_quantized
        return jnp.issubdtype(parameter.dtype, jnp.floating)

    def _expanded(self, parameter: Parameter, expert: jax.Array) -> jax.Array:
        """One expert's matrix or bias, in float32."""
        one = jax.tree.map(lambda a: window(a, expert, shape=(1, *a.shape[1:])), parameter)
        if not isinstance(one, PackedWeights):
            return one[0].astype(jnp.float32)
        portable = dataclasses.replace(one, arrays=self.backend.unpack(one, self.context.target))
        return dequantize(portable)[0]

    def _rounded(self, rows: jax.Array) -> jax.Array:
        if not self.context.activations:
            return rows
        return straight_through(rows, round_rows(lax.stop_gradient(rows), self.context.activations))

    def _dot(self, rows: jax.Array, matrix: jax.Array) -> jax.Array:
        """By default that is bfloat16 on a TPU and TF32 on a GPU, accumulated in float32."""
        exact = self.context.dtype == jnp.float32
        return jnp.dot(rows, matrix, precision="highest" if exact else "default")


def straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """The value of `rounded`, with the gradient of `exact`."""
    return lax.stop_gradient(rounded) + (exact - lax.stop_gradient(exact))


def _is_packed(node: object) -> bool:
    return isinstance(node, PackedWeights)


def _array(parameter: Parameter) -> jax.Array:
    return parameter.arrays["codes"] if isinstance(parameter, PackedWeights) else parameter


def _take(array: jax.Array, rows: jax.Array) -> jax.Array:
    return jnp.take(array, rows, axis=0, fill_value=0).astype(jnp.float32)


def _add_at(total: jax.Array, index: jax.Array, part: jax.Array) -> jax.Array:
    before = lax.dynamic_index_in_dim(total, index, keepdims=False)
    return lax.dynamic_update_index_in_dim(total, before + part, index, 0)


def _cotangent(parameter: Parameter, total: jax.Array, first: jax.Array) -> Parameter:
    """`total`, which is for the experts from `first` on, in the shape and type of `parameter`."""
    array = _array(parameter)
    total = total.astype(array.dtype)
    if len(total) < len(array):
        # As a scatter, XLA merges this with the sum over a stack's layers, and makes no zeros.
        numbers = lax.ScatterDimensionNumbers(tuple(range(total.ndim)), (), (0,))
        total = lax.scatter_add(jnp.zeros_like(array), first[None], total, numbers)
    return jax.tree.map(lambda _: total, parameter)
