"""Changing every layer inside a Flax NNX model."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.backends.selection import BackendChoice
from jmoe.layers.base import BaseMoE, router_of
from jmoe.layers.config import LayerFormat
from jmoe.layers.stack import MoEStack

Model = TypeVar("Model")


def quantize_model(
    model: Model,
    format: LayerFormat,
    *,
    filter: nnx.filterlib.Filter = ...,
    method: str = "search",
    backend: BackendChoice = None,
    trainable: bool = False,
) -> Model:
    """Quantizes the experts of every `jmoe.MoE` and stack in `model`, in place, and returns it.

    `filter` is as in `update_layers`, and the other arguments are those of `MoE.quantize`. To keep
    the original too, pass `nnx.clone(model)`, which copies no array.
    """

    def quantize(layer: BaseMoE) -> BaseMoE:
        return layer.quantize(format, method=method, backend=backend, trainable=trainable)

    return update_layers(model, quantize, filter=filter)


def update_layers(
    model: Model, change: Callable[[Any], Any], *, filter: nnx.filterlib.Filter = ...
) -> Model:
    """Applies `change` to every `jmoe.MoE` and stack in `model`, in place, and returns it.

    If it fails for any layer, none is changed. A layer that is used twice is changed once, and one
    that `nnx.vmap` made is changed a slice at a time.

    Args:
        model: Any NNX module, or a list or dictionary of them.
        change: Such as `lambda layer: layer.portable()`. A layer takes over the result's weights,
            config and preparation. Its router stays the same variable.
        filter: Which layers: an NNX filter, such as `nnx.PathContains("decoder")` or a function
            of `(path, layer)`.
    """
    found = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, BaseMoE)}
    if not found:
        raise ValueError(f"model is a {type(model).__name__} that holds no jmoe.MoE")
    wanted = nnx.filterlib.to_predicate(filter)
    chosen = {path: layer for path, layer in found.items() if wanted(path, layer)}
    if not chosen:
        raise ValueError(
            f"filter is {filter!r}, and matches none of the {len(found)} layers; the first has "
            f"the path {next(iter(found))}"
        )
    changed = {}
    for path, layer in chosen.items():
        try:
            changed[path] = _changed(layer, change)
        except Exception as error:
            error.add_note(f"in the layer at {path}; the model is unchanged")
            raise
    for path, layer in chosen.items():
        new = changed[path]
        layer.experts, layer.shared, layer.notes = new.experts, new.shared, new.notes
        for name, value in router_of(new).items():
            getattr(layer, name).set_value(value)
    return model


def _changed(layer: BaseMoE, change: Callable[[Any], Any]) -> BaseMoE:
    router = router_of(layer)["router"]
    if router.ndim > 2 + isinstance(layer, MoEStack):
        slices = (jax.tree.map(lambda a, i=i: a[i], layer) for i in range(len(router)))
        return jax.tree.map(lambda *a: jnp.stack(a), *(_changed(one, change) for one in slices))
    result = change(layer)
    if not isinstance(result, BaseMoE):
        raise TypeError(f"change returned a {type(result).__name__}; it should return a layer")
    before, after = (jax.tree.map(jnp.shape, router_of(one)) for one in (layer, result))
    if before != after:
        raise ValueError(f"change returned a layer that routes by {after}; it should be {before}")
    return result
