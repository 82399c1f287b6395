"""The layer's computation on a mesh: each device runs the one-device layer on its own share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmoe.backends.protocol import Experts
from jmoe.layers.config import MoEConfig
from jmoe.layers.experts import ExpertSet
from jmoe.layers.forward import Layer, Routes, choose_experts, routing_at, run_layer
from jmoe.layers.sharding import exchange, shares
from jmoe.layers.sharding.axes import MeshAxes
from jmoe.layers.sharding.cut import Cut
from jmoe.layers.sharding.experts import ShardedExperts
from jmoe.layers.stats import RouterStats, Sums, from_sums, router_sums
from jmoe.ops.runner import Runner, clean_routes, run_experts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bound:
    """`ShardedExperts` and their backend, as a plain pytree."""

    runner: Runner
    cut: Cut
    arrays: dict[str, Any]
    shared: bool = dataclasses.field(metadata={"static": True})
    stacked: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, experts: ShardedExperts, config: MoEConfig) -> "Bound":
        return cls(
            runner=experts.runner(config),
            cut=experts.cut,
            arrays=experts.arrays(),
            shared=experts.shared,
            stacked=experts.stacked,
        )

    def for_each_array(self, function: Callable[..., Any]) -> "Bound":
        arrays = {
            name: shares.for_each_array(self.cut, name, value, function, stacked=self.stacked)
            for name, value in self.arrays.items()
        }
        return dataclasses.replace(self, arrays=arrays)

    def own(self, config: MoEConfig) -> tuple[Runner, Experts]:
        """Inside `shard_map`: this device's share, as `ExpertSet.bind` would give it."""
        arrays = self.arrays
        if not self.stacked:
            arrays = {name: shares.own_share(self.cut, name, v) for name, v in arrays.items()}
        experts = ExpertSet(arrays, shared=self.shared)._experts(config)
        return self.runner, dataclasses.replace(experts, count=self.cut.own_experts)


@functools.partial(jax.jit, static_argnums=0)
def forward_on_mesh(
    config: MoEConfig,
    routing: dict[str, jax.Array],
    sets: tuple[Bound, Bound | None],
    x: jax.Array,
    routes: Routes | None,
    index: jax.Array | None,
    mask: jax.Array | None,
) -> jax.Array:
    """As `forward`, with the routed experts and any shared one in `sets`."""
    cut, axes = sets[0].cut, sets[0].cut.axes
    count = math.prod(x.shape[:-1])
    if count == 0:
        return jnp.zeros_like(x)

    def one(tokens: Any, routing: Any, sets: Any, index: Any) -> Any:
        (rows, routes, real), (routed, shared) = tokens, (s and s.own(config) for s in sets)
        layer = Layer(config=config, routing=routing, routed=routed, shared=shared).at(index)
        real = _real_rows(axes, len(rows), count) if real is None else real
        run = functools.partial(_run_experts, cut) if axes.expert else run_experts
        dtype = jnp.float32 if axes.tensor else x.dtype
        y = run_layer(layer, rows, routes, real, dtype, run, copies=axes.size(axes.expert))
        return (jax.lax.psum(y, axes.tensor) if axes.tensor else y).astype(x.dtype)

    def each(function: Callable[..., Any]) -> tuple[Any, ...]:
        return tuple(bound and bound.for_each_array(function) for bound in sets)

    whole = axes.sharding()
    inputs = (whole, each(lambda _, *split: axes.sharding(*split)), whole)
    y = _over_tokens(
        axes, one, (x, routes, _column(mask)), inputs, routing, each(axes.place), index
    )
    return _shaped_like(axes, y, x, x.shape)


