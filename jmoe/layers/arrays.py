"""The named arrays that make up a layer: which of them a config needs, and checking them."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.formats.packed import PackedWeights
from jmoe.layers.config import (
    BIASES,
    PROJECTIONS,
    MoEConfig,
    SharedExpert,
    projection_shapes,
    shared_config,
)
from jmoe.layers.router import ROUTER_ARRAYS, Router
from jmoe.layers.sharding.axes import MeshAxes
from jmoe.layers.sharding.shares import Held, ShardedWeights
from jmoe.ops.weights import QuantizedWeights, as_weights

Weights = QuantizedWeights | ArrayLike

#: Each array of a module, by its keyword in `from_weights`, with the size of each named axis.
ArrayAxes = dict[str, dict[str, int]]
AxesOf = Callable[[MoEConfig], ArrayAxes]


def expert_axes(config: MoEConfig) -> ArrayAxes:
    """The arrays of the routed experts."""
    experts, hidden = {"num_experts": config.num_experts}, {"hidden_size": config.hidden_size}
    inner, axes = {"intermediate_size": config.intermediate_size}, {}
    for name in projection_shapes(config, config.intermediate_size):
        inputs, outputs = (inner, hidden) if name == "down" else (hidden, inner)
        axes[name] = experts | inputs | outputs
        if config.expert_bias:
            axes[f"{name}_bias"] = experts | outputs
    return axes


def array_axes(config: MoEConfig) -> ArrayAxes:
    """The arrays of a whole layer."""
    experts, hidden = {"num_experts": config.num_experts}, {"hidden_size": config.hidden_size}
    axes = {"router": hidden | experts}
    axes |= {name: experts for name in ("router_bias", "selection_bias") if getattr(config, name)}
    axes |= expert_axes(config)
    if config.shared_expert:
        for name, sizes in expert_axes(shared_config(config)).items():
            axes[f"shared_{name}"] = {"experts": sizes.pop("num_experts")} | sizes
        if config.shared_expert.output_gate:
            axes["shared_output_gate"] = hidden
    return axes


def checked_arrays(
    config: MoEConfig, axes_of: AxesOf, given: Mapping[str, Weights | None], mesh: MeshAxes | None
) -> tuple[MoEConfig, dict[str, Held]]:
    """The config with the features that `given` brings, and those arrays, checked against it."""
    _checks.check_type("config", config, MoEConfig)
    _checks.check_type("weights", given, Mapping)
    arrays: dict[str, Held] = {
        name: value if mesh and isinstance(value, ShardedWeights) else _convert(name, value)
        for name, value in given.items()
        if value is not None
    }
    shared = config.shared_expert
    if shared is None and "shared_up" in arrays:
        shared = SharedExpert(intermediate_size=arrays["shared_up"].shape[2])
    if shared and "shared_output_gate" in arrays:
        shared = dataclasses.replace(shared, output_gate=True)
    has_bias = any(name in arrays for name in BIASES)
    config = dataclasses.replace(
        config,
        gated=config.gated and "gate" in arrays,
        router_bias=config.router_bias or "router_bias" in arrays,
        selection_bias=config.selection_bias or "selection_bias" in arrays,
        expert_bias=config.expert_bias or has_bias,
        shared_expert=shared,
    )

    wanted = axes_of(config)
    for name in arrays.keys() - wanted.keys():
        lacking = "shared_up" if name.startswith("shared") and not shared else "gate projection"
        if not name.startswith("shared") and name not in ("gate", "gate_bias"):
            raise ValueError(f"weights has the key {name!r}; it should have {list(wanted)}")
        raise ValueError(f"{name} is given, but this layer has no {lacking}; it should be None")
    for name, axes in wanted.items():
        if name in arrays:
            _checks.check_shape(name, arrays[name].shape, **axes)
        elif name in BIASES and has_bias:
            arrays[name] = jnp.zeros(tuple(axes.values()), jnp.float32)
        else:
            raise ValueError(f"{name} is None; this layer needs it, of shape {list(axes.values())}")
    return config, arrays


def check_router_values(config: MoEConfig, router: Router) -> None:
    """Refuses NaN and infinity in the arrays that route, where this process can see their values.

    There, one NaN misroutes every token and can leave the output finite. In an expert it reaches
    only that expert's tokens, and shows, so the experts are not read.
    """
    for name in ROUTER_ARRAYS:
        array = router.get(name)
        if array is None or isinstance(array, jax.core.Tracer) or not array.is_fully_addressable:
            continue
        values = np.asarray(jax.device_get(array), np.float32)
        masks = name.endswith("bias")
        finite = np.isfinite(values)
        if (bad := np.argwhere(~finite & ~(masks & np.isneginf(values)))).size:
            raise ValueError(
                f"{name} holds {values[tuple(bad[0])]} at {bad[0].tolist()}; it should be finite"
                + ", or minus infinity to rule an expert out" * masks
            )
        if masks and finite.sum() < config.top_k:
            raise ValueError(
                f"{name} rules out all but {finite.sum()} experts with minus infinity; it should "
                f"leave at least top_k, {config.top_k}"
            )


def _convert(name: str, value: Weights | PackedWeights | nnx.Variable) -> Held:
    value = value.get_value() if isinstance(value, nnx.Variable) else value
    is_projection = name.removeprefix("shared_") in PROJECTIONS
    if is_projection and isinstance(value, QuantizedWeights | PackedWeights):
        return as_weights(name, value)
    array = _checks.at_most_float32(_checks.float_array(name, value))
    if is_projection:
        is_matrix = name.startswith("shared_") and array.ndim == 2
        return as_weights(name, array[None] if is_matrix else array).packed.arrays["codes"]
    return array.astype(jnp.float32) if name == "selection_bias" else array
