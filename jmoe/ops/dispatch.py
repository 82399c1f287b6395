"""Every call into a backend: what is the same for all of them is done here, once.

`multiply_groups` and `run_experts` are the only ways in, and both go through `_call`, which holds
the rules for JAX's transformations.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe import _compat
from jmoe.backends.protocol import Backend, Context, Experts, Groups, Problem
from jmoe.backends.selection import PORTABLE_LAYOUT, Selection
from jmoe.formats.packed import PackedWeights
from jmoe.ops.backward import Backward
from jmoe.ops.batching import fold_vmap, in_chunks
from jmoe.ops.composed import composed_scratch_bytes, run_composed


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Runner:
    """A backend and how to call it. Backends need not be hashable, so they compare by identity."""

    backend: Backend
    context: Context

    @classmethod
    def of(cls, selection: Selection, problem: Problem) -> "Runner":
        context = Context(
            target=selection.target,
            dtype=problem.dtype,
            interpret=selection.interpret,
            activations=problem.activations,
        )
        return cls(selection._implementation, context)

    def __hash__(self) -> int:
        return hash((id(self.backend), self.context))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Runner):
            return NotImplemented
        return other.backend is self.backend and other.context == self.context

    def fuses(self, experts: Experts) -> bool:
        """Whether the backend's own `run_experts` supports everything that `experts` uses."""
        declared = set(getattr(self.backend, "fused_features", ()))
        return hasattr(self.backend, "run_experts") and experts.features <= declared

    def scratch_bytes(self, experts: Experts, top_k: int) -> int:
        """Temporary bytes that `run_experts` needs for each token."""
        if self.fuses(experts) and hasattr(self.backend, "scratch_bytes"):
            return max(self.backend.scratch_bytes(experts, top_k, self.context), 1)
        return composed_scratch_bytes(experts, top_k)


@partial(jax.jit, static_argnames="out_dtype")
def multiply_groups(
    runner: Runner, x: jax.Array, weights: PackedWeights, groups: Groups, out_dtype: np.dtype
) -> jax.Array:
    """`[M, K]` to `[M, N]`, with zeros in the rows that no group covers."""
    if x.shape[0] == 0:
        return jnp.zeros((0, weights.n), out_dtype)

    def compute(x: jax.Array, shared: tuple[PackedWeights, Groups]) -> jax.Array:
        weights, groups = shared

        def chunk(take: Callable[[jax.Array], jax.Array], start: jax.Array | int) -> jax.Array:
            rows = take(x)
            bounds = jnp.clip(groups.bounds - start, 0, rows.shape[0])
            out = runner.backend.grouped_matmul(
                rows, weights, Groups(bounds, groups.first_expert), out_dtype, runner.context
            )
            row = jnp.arange(rows.shape[0], dtype=jnp.int32)[:, None]
            return jnp.where((row >= bounds[0]) & (row < bounds[-1]), out, 0).astype(out_dtype)

        return in_chunks(chunk, x.shape[0], 4 * (weights.k + 2 * weights.n))

    def widen(shared: tuple[PackedWeights, Groups], copies: int) -> tuple[PackedWeights, Groups]:
        weights, groups = shared
        return weights, Groups(groups.bounds * copies, groups.first_expert)

    backward, shared = Backward(runner.backend, runner.context), (weights, groups)
    pull = _pullback(backward.multiply_groups, backward.learns(shared), widen)
    return _call(fold_vmap(_enter(runner, compute), widen), pull, x, shared)


@partial(jax.jit, static_argnames="shards")
def run_experts(
    runner: Runner,
    x: jax.Array,
    expert_ids: jax.Array,
    expert_weights: jax.Array,
    experts: Experts,
    shards: int = 1,
) -> jax.Array:
    """`[T, H]`, `[T, k]` and `[T, k]` to `[T, H]`, in float32 or in `x`'s type.

    Ids and weights are as `clean_routes` returns them. About one in `shards` ids names an expert.
    """
    if expert_ids.size == 0:
        return jnp.zeros_like(x)
    backend: Any = runner.backend
    run: Any = backend.run_experts if runner.fuses(experts) else partial(run_composed, backend)

    def compute(tokens: tuple[jax.Array, ...], experts: Experts) -> jax.Array:
        return in_chunks(
            lambda take, _: run(*map(take, tokens), experts, runner.context),
            tokens[0].shape[0],
            runner.scratch_bytes(experts, expert_ids.shape[1]),
        )

    backward = Backward(runner.backend, runner.context, shards)
    pull = _pullback(backward.run_experts, backward.learns(experts))
    return _call(fold_vmap(_enter(runner, compute)), pull, (x, expert_ids, expert_weights), experts)