@functools.partial(jax.jit, static_argnums=(0, 1))
def route_on_mesh(
    axes: MeshAxes, config: MoEConfig, routing: dict[str, jax.Array], x: jax.Array
) -> Routes:
    """As `choose_experts`."""

    def one(rows: jax.Array, routing: dict[str, jax.Array]) -> Routes:
        return choose_experts(config, routing, rows)

    routes = _over_tokens(axes, one, x, (axes.sharding(),), routing)
    return jax.tree.map(lambda a: _shaped_like(axes, a, x, (len(x), config.top_k)), routes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def router_stats_on_mesh(
    axes: MeshAxes,
    config: MoEConfig,
    routing: dict[str, jax.Array],
    x: jax.Array,
    mask: jax.Array | None,
    index: jax.Array | None,
) -> RouterStats:
    """As `router_stats`: each device sums over its own tokens."""
    mask = jnp.ones(x.shape[:-1], bool) if mask is None else mask
    if mask.size == 0:  # `shard_map` cannot split nothing.
        x, mask = jnp.zeros((1, config.hidden_size), x.dtype), jnp.zeros(1, bool)

    def one(tokens: tuple[jax.Array, jax.Array], routing: Any, index: Any) -> Sums:
        sums = router_sums(config, routing_at(routing, index)[0], *tokens)
        return jax.tree.map(lambda total: total[None], sums)

    sums = _over_tokens(axes, one, (x, _column(mask)), (axes.sharding(),) * 2, routing, index)
    return from_sums(jax.tree.map(lambda each: each.sum(axis=0, dtype=each.dtype), sums))


def _column(mask: jax.Array | None) -> jax.Array | None:
    return None if mask is None else mask[..., None].astype(bool)


def _over_tokens(
    axes: MeshAxes, function: Callable[..., Any], tokens: Any, shardings: Any, *rest: Any
) -> Any:
    """`function(rows, *rest)` on each device, which gets an equal part of `[..., n]` arrays.

    They are padded with zeros to make the parts equal, and so is the result.
    """
    over = axes.data + axes.expert

    def divide(array: jax.Array) -> jax.Array:
        shape = (math.prod(array.shape[:-1]), array.shape[-1])
        padding = -shape[0] % axes.size(over)
        typed = axes.typed(() if padding else over) if axes.explicit else None
        array = jax.lax.reshape(array, shape, out_sharding=typed)
        return axes.place(jnp.pad(array, [(0, padding), (0, 0)]) if padding else array, over)

    split = axes.sharding(over)
    return axes.on_each(function, (split, *shardings), split)(jax.tree.map(divide, tokens), *rest)


def _shaped_like(
    axes: MeshAxes, rows: jax.Array, x: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """`rows` without padding, in `shape`. On explicit axes, they are split as `x` is."""
    count = math.prod(shape[:-1])
    if len(rows) > count:
        rows = axes.place(rows)[:count]
    spec = jax.typeof(x).sharding.spec[: len(shape) - (shape != x.shape)]
    typed = jax.NamedSharding(axes.mesh, jax.P(*spec)) if axes.explicit else None
    return jax.lax.reshape(rows, shape, out_sharding=typed)


def _real_rows(axes: MeshAxes, rows: int, count: int) -> jax.Array | None:
    """Which of this device's `rows` lie within the batch's `count`, unless all devices' do."""
    if count == rows * axes.size(axes.data + axes.expert):
        return None
    first = jax.lax.axis_index(axes.data + axes.expert) * rows
    return first + jnp.arange(rows, dtype=jnp.int32)[:, None] < count


def _run_experts(
    cut: Cut, runner: Runner, x: jax.Array, ids: jax.Array, weights: jax.Array, experts: Experts
) -> jax.Array:
    """`run_experts` for ids among all the experts, of which this device holds `experts`."""
    over, shards = cut.axes.expert, cut.axes.size(cut.axes.expert)
    ids = jnp.where(ids < cut.experts, ids, -1)  # The id for none may be that of a repeated expert.

    def compute(x: jax.Array, ids: jax.Array, weights: jax.Array) -> jax.Array:
        own = ids - jax.lax.axis_index(over) * experts.count
        routes = clean_routes(own, weights, experts.count)
        return run_experts(runner, x, *routes, experts, shards=shards)

    platform = cut.axes.target.platform
    if ids.size and exchange.ragged_pays(platform, len(ids), ids.shape[1], shards):
        return exchange.by_ragged_all_to_all(compute, x, ids, weights, over, ids // experts.count)
    if exchange.reduce_scatter_is_safe(platform):
        return exchange.by_gathering(compute, x, ids, weights, over)
    return exchange.by_all_to_all(compute, x, ids, weights, over)
