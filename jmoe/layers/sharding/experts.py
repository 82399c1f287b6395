"""A set of experts that is spread over a mesh."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.backends.protocol import Problem, Target
from jmoe.backends.selection import BackendChoice, Selection
from jmoe.formats.spec import Format
from jmoe.layers.config import MoEConfig
from jmoe.layers.experts import ExpertSet
from jmoe.layers.sharding import shares
from jmoe.layers.sharding.axes import MeshAxes
from jmoe.layers.sharding.cut import Cut
from jmoe.ops.weights import QuantizedWeights, problem_of


class ShardedExperts(ExpertSet):
    """Prepared projections are held as shares. All else is logical, except in a stack of layers.

    Backends are chosen for the shape of one share, and see nothing of the mesh.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        *,
        shared: bool,
        pinned: Selection | None = None,
        cut: Cut,
        stacked: bool = False,
    ):
        super().__init__(arrays, shared=shared, pinned=pinned)
        self.cut = cut
        self.stacked = stacked

    @classmethod
    def spread(cls, experts: ExpertSet, config: MoEConfig, axes: MeshAxes) -> "ShardedExperts":
        cut = Cut.of(config, axes, shared=experts.shared)
        arrays = {}
        for name, value in experts.arrays().items():
            if isinstance(value, QuantizedWeights):
                cut.check(name, value.packed.format)
                held = (value.cut, value.name) if isinstance(value, shares.ShardedWeights) else None
                value = value if held == (cut, name) else value.portable()
            arrays[name] = shares.for_each_array(cut, name, value, axes.place)
        return cls(arrays, shared=experts.shared, pinned=experts.pinned, cut=cut)

    @property
    def target(self) -> Target:
        return self.cut.axes.target

    def holding(self, arrays: Mapping[str, Any], pinned: Selection | None = None) -> ExpertSet:
        shared, cut, stacked = self.shared, self.cut, self.stacked
        return ShardedExperts(arrays, shared=shared, pinned=pinned, cut=cut, stacked=stacked)

    def prepare(
        self, config: MoEConfig, target: Target, backend: BackendChoice, interpret: bool
    ) -> ExpertSet:
        axes = self.cut.axes
        Cut.of(config, axes, shared=self.shared)  # The activation format may be new.
        if interpret and target.platform == "cuda" and axes.mesh.size > 1:
            # It trips over the barriers of the other devices, which share its state.
            raise ValueError(
                f"{axes.describe(tuple(axes.mesh.axis_names))}, but JAX's interpreter for GPU "
                "kernels works on one device only; interpret a layer that has no mesh"
            )
        return super().prepare(config, target, backend, interpret)

    def joined(self, sets: Sequence[ExpertSet]) -> ExpertSet:
        cut = self.cut
        layers = [
            {name: shares.to_shares(cut, name, value) for name, value in one.arrays().items()}
            for one in sets
        ]
        if shares.is_abstract(layers):
            shapes = jax.eval_shape(functools.partial(_end_to_end, cut), layers)
            arrays = jax.tree.map(lambda array: cut.axes.place(array, cut.shares), shapes)
        else:
            arrays = _end_to_end(cut, layers)
        return ShardedExperts(arrays, shared=self.shared, pinned=self.pinned, cut=cut, stacked=True)

    def _converted(
        self,
        name: str,
        weights: QuantizedWeights,
        format: Format,
        method: str,
        partner: QuantizedWeights | None,
    ) -> QuantizedWeights:
        if shares.whole_format(weights) == format:
            return weights
        return shares.requantize(self.cut, name, weights, format, method, partner)

    def _rounded(
        self, name: str, values: jax.Array, format: Format, method: str, partner: jax.Array | None
    ) -> jax.Array:
        return shares.round_floats(self.cut, name, format, method, self.stacked, values, partner)

    def _repacked(
        self, name: str, weights: QuantizedWeights, selection: Selection
    ) -> QuantizedWeights:
        return shares.to_shares(self.cut, name, weights, selection)

    def _count(self, config: MoEConfig) -> int:
        return self.cut.own_experts

    def _problem(self, config: MoEConfig) -> Problem:
        own = (
            w.packed
            if self.stacked or isinstance(w, shares.ShardedWeights)
            else self.cut.own(name, w.packed, {})
            for name, w in self.projections().items()
        )
        projections = problem_of(own, config.dtype).projections
        return dataclasses.replace(super()._problem(config), projections=projections)


@functools.partial(jax.jit, static_argnums=0)
def _end_to_end(cut: Cut, layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Each device joins its shares of all the layers."""

    def join(layers: list[dict[str, Any]]) -> dict[str, Any]:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *layers)

    sharding = cut.axes.sharding(cut.shares)
    return cut.axes.on_each(join, (sharding,), sharding)(layers)
