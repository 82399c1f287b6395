"""Many layers as one module, for models that scan over their depth."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.backends.registry import FALLBACK, NATIVE
from jmoe.layers.moe import MoE
from jmoe.layers.state import LayerState, Notes, Parts
from jmoe.layers.stats import RouterStats


class MoEStack(LayerState):
    """Layers whose experts lie end to end, so that a call reads one layer's in place."""

    @property
    def num_layers(self) -> int:
        """How many layers the stack holds."""
        return len(self._routing()["router"])

    def __call__(
        self, x: ArrayLike, layer_index: ArrayLike, *, mask: ArrayLike | None = None
    ) -> jax.Array:
        """`[..., H]` through one layer. A traced `layer_index` is clamped to the stack."""
        return self._forward(x, mask, index=self._index(layer_index))

    def router_stats(
        self, x: ArrayLike, layer_index: ArrayLike, *, mask: ArrayLike | None = None
    ) -> RouterStats:
        """As `MoE.router_stats`, for one layer."""
        return self._router_stats(x, mask, self._index(layer_index))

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

    def join(sets: list[Any]) -> Any:
        return sets[0] and sets[0].joined(sets)

    def pile(*arrays: Any) -> Any:
        if isinstance(first := arrays[0], jax.ShapeDtypeStruct):
            return first.update(shape=(len(arrays), *first.shape))
        return jnp.stack(arrays)

    parts = Parts(
        routing=jax.tree.map(pile, *(layer._routing() for layer in layers)),
        experts=join([layer.experts for layer in layers]),
        shared=join([layer.shared for layer in layers]),
        notes=Notes(tuple(dict.fromkeys(line for one in layers for line in one.notes.lines))),
        rounding=layers[0].rounding,
    )
    return MoEStack(layers[0].config, parts)


def _on_xla(layer: MoE) -> MoE:
    is_native = layer.selection.backend == NATIVE and layer.experts.fixed_selection
    return layer.prepare(backend=FALLBACK) if is_native else layer


def _traits(layer: MoE) -> dict[str, Any]:
    """Everything that stacked layers must have in common."""
    traits = {f.name: getattr(layer.config, f.name) for f in dataclasses.fields(layer.config)}
    traits["mesh"] = layer._axes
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
