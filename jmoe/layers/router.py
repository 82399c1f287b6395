"""The router's arrays, and the way from tokens to their experts."""

import functools

import jax
import jax.numpy as jnp

from jmoe import _checks
from jmoe.layers.config import MoEConfig
from jmoe.layers.tokens import Routes, Tokens
from jmoe.ops.runner import clip_to_int32
from jmoe.routing import route, router_logits

#: The arrays that decide how much each expert, a shared one too, adds to a token.
ROUTER_ARRAYS = ("router", "router_bias", "selection_bias", "shared_output_gate")

#: Those of them that a layer has, by name. A stack's have a first axis of layers.
Router = dict[str, jax.Array]


def clamped_index(router: Router, index: jax.Array | None) -> jax.Array | None:
    """A layer's index as an int32 within the stack that `router` is of; or None for no stack."""
    return None if index is None else clip_to_int32(index, 0, len(router["router"]) - 1)


def router_at(router: Router, index: jax.Array | None) -> Router:
    """The router of the layer `index` of a stack, or for None that of the only layer."""
    index = clamped_index(router, index)
    return router if index is None else {name: array[index] for name, array in router.items()}


def logits_of(router: Router, x: jax.Array) -> jax.Array:
    """`[T, H]` to float32 `[T, E]`."""
    logits = router_logits(_checks.at_most_float32(x), router["router"])
    if "router_bias" in router:
        logits += router["router_bias"].astype(jnp.float32)[None]
    return logits


def choose_experts(config: MoEConfig, router: Router, x: jax.Array) -> Routes:
    """`[T, H]` to `[T, k]` ids and weights."""
    return route(logits_of(router, x), config.routing, config.top_k, router.get("selection_bias"))


@functools.partial(jax.jit, static_argnames="config")
def route_tokens(
    config: MoEConfig, router: Router, tokens: Tokens, index: jax.Array | None
) -> Routes:
    """`[..., H]` to `[..., k]` ids and weights, in layer `index` if any."""
    ids, weights = choose_experts(config, router_at(router, index), tokens.flattened().x)
    return ids.reshape(*tokens.shape, config.top_k), weights.reshape(*tokens.shape, config.top_k)
