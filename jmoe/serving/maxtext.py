"""MaxText: its `RoutedMoE` keeps its parameters, router and losses, and jmoe runs its experts."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jmoe.activation import Activation
from jmoe.layers.config import LayerFormat, MoEConfig, projection_formats
from jmoe.layers.experts import RoutedExperts
from jmoe.routing import Routing
from jmoe.serving.seams import Stack, log_once, wrap

__all__ = ["install"]

STACK = Stack(
    package="maxtext",
    version="0.2.7",
    seams={
        "maxtext.layers.moe:RoutedMoE.sparse_matmul": (
            "self, inputs, gate_logits, pre_bias_logits, w0_kernel, w1_kernel, wo_kernel, w0_bias, "
            "w1_bias, wo_bias, input_ids, forced_routed_experts, token_mask, "
            "moe_qwag_weight_amax, fold_expert_scale"
        ),
        "maxtext.layers.moe:RoutedMoE.get_topk": (
            "self, gate_logits, pre_bias_logits, rngs, input_ids, forced_routed_experts, "
            "per_expert_scale, token_mask, fold_expert_scale"
        ),
        "maxtext.utils.model_creation_utils:create_model": (
            "config, mesh, model_mode, rngs, quant_mode_str"
        ),
    },
)

_FUNCTIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu_tanh", "relu": "relu"}
_CLAMPED_BLOCKS = ("DEEPSEEK", "DEEPSEEK4", "DEEPSEEK41", "HY4", "GLM5")
# These go round the seam, or change the form of what passes through it.
_REFUSED = (
    "quantization", "te_moe_block", "defer_small_all_reduces", "moe_flat_fsdp_weights",
    "moe_unsliced_prefused_wi", "moe_use_fused_gmm3d",
)  # fmt: skip
# These have experts of their own and never call a `RoutedMoE`, so they are caught at construction.
_OTHER_MODELS = ("use_batch_split_schedule", "use_lineage", "use_m3_model")
# Remat names of arrays inside the experts. jmoe's backward pass computes these again.
_RECOMPUTED = (
    "mlpwi_0", "mlpwi_1", "moe_mlpwi_0", "moe_mlpwi_1", "moe_x_sorted", "moe_tc_routing_checkpoint",
)  # fmt: skip

logger = logging.getLogger(__name__)


def install(*, quantize: LayerFormat | None = None) -> None:
    """Makes every `RoutedMoE` that is traced from now on compute its experts with jmoe.

    Args:
        quantize: Rounds the experts to this format at each step, and passes gradients straight
            through to the float parameters: quantization-aware training.
    """
    if quantize is not None:
        any_layer = MoEConfig(hidden_size=1, intermediate_size=1, num_experts=1, top_k=1)
        quantize = projection_formats(any_layer, quantize)
    STACK.check()
    from maxtext.layers.moe import RoutedMoE
    from maxtext.utils import model_creation_utils

    wrap(model_creation_utils, "create_model", _checked_model)
    wrap(RoutedMoE, "__init__", _checked_init)
    wrap(RoutedMoE, "__call__", _checked_call)
    wrap(RoutedMoE, "sparse_matmul", functools.partial(_sparse_matmul, quantize))


def _checked_model(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_other_models(config)
    return original(config, *args, **kwargs)


def _checked_init(original: Callable[..., None], moe: Any, *args: Any, **kwargs: Any) -> None:
    original(moe, *args, **kwargs)
    _refuse_other_models(moe.config)


def _refuse_other_models(config: Any) -> None:
    for name in _OTHER_MODELS:
        if getattr(config, name) and config.num_experts > 1:
            raise ValueError(
                f"jmoe cannot compute this model's experts: {name} is set, with which MaxText "
                "computes them outside RoutedMoE"
            )


def _checked_call(original: Callable[..., Any], moe: Any, *args: Any, **kwargs: Any) -> Any:
    if reasons := list(_objections(moe)):
        raise ValueError(f"jmoe cannot compute this RoutedMoE: {'; '.join(reasons)}")
    if names := _not_saved(moe.config):
        log_once(
            logger,
            logging.WARNING,
            f"remat_policy={moe.config.remat_policy} keeps {', '.join(names)}, but jmoe computes "
            "those of the routed experts again in the backward pass; the gradients are the same",
        )
    return original(moe, *args, **kwargs)


def _not_saved(config: Any) -> list[str]:
    """What the remat policy asks to save or offload, and jmoe has no array for."""
    if config.remat_policy == "custom":
        kept = (*config.tensors_on_device, *config.tensors_to_offload)
        return [name for name in _RECOMPUTED if name in kept]
    return ["mlpwi_0", "mlpwi_1"] if config.remat_policy.startswith("minimal") else []


def _objections(moe: Any) -> Iterator[str]:
    config = moe.config
    if not config.sparse_matmul:
        yield "sparse_matmul is off"
    if config.attention.startswith("vllm"):
        yield f"attention is {config.attention}, with which tpu-inference computes the experts"
    yield from (f"{name} is set" for name in _REFUSED if getattr(config, name))
    if _activation(moe) is None:
        yield f"it has no activation for mlp_activations={list(config.mlp_activations)}"
    for axis in ("stage", "diloco"):  # MaxText maps the whole layer over these.
        if moe.mesh.shape.get(axis, 1) > 1:
            yield f"the mesh axis {axis!r} has size {moe.mesh.shape[axis]}"


def _activation(moe: Any) -> Activation | None:
    block, limit = moe.config.decoder_block.name, moe.config.mlp_activations_limit
    gate, *up = moe.config.mlp_activations
    if block == "GPT_OSS":
        return Activation(alpha=1.702, beta=1, limit=limit) if gate == "sigmoid" else None
    if gate not in _FUNCTIONS or up not in ([], ["linear"]):
        return None
    clamped = block in _CLAMPED_BLOCKS and limit > 0
    return Activation(function=_FUNCTIONS[gate], limit=limit if clamped else None)


def _sparse_matmul(
    quantize: LayerFormat | None,
    original: Callable[..., Any],
    moe: Any,
    inputs: jax.Array,
    gate_logits: jax.Array,
    pre_bias_logits: jax.Array | None,
    *arrays: jax.Array | None,
    input_ids: jax.Array | None = None,
    forced_routed_experts: jax.Array | None = None,
    token_mask: jax.Array | None = None,
    moe_qwag_weight_amax: Any = None,
    fold_expert_scale: bool = False,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """On global arrays: the output, the load-balancing loss and the update of the routing bias."""
    weights, ids = moe.get_topk(
        gate_logits,
        pre_bias_logits,
        moe.rngs,
        input_ids,
        forced_routed_experts,
        token_mask=token_mask,
        fold_expert_scale=fold_expert_scale,
    )
    experts = _experts(moe, arrays)
    if quantize is not None:
        experts = experts.quantize(quantize, trainable=True)
    log_once(logger, logging.INFO, f"jmoe computes the experts of RoutedMoE:\n{experts.selection}")
    if experts.config.routing.weight_on_input:
        weights = jax.nn.sigmoid(weights.astype(jnp.float32))
    y = experts(inputs, ids, weights).astype(moe.dtype)
    # MaxText gives these names to the down projection's output, which jmoe has only once combined.
    y = checkpoint_name(checkpoint_name(y, "mlpwo"), "moe_mlpwo")
    scores = gate_logits if pre_bias_logits is None else pre_bias_logits
    return y, _balance_loss(moe, ids, scores, token_mask), _bias_update(moe, ids)


def _experts(moe: Any, arrays: tuple[Any, ...]) -> RoutedExperts:
    names = "gate", "up", "down", "gate_bias", "up_bias", "down_bias"
    (experts, hidden, width), activation = arrays[0].shape, _activation(moe)
    assert activation
    config = MoEConfig(
        hidden_size=hidden,
        intermediate_size=width,
        num_experts=experts,
        top_k=moe.num_experts_per_tok,
        routing=Routing(weight_on_input=moe.config.decoder_block.name == "LLAMA4"),
        activation=activation,
        dtype=jnp.bfloat16 if jnp.dtype(moe.dtype) == jnp.bfloat16 else jnp.float32,
    )
    over = moe._expert_parallelism_name
    expert = (over,) if isinstance(over, str) else over
    tensor = tuple(name for name in moe.mesh.shape if name == "tensor" and name not in expert)
    data = tuple(name for name in moe.mesh.shape if name not in expert + tensor)
    return RoutedExperts.from_weights(
        config,
        **dict(zip(names, arrays, strict=True)),
        mesh=moe.mesh,
        mesh_axes={"data": data, "expert": expert, "tensor": tensor},
    )


def _balance_loss(
    moe: Any, ids: jax.Array, scores: jax.Array, mask: jax.Array | None
) -> jax.Array | None:
    from maxtext.layers.moe import uses_megatron_seq_aux_loss

    if moe.config.load_balance_loss_weight <= 0 or moe.is_hash_routing:
        return None
    if uses_megatron_seq_aux_loss(moe.config):
        return moe.megatron_seq_aux_loss(scores, token_mask=mask)
    probabilities = jax.nn.softmax(scores.astype(jnp.float32)).astype(moe.dtype)
    return moe.load_balance_loss(ids, probabilities, token_mask=mask)


def _bias_update(moe: Any, ids: jax.Array) -> jax.Array | None:
    from maxtext.layers.moe import calculate_load_balance_updates

    config = moe.config
    if not moe.should_update_load_balance():
        return None
    counts = config.gradient_accumulation_steps > 1  # Its trainer then takes one sign for them all.
    rate = config.routed_bias_update_rate
    return calculate_load_balance_updates(ids, config.num_experts, rate, return_counts=counts)
