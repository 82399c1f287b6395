"""The layer's computation, as jitted functions of plain pytrees."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe import _checks
from jmoe.backends.protocol import Experts
from jmoe.backends.registry import NATIVE
from jmoe.formats.packed import PackedWeights
from jmoe.layers.config import MoEConfig
from jmoe.ops.batching import chunked
from jmoe.ops.runner import Runner, clean_routes, clip_to_int32, run_experts
from jmoe.routing import route, router_logits

Routes = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """A layer's arrays; or a stack's, with a first axis of layers on those in `routing`."""

    config: MoEConfig = dataclasses.field(metadata={"static": True})
    routing: dict[str, jax.Array]
    routed: tuple[Runner, Experts]
    shared: tuple[Runner, Experts] | None

    def at(self, index: jax.Array | None) -> "Layer":
        """One layer of a stack, or for None the only one. No expert moves; only an offset does."""
        routing, place = routing_at(self.routing, index)

        def move(runner: Runner, experts: Experts) -> tuple[Runner, Experts]:
            return runner, dataclasses.replace(experts, first_expert=place * experts.count)

        return Layer(
            config=self.config,
            routing=routing,
            routed=move(*self.routed),
            shared=move(*self.shared) if self.shared else None,
        )


def routing_at(
    routing: dict[str, jax.Array], index: jax.Array | None
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The routing arrays of one layer of a stack, or for None the only one; and its place."""
    if index is None:
        return routing, jnp.int32(0)
    place = clip_to_int32(index, 0, len(routing["router"]) - 1)
    return {name: array[place] for name, array in routing.items()}, place


@jax.jit
def forward(
    layer: Layer,
    x: jax.Array,
    routes: Routes | None = None,
    index: jax.Array | None = None,
    mask: jax.Array | None = None,
) -> jax.Array:
    """`[..., H]` to `[..., H]`, by the caller's `routes` if given, through layer `index` if any."""
    tokens = x.reshape(-1, layer.config.hidden_size)
    real = None if mask is None else mask.reshape(-1, 1).astype(bool)
    return run_layer(layer.at(index), tokens, routes, real, x.dtype).reshape(x.shape)


def run_layer(
    layer: Layer,
    tokens: jax.Array,
    routes: Routes | None,
    real: jax.Array | None,
    dtype: DTypeLike,
    run_routed: Callable[..., jax.Array] = run_experts,
    copies: int = 1,
) -> jax.Array:
    """`[T, H]` to `[T, H]` of `dtype`. `run_routed` needs the scratch of `copies` such batches.

    Tokens that are not `real` `[T, 1]` use no expert.
    """
    config = layer.config

    def chunk(batch: tuple[jax.Array, Routes | None, jax.Array | None], start: object) -> jax.Array:
        tokens, routes, real = batch

        def unless_padding(array: jax.Array, other: int) -> jax.Array:
            return array if real is None else jnp.where(real, array, other)

        # NaN in padding would reach the router's gradient, as zero times NaN.
        rows = unless_padding(_checks.at_most_float32(tokens), 0)
        if routes is None:
            ids, weights = choose_experts(config, layer.routing, rows)
        else:
            ids, weights = routes
        if routes is not None or config.routing.function:
            ids, weights = clean_routes(ids, weights, config.num_experts)
        ids, weights = unless_padding(ids, config.num_experts), unless_padding(weights, 0)
        runner, experts = layer.routed
        y = run_routed(runner, rows, ids, weights, experts)
        if layer.shared:
            ids = unless_padding(jnp.zeros((rows.shape[0], 1), jnp.int32), 1)
            y = y.astype(jnp.float32) + _shared_expert(layer, rows, ids).astype(jnp.float32)
        return y.astype(dtype)

    top_k = config.top_k if routes is None else routes[0].shape[1]
    in_chunks = chunked(chunk, tokens.shape[0], copies * _scratch_bytes(layer, top_k))
    return in_chunks((tokens, routes, real))


def choose_experts(config: MoEConfig, routing: dict[str, jax.Array], x: jax.Array) -> Routes:
    """`[T, H]` to `[T, k]` ids and weights."""
    return route(logits_of(routing, x), config.routing, config.top_k, routing.get("selection_bias"))


def logits_of(routing: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    """`[T, H]` to float32 `[T, E]`."""
    logits = router_logits(_checks.at_most_float32(x), routing["router"])
    if "router_bias" in routing:
        logits += routing["router_bias"].astype(jnp.float32)[None]
    return logits


def _scratch_bytes(layer: Layer, top_k: int) -> int:
    """For each token: the experts' own scratch, a chunk's rows in and out, and routing."""
    total = 8 * layer.config.hidden_size + 16 * layer.config.num_experts
    if layer.shared:
        runner, experts = layer.shared
        total += runner.scratch_bytes(experts, 1)
    runner, experts = layer.routed
    return total + runner.scratch_bytes(experts, top_k)


def _shared_expert(layer: Layer, x: jax.Array, ids: jax.Array) -> jax.Array:
    """`ids` are 0, or 1 for none, where `x` is zero."""
    assert layer.shared
    runner, experts = layer.shared
    share = jnp.ones((x.shape[0], 1), jnp.float32)
    if "shared_output_gate" in layer.routing:
        share = jax.nn.sigmoid(router_logits(x, layer.routing["shared_output_gate"][:, None]))
    projections = [w for w in (experts.gate, experts.up, experts.down) if w is not None]
    is_float = not any(w.format.is_quantized for w in projections)
    if is_float and layer.routed[0].context.target.platform != "cpu":
        # An accelerator's dense matmul beats any grouped one; XLA's on CPU would widen the weights.
        return share * _dense(x, experts, layer.config)
    if is_float and layer.routed[0].backend.name == NATIVE:
        runner = Runner(layer.routed[0].backend, runner.context)
    return run_experts(runner, x, ids, share, experts)


def _dense(x: jax.Array, experts: Experts, config: MoEConfig) -> jax.Array:
    precision = jax.lax.Precision.HIGHEST if config.dtype == jnp.float32 else None

    def project(rows: jax.Array, weights: PackedWeights) -> jax.Array:
        matrix = weights.arrays["codes"][experts.first_expert]
        dtype = matrix.dtype if matrix.dtype == config.dtype else jnp.float32
        rows, matrix = rows.astype(dtype), matrix.astype(dtype)
        return jnp.dot(rows, matrix, precision=precision, preferred_element_type=jnp.float32)

    gate = None if experts.gate is None else project(x, experts.gate)
    return project(experts.activation(gate, project(x, experts.up)), experts.down)
