"""What differs between JAX versions, or reaches below JAX's everyday interface."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax._src.config import (
    _check_vma,
    hlo_source_file_canonicalization_regex,
    traceback_in_locations_limit,
)
from jax._src.core import trace_state_clean
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

Tree = TypeVar("Tree")


def only_on(x: jax.Array, platform: str, message: str) -> jax.Array:
    """`x`, in a traced program that raises `message` if it is lowered for another `{platform}`.

    Tracing does not know the platform: a CPU host traces programs for devices that it lacks.
    """
    return _only_on_p.bind(x, platform=platform, message=message)


def _lower_only_on(
    context: mlir.LoweringRuleContext, x: ir.Value, *, platform: str, message: str
) -> list[ir.Value]:
    for lowered_for in context.platforms or context.module_context.platforms:
        if lowered_for != platform:
            raise RuntimeError(message.replace("{platform}", lowered_for))
    return [x]


@contextlib.contextmanager
def without_source_paths() -> Iterator[None]:
    """Programs lowered inside hold no Python tracebacks, and no folder of this computer."""
    # Mosaic GPU records a file for each operation whatever the limit.
    with traceback_in_locations_limit(0), hlo_source_file_canonicalization_regex(r".*[/\\]"):
        yield


def is_tracing() -> bool:
    """Whether this thread is inside any transformation, where even constants give tracers."""
    return not trace_state_clean()


def varying_axes(x: jax.Array | jax.ShapeDtypeStruct) -> frozenset[str]:
    """The `shard_map` axes over which an array, or a result of `eval_shape`, varies."""
    kind = x.manual_axis_type if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x).mat
    return kind.varying if kind else frozenset()


def vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """`x`, varying over `axes` too."""
    missing = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def vary_together(arrays: Tree) -> Tree:
    """A pytree's arrays, each varying wherever any of them does.

    Under `shard_map`, these casts transpose to the sums that repeated arguments need.
    """
    axes = _any_varying_axes(arrays)
    return jax.tree.map(lambda array: vary(array, axes), arrays)


def without_variance(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """A function that has no collectives, with `shard_map`'s `check_vma` off, to be called at once.

    Otherwise every kernel would have to declare, and every loop to match, the axes over which its
    values vary. The result varies wherever any argument does.
    """

    def unchecked(*arguments: object) -> Tree:
        axes, arguments = _any_varying_axes(arguments), jax.tree.map(_unvarying_p.bind, arguments)
        with _check_vma(False):
            result = function(*arguments)
        return jax.tree.map(lambda array: vary(array, axes), result)

    return unchecked if _check_vma.value else function


def _any_varying_axes(arrays: object) -> frozenset[str]:
    return frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))


def _identity(
    name: str,
    abstract_eval: Callable[..., jax.core.ShapedArray],
    lower: Callable[..., list[ir.Value]],
) -> Primitive:
    """A primitive that leaves no trace in the compiled program."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(lambda x, **_: x)  # Only under `disable_jit`.
    mlir.register_lowering(primitive, lower)
    return primitive


_only_on_p = _identity("jmoe_only_on", lambda x, **_: x, _lower_only_on)
_unvarying_p = _identity(
    "jmoe_unvarying",
    lambda x: x.update(manual_axis_type=x.mat.update(varying=frozenset())),
    lambda _, x: [x],
)
