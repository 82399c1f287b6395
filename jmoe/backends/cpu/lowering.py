"""Chooses between a native call and plain JAX when a program is lowered, not when it is traced.

A traced program may yet be exported, or compiled for another platform, where the library is absent.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

Function = Callable[..., jax.Array]


def native_or_plain(
    native: Function, plain: Function, x: jax.Array, *rest: object, columns: int
) -> jax.Array:
    """`native(x, *rest)` in a program for this process's CPU, and `plain(x, *rest)` in any other.

    Both return float32 `[len(x), columns]`. Only the one that is used is ever traced.
    """
    leaves, structure = jax.tree.flatten((x, *rest))

    def of_leaves(function: Function) -> Function:
        return lambda *leaves: function(*jax.tree.unflatten(structure, leaves))

    return _choice.bind(*leaves, native=of_leaves(native), plain=of_leaves(plain), columns=columns)


def _result_type(
    x: jax.core.ShapedArray, *_: jax.core.ShapedArray, columns: int, **functions: Function
) -> jax.core.ShapedArray:
    sharding = x.sharding.update(spec=jax.P(x.sharding.spec[0], None))
    return x.update(
        shape=(x.shape[0], columns), dtype="float32", weak_type=False, sharding=sharding
    )


def _lower(
    context: mlir.LoweringRuleContext,
    *arguments: ir.Value,
    native: Function,
    plain: Function,
    columns: int,
) -> Sequence[ir.Value]:
    module = context.module_context
    runs_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    function = native if runs_here else plain
    return mlir.lower_fun(function, multiple_results=False)(context, *arguments)


_choice = Primitive("jmoe_native_or_plain")
_choice.def_abstract_eval(_result_type)
_choice.def_impl(lambda *leaves, native, **_: native(*leaves))  # Only under `disable_jit`.
mlir.register_lowering(_choice, _lower)
