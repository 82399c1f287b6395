"""Makes it an error, and not a silent zero, to ask for a gradient through quantizing.

Codes are integers, for which JAX has no cotangents. So a float scalar that depends on the weights,
the tripwire, travels beside the codes, and what is computed from them is tied to it. A cotangent of
that result then reaches the tripwire and raises, unless `stop_gradient` came between.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def tripwire(weights: jax.Array) -> jax.Array:
    """A scalar that raises if a cotangent passes through it to the `[E, K, N]` weights."""
    return _refuse_cotangent_p.bind(weights[0, 0, 0].astype(jnp.float32))


def tie(array: jax.Array, wire: jax.Array | None) -> jax.Array:
    """`array`, whose cotangent also goes to `wire` if there is one. Integers have none."""
    if wire is None or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return _tie(array, wire)


@jax.custom_jvp
def _tie(array: jax.Array, wire: jax.Array) -> jax.Array:
    return array


_tie.defjvps(
    lambda dot, *_: dot, lambda dot, array, *_: jnp.zeros_like(array) * dot.astype(array.dtype)
)


def _refuse(cotangent: jax.Array, scalar: object) -> NoReturn:
    raise TypeError(
        "quantizing, like repacking for a kernel, has no gradient, so that of the weights would be "
        "lost. To train them, use jmoe.fake_quantize(w, format) or layer.quantize(format, "
        "trainable=True); to freeze them, start from jax.lax.stop_gradient(w)"
    )


# The identity in every way, but for its transpose. JAX does not transpose for a zero cotangent.
_refuse_cotangent_p = Primitive("jmoe_refuse_cotangent")
_refuse_cotangent_p.def_impl(lambda scalar: scalar)
_refuse_cotangent_p.def_abstract_eval(lambda scalar: scalar)
mlir.register_lowering(_refuse_cotangent_p, lambda _, scalar: [scalar])
batching.defvectorized(_refuse_cotangent_p)
ad.deflinear2(_refuse_cotangent_p, _refuse)
