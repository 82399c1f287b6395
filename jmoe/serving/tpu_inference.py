"""tpu-inference (vLLM on TPU): a plugin that gives its grouped matmuls to jmoe's kernel."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.activation import Activation
from jmoe.backends.protocol import Context, Groups
from jmoe.backends.targets import parse_target, target_of
from jmoe.ops.first_use import choose_checked
from jmoe.ops.weights import problem_of
from jmoe.serving.seams import Stack, log_once, wrap

SWITCH = "JMOE_TPU_INFERENCE"
STACK = Stack(
    package="tpu-inference",
    version="0.32.0",
    seams={
        "tpu_inference.layers.common.fused_moe_gmm:gmm_wrapper": (
            "lhs, rhs, rhs_scale, rhs_bias, group_sizes, group_offset, fuse_act, "
            "preferred_element_type"
        )
    },
)

_ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation(function="gelu_tanh"),  # It calls `jax.nn.gelu` with its defaults.
    "gelu_tanh": Activation(function="gelu_tanh"),
    "swigluoai": Activation(alpha=1.702, beta=1, limit=7),
    "silu_and_mul_with_clamp": Activation(limit=10),
}

logger = logging.getLogger("vllm.jmoe")  # vLLM shows only the loggers under its own.


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} is {switch!r}; it should be 1 for on, or 0")
    if switch == "1":
        install()


def install(*, interpret: str | None = None) -> None:
    """Rebinds the seam. With a target such as `tpu-v6e`, its kernel is interpreted on the CPU."""
    STACK.check()
    from tpu_inference.layers.common import fused_moe_gmm

    wrap(fused_moe_gmm, "gmm_wrapper", functools.partial(_grouped_matmul, interpret))


def _grouped_matmul(
    interpret: str | None,
    original: Callable[..., jax.Array],
    lhs: jax.Array,
    rhs: jax.Array,
    rhs_scale: jax.Array | None,
    rhs_bias: jax.Array | None,
    group_sizes: jax.Array,
    group_offset: jax.Array,
    fuse_act: str | None = None,
    preferred_element_type: Any = None,
) -> jax.Array:
    """Inside `shard_map`, on one device's experts. Other devices' rows may hold anything."""
    from jmoe.backends.tpu import plain as tpu_plain  # It imports Pallas.

    device: Any = jax.sharding.get_abstract_mesh().abstract_device
    target = parse_target(interpret) if interpret else target_of(device)
    subject = f"{rhs.dtype} experts of shape {list(rhs.shape)}"
    try:
        if fuse_act is not None and fuse_act not in _ACTIVATIONS:
            raise ValueError(f"it has no activation {fuse_act!r}")
        weights = tpu_plain.view(rhs, rhs_scale)
        problem = problem_of([weights], jnp.bfloat16 if lhs.dtype == jnp.bfloat16 else jnp.float32)
        selection = choose_checked(problem, target, tpu_plain.BACKEND, bool(interpret))
    except ValueError as reasons:
        log_once(logger, logging.WARNING, f"jmoe leaves {subject} to tpu-inference: {reasons}")
        return original(
            lhs,
            rhs,
            rhs_scale,
            rhs_bias,
            group_sizes,
            group_offset,
            fuse_act,
            preferred_element_type,
        )
    log_once(logger, logging.INFO, f"jmoe multiplies by {subject}:\n{selection}")

    bounds = jnp.cumulative_sum(group_sizes, dtype=jnp.int32, include_initial=True)
    bounds = jax.lax.dynamic_slice_in_dim(bounds, group_offset[0], len(rhs) + 1)
    return tpu_plain.BACKEND.grouped_matmul(
        lhs,
        weights,
        Groups(jnp.minimum(bounds, len(lhs)), jnp.int32(0)),
        np.dtype(preferred_element_type or lhs.dtype),
        Context(target=target, dtype=problem.dtype, interpret=selection.interpret),
        None if rhs_bias is None else rhs_bias.astype(jnp.float32),
        _ACTIVATIONS[fuse_act] if fuse_act else None,
    )
