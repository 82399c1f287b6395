"""Config keys that change what an MoE block computes, in a family or a tool other than its own.

Forks and fine-tuning tools add such keys under a known `model_type`, and no tensor betrays them.
One is refused only if its value differs from what the layer computes anyway. Keys for sizes and
biases need no row here, since the tensors would contradict them.
"""

from collections.abc import Collection, Iterator

from jmoe.checkpoints.settings import Settings
from jmoe.layers.config import MoEConfig

_LIMITS = (
    "swiglu_limit", "swiglu_limits", "swiglu_limits_shared",
    "expert_swiglu_limit_list", "share_expert_swiglu_limit_list",
)  # fmt: skip
_SOFT_CAPS = ("mlp_gate_softcap", "mlp_up_softcap", "moe_router_logit_softcapping")
_SCALES = (
    "routed_scaling_factor", "moe_routed_scaling_factor", "router_scaling_factor",
    "moe_router_scaling_factor", "route_scale",
)  # fmt: skip

_ROTATES = "rotates activations at run time"
# In a quantization config, any of these that is set: GPTQModel's two, then AutoRound's.
_RUN_TIME_STEPS = {
    "rotation": _ROTATES,
    "adapter": "adds a low-rank adapter to the weights",
    "rotation_config": _ROTATES,
    "spinquant_config": _ROTATES,
}


def check_model_keys(settings: Settings, layer: MoEConfig, unused: Collection[str]) -> None:
    """Refuses a key that contradicts `layer`, except those that its family leaves `unused`."""
    for keys, computed in _computed(layer):
        for key in keys:
            if key in settings and key not in unused and not _agrees(settings, key, computed):
                settings.refuse(
                    key,
                    f"{'absent' if computed is None else repr(computed)}, as jmoe does not "
                    "compute this family's experts in any other way",
                )
    grouped = "n_group" in settings and "topk_group" in settings and "n_group" not in unused
    if grouped and not layer.routing.group_limit:
        groups = settings.integer("n_group", least=0)
        if 0 < settings.integer("topk_group", least=0) < groups:
            settings.refuse("topk_group", f"n_group, {groups}, as this family has no group limit")


def _computed(layer: MoEConfig) -> Iterator[tuple[tuple[str, ...], str | float | None]]:
    """The spellings of each setting, and its value in this layer; None for one that is off."""
    activation, routing = layer.activation, layer.routing
    yield _LIMITS, activation.limit
    yield _SOFT_CAPS, None
    yield ("swiglu_alpha",), activation.alpha
    if activation.limit:
        yield ("limit_after_act",), False
    yield _SCALES, routing.scale
    yield ("scoring_func", "expert_selection_fn"), routing.score
    yield ("moe_apply_router_weight_on_input",), routing.weight_on_input
    yield ("norm_topk_prob",), routing.normalize and not routing.function
    if layer.shared_expert:
        yield ("shared_expert_combination_strategy",), "sum"


def _agrees(settings: Settings, key: str, computed: str | float | None) -> bool:
    """A list has a value for each layer. Zero turns a limit off."""
    value = settings.values[key]
    values = value if isinstance(value, list) else [value]
    if computed is None:
        return not any(values)
    return all((one.lower() if isinstance(one, str) else one) == computed for one in values)


def check_quantization_keys(settings: Settings) -> None:
    """Refuses a step at run time. A rotation that was folded into the weights is harmless."""
    for key, effect in _RUN_TIME_STEPS.items():
        if settings.values.get(key):
            settings.refuse(key, f"absent, as it {effect}, which jmoe does not support")
    groups = settings.section("transform_config").section("config_groups")
    for name in groups.values:
        steps = groups.section(name).list_of("apply", dict)
        if any(step.get("location") in ("input", "output") for step in steps):
            groups.refuse(name, f"absent, as it {_ROTATES}, which jmoe does not support")
