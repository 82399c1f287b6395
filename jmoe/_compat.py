"""What differs between JAX versions, or reaches below JAX's everyday interface."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

_only_on_p = Primitive("jmoe_only_on")
_only_on_p.def_abstract_eval(lambda x, **_: x)
_only_on_p.def_impl(lambda x, **params: jax.jit(lambda x: only_on(x, **params))(x))


def _lower_only_on(context: Any, x: Any, *, platform: str, message: str) -> list[Any]:
    for lowered_for in context.platforms or context.module_context.platforms:
        if lowered_for != platform:
            raise RuntimeError(message.format(platform=lowered_for))
    return [x]


mlir.register_lowering(_only_on_p, _lower_only_on)


def only_on(x: jax.Array, platform: str, message: str) -> jax.Array:
    """`x`, in a program that raises `message` if it is lowered for another `{platform}`.

    Tracing does not know the platform: a CPU host traces programs for devices that it lacks.
    """
    return _only_on_p.bind(x, platform=platform, message=message)
