"""The layer's computation on one device: route, run the experts, add the shared expert."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe import _checks
from jmoe.backends.formula import apply_expert
from jmoe.backends.protocol import Experts
from jmoe.backends.registry import NATIVE
from jmoe.formats.packed import PackedWeights
from jmoe.layers.config import MoEConfig
from jmoe.layers.router import Router, choose_experts, clamped_index, router_at
from jmoe.layers.stats import RouterStats, from_sums, route_and_sum
from jmoe.layers.tokens import Tokens
from jmoe.ops.batching import chunked
from jmoe.ops.runner import Runner, clean_routes, run_experts
from jmoe.routing import router_logits

#: Experts as ops take them, and the backend that runs them.
Runnable = tuple[Runner, Experts]


def run_layer(
    config: MoEConfig,
    router: Router,
    routed: Runnable,
    shared: Runnable | None,
    tokens: Tokens,
    index: jax.Array | None = None,
    *,
    out_dtype: DTypeLike | None = None,
    run_routed: Callable[..., jax.Array] = run_experts,
    batches: int = 1,
) -> jax.Array:
    """`[..., H]` to `[..., H]`.

    Args:
        router: May be empty, if `tokens` have routes.
        index: The layer of a stack.
        out_dtype: By default that of the tokens.
        run_routed: Takes the place of `run_experts`, with the scratch of `batches` such batches.
    """
    router, index = router_at(router, index), clamped_index(router, index)
    (runner, experts), shared = _at(routed, index), shared and _at(shared, index)

    def chunk(tokens: Tokens, start: jax.Array | int) -> jax.Array:
        # NaN in padding would reach the router's gradient, as zero times NaN.
        x = tokens.unless_padding(_checks.at_most_float32(tokens.x), 0)
        ids, weights = tokens.routes or choose_experts(config, router, x)
        if tokens.routes or config.routing.function:
            ids, weights = clean_routes(ids, weights, config.num_experts)
        ids = tokens.unless_padding(ids, config.num_experts)
        y = run_routed(runner, x, ids, tokens.unless_padding(weights, 0), experts)
        if shared:
            ids = tokens.unless_padding(jnp.zeros((x.shape[0], 1), jnp.int32), 1)
            added = _shared_expert(router, runner, shared, x, ids)
            y = y.astype(jnp.float32) + added.astype(jnp.float32)
        return y.astype(out_dtype or tokens.x.dtype)

    rows, scratch = tokens.flattened(), batches * _scratch_bytes(config, routed, shared, tokens)
    return chunked(chunk, rows.shape[0], scratch)(rows).reshape(tokens.x.shape)


forward = jax.jit(run_layer, static_argnames="config")


@functools.partial(jax.jit, static_argnames="config")
def forward_with_stats(
    config: MoEConfig,
    router: Router,
    routed: Runnable,
    shared: Runnable | None,
    tokens: Tokens,
    index: jax.Array | None,
) -> tuple[jax.Array, RouterStats]:
    """As `forward`. The router runs once, over the whole batch, for both results."""
    rows = tokens.flattened()
    routes, sums = route_and_sum(config, router_at(router, index), rows)
    y = run_layer(config, router, routed, shared, rows._replace(routes=routes), index)
    return y.reshape(tokens.x.shape), from_sums(sums)


def _at(runnable: Runnable, index: jax.Array | None) -> Runnable:
    """The experts of one layer of a stack, or for None of the only one. Only an offset moves."""
    runner, experts = runnable
    if experts.first_expert is not None:  # They are one layer's already.
        return runnable
    first = jnp.int32(0) if index is None else index * experts.count
    return runner, dataclasses.replace(experts, first_expert=first)


def _scratch_bytes(
    config: MoEConfig, routed: Runnable, shared: Runnable | None, tokens: Tokens
) -> int:
    """For each token: the experts' own scratch, a chunk's rows in and out, and routing."""
    top_k = tokens.routes[0].shape[-1] if tokens.routes else config.top_k
    total = 8 * config.hidden_size + 16 * config.num_experts
    if shared:
        runner, experts = shared
        total += runner.scratch_bytes(experts, 1)
    runner, experts = routed
    return total + runner.scratch_bytes(experts, top_k)


def _shared_expert(
    router: Router, routed_runner: Runner, shared: Runnable, x: jax.Array, ids: jax.Array
) -> jax.Array:
    """`[T, H]` to `[T, H]`. The `[T, 1]` ids are 0, or 1 for padding, where `x` is zero."""
    runner, experts = shared
    weights = jnp.ones((x.shape[0], 1), jnp.float32)
    if "shared_output_gate" in router:
        weights = jax.nn.sigmoid(router_logits(x, router["shared_output_gate"][:, None]))
    projections = [w for w in (experts.gate, experts.up, experts.down) if w is not None]
    is_float = not any(w.format.is_quantized for w in projections)
    if is_float and routed_runner.context.target.platform != "cpu":
        # An accelerator's dense matmul beats any grouped one; XLA's on CPU would widen the weights.
        return _dense(x, weights, experts, runner.context.dtype)
    if is_float and routed_runner.backend.name == NATIVE:
        runner = Runner(routed_runner.backend, runner.context)
    return run_experts(runner, x, ids, weights, experts)


def _dense(x: jax.Array, weights: jax.Array, experts: Experts, dtype: DTypeLike) -> jax.Array:
    """`[T, H]` through one float expert, times `[T, 1]` weights, by plain matmuls."""
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None

    def multiply(rows: jax.Array, projection: PackedWeights) -> jax.Array:
        matrix = projection.arrays["codes"][experts.first_expert]
        common = matrix.dtype if matrix.dtype == dtype else jnp.float32
        rows, matrix = rows.astype(common), matrix.astype(common)
        return jnp.dot(rows, matrix, precision=precision, preferred_element_type=jnp.float32)

    def select(bias: jax.Array) -> jax.Array:
        return bias[experts.first_expert][None]

    return apply_expert(experts, x, weights, multiply=multiply, select=select)
