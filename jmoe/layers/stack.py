"""Many layers as one module, for models that scan over their depth."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.backends.registry import FALLBACK, NATIVE
from jmoe.layers.base import BaseMoE, Notes, router_of, stats_of
from jmoe.layers.experts import joined, program_for
from jmoe.layers.moe import MoE
from jmoe.layers.stats import RouterStats
from jmoe.layers.tokens import checked_tokens


class MoEStack(BaseMoE):
    """What `jmoe.stack` returns: layers whose experts lie end to end, and are read in place.

    Its methods are those of `MoE`, with a `layer_index`. A Python index out of range raises, and a
    traced one is clamped to the stack.
    """

    def __init__(self, layers: Iterable[MoE]):
        layers = _stackable(layers)
        shared = [layer.shared for layer in layers if layer.shared]
        super().__init__(
            jax.tree.map(_piled, *map(router_of, layers)),
            joined([layer.experts for layer in layers]),
            joined(shared) if shared else None,
        )
        self.notes = Notes(tuple(dict.fromkeys(line for one in layers for line in one.notes.lines)))

    @property
    def num_layers(self) -> int:
        """How many layers it holds."""
        return len(router_of(self)["router"])

    def __call__(
        self, x: ArrayLike, layer_index: ArrayLike, *, mask: ArrayLike | None = None
    ) -> jax.Array:
        """`[..., H]` to `[..., H]`, through one layer."""
        index, tokens = self._index(layer_index), checked_tokens(self.config.hidden_size, x, mask)
        return program_for(router_of(self), self.experts, self.shared, tokens, index)()

    def router_stats(
        self, x: ArrayLike, layer_index: ArrayLike, *, mask: ArrayLike | None = None
    ) -> RouterStats:
        """As `MoE.router_stats`, for one layer."""
        return stats_of(self, x, mask, self._index(layer_index))

    def run_experts(
        self,
        x: ArrayLike,
        expert_ids: ArrayLike,
        expert_weights: ArrayLike,
        layer_index: ArrayLike,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """As `MoE.run_experts`, for one layer."""
        index = self._index(layer_index)
        tokens = checked_tokens(self.config.hidden_size, x, mask, (expert_ids, expert_weights))
        return program_for(router_of(self), self.experts, self.shared, tokens, index)()

    def _index(self, layer_index: ArrayLike) -> jax.Array:
        index = _checks.integer_array("layer_index", layer_index)
        _checks.check_shape("layer_index", index.shape)
        if not isinstance(layer_index, jax.Array) and not 0 <= layer_index < self.num_layers:  # type: ignore[operator]
            raise IndexError(
                f"layer_index is {layer_index}; it should be from 0 to {self.num_layers - 1}"
            )
        return index


def stack(layers: Iterable[MoE]) -> MoEStack:
    """One module for layers of the same config, formats and selection: `stack(x, layer_index)`.

    `lax.scan` over stacked weights copies each layer's weights on every step; this does not.
    """
    return MoEStack(layers)


def _stackable(layers: Iterable[MoE]) -> list[MoE]:
    """The layers, on one backend; it raises if they differ in anything else."""
    layers = list(layers)
    if not layers:
        raise ValueError("layers is empty; it should hold at least one jmoe.MoE")
    for index, layer in enumerate(layers):
        if not isinstance(layer, MoE):
            raise TypeError(f"layers[{index}] is a {type(layer).__name__}; it should be a jmoe.MoE")
    # These two read the same arrays, so a mixture of them can be stacked.
    if {layer.selection.backend for layer in layers} == {NATIVE, FALLBACK}:
        layers = [_on_xla(layer) for layer in layers]
    for index, layer in enumerate(layers):
        ours, theirs = _traits(layer), _traits(layers[0])
        for trait in ours:
            if ours[trait] != theirs.get(trait):
                raise ValueError(
                    f"the {trait} of layers[{index}] is {ours[trait]}; to be stacked, it should "
                    f"be that of layers[0], {theirs.get(trait)}"
                )
    return layers


def _piled(*arrays: jax.Array | jax.ShapeDtypeStruct) -> jax.Array | jax.ShapeDtypeStruct:
    if isinstance(first := arrays[0], jax.ShapeDtypeStruct):
        return first.update(shape=(len(arrays), *first.shape))
    return jnp.stack(arrays)  # type: ignore[arg-type]


def _on_xla(layer: MoE) -> MoE:
    is_native = layer.selection.backend == NATIVE and layer.experts.fixed_selection
    return layer.prepare(backend=FALLBACK) if is_native else layer


def _traits(layer: MoE) -> dict[str, object]:
    """Everything that stacked layers must have in common."""
    traits = {f.name: getattr(layer.config, f.name) for f in dataclasses.fields(layer.config)}
    traits["mesh"] = layer.experts.cut and layer.experts.cut.axes
    traits["training format"] = layer.rounding
    for prefix, experts in (("", layer.experts), ("shared ", layer.shared)):
        if experts is None:
            continue
        traits |= {f"{prefix}{name} format": w.format for name, w in experts.projections().items()}
        selection = experts.fixed_selection
        state = "trainable" if experts.is_float else "frozen"
        if selection:
            state += f" on {selection.backend} for {selection.target}"
            state += ", interpreted" * selection.interpret
        traits[f"{prefix}preparation"] = state
    return traits