def repack(runner: Runner, weights: PackedWeights, *, undo: bool = False) -> PackedWeights:
    """Portable weights in the backend's layout, or with `undo` the other way round."""
    if runner.backend.layout == PORTABLE_LAYOUT:
        return weights
    return dataclasses.replace(weights, arrays=_repack(runner, weights, undo))


@partial(jax.jit, static_argnames="undo")
def _repack(runner: Runner, weights: PackedWeights, undo: bool) -> dict[str, jax.Array]:
    convert = runner.backend.unpack if undo else runner.backend.pack
    return convert(weights, runner.context.target)


def clean_routes(
    expert_ids: jax.Array, expert_weights: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """int32 ids and float32 weights. An id outside `[0, count)` becomes `count`, of weight 0."""
    if expert_ids.dtype.itemsize < 4:
        expert_ids = expert_ids.astype(jnp.int32)  # `count` may not fit the narrow type.
    valid = (expert_ids >= 0) & (expert_ids < count)
    return (
        jnp.where(valid, expert_ids, count).astype(jnp.int32),
        jnp.where(valid, expert_weights.astype(jnp.float32), 0),
    )


def clip_to_int32(values: jax.Array, low: int, high: int) -> jax.Array:
    """Integers of any type to int32, clipped before they are narrowed."""
    limits = jnp.iinfo(values.dtype)
    low, high = max(low, int(limits.min)), min(high, int(limits.max))
    return jnp.clip(values, low, high).astype(jnp.int32)


def _call(
    forward: Callable[[Any, Any], jax.Array], pull: Callable[..., Any], rows: Any, shared: Any
) -> jax.Array:
    """`forward(rows, shared)`, whose cotangents are `pull((rows, dy), shared)`."""
    call = jax.custom_vjp(forward)
    call.defvjp(
        lambda *arguments: (call(*arguments), arguments),
        lambda arguments, dy: pull((arguments[0], dy), arguments[1]),
    )
    # Under `shard_map`, these casts transpose to the sums that repeated arguments need.
    axes = frozenset().union(*map(_compat.varying_axes, jax.tree.leaves((rows, shared))))
    return call(*jax.tree.map(lambda array: _compat.vary(array, axes), (rows, shared)))


def _pullback(backward: Callable[..., Any], learns: bool, *widen: Any) -> Callable[..., Any]:
    """`backward`, which `vmap` folds into the batch unless each copy has weight gradients."""
    backward = partial(_compat.without_variance, backward)
    of_rows = fold_vmap(lambda rows, shared: backward(rows, shared)[0], *widen)
    of_all = jax.custom_batching.sequential_vmap(lambda rows, shared: backward(rows, shared))

    def pull(*arguments: Any) -> Any:
        arguments = jax.tree.map(_constant, arguments)
        drows, dshared = of_all(*arguments) if learns else (of_rows(*arguments), None)
        return drows, jax.tree.map(_or_zeros, dshared, arguments[1], is_leaf=lambda n: n is None)

    return pull


def _or_zeros(cotangent: jax.Array | None, arrays: object) -> object:
    """Real zeros for frozen floats: None would never reach the tripwire in `formats.gradients`."""
    if cotangent is not None:
        return cotangent
    return jax.tree.map(
        lambda a: jnp.zeros_like(a) if jnp.issubdtype(a.dtype, jnp.floating) else None, arrays
    )


@jax.custom_jvp
def _constant(array: jax.Array) -> jax.Array:
    return array


@_constant.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError("jmoe's experts have first derivatives only, in reverse mode")


def _enter(runner: Runner, compute: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`compute`, refused on a platform that it was not made for, and hidden from `check_vma`."""
    backend, target = runner.backend, runner.context.target

    def guarded(rows: Any, shared: Any) -> jax.Array:
        if "*" not in backend.platforms and not runner.context.interpret:
            message = (
                f"these weights are prepared for {backend.name} on {target}, and cannot run on "
                "{platform}. Call prepare() to repack them for the attached device, or "
                f"prepare(target='{target}', interpret=True) to interpret the kernels"
            )
            rows = jax.tree.map(lambda a: _compat.only_on(a, target.platform, message), rows)
        return _compat.without_variance(compute, rows, shared)

    return guarded
