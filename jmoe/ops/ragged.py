"""`jax.lax.ragged_dot`'s interface, over `grouped_matmul`."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jmoe import _checks, _compat
from jmoe.backends.targets import attached_target
from jmoe.formats.spec import FLOAT_DTYPES
from jmoe.ops.matmul import check_groups, group_bounds, grouped_matmul
from jmoe.ops.weights import QuantizedWeights

#: The spellings of a precision that lets an accelerator multiply in bfloat16.
_LOW_PRECISIONS = (
    None, "default", "fastest", "bfloat16", "DEFAULT", "BF16_BF16_F32", lax.Precision.DEFAULT,
    lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.BF16_BF16_F32,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class _Types:
    """The arguments `precision` and `preferred_element_type`."""

    precision: lax.PrecisionLike
    result: DTypeLike | None


def ragged_dot(
    lhs: ArrayLike,
    rhs: QuantizedWeights | ArrayLike,
    group_sizes: ArrayLike | Sequence[int],
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    *,
    reduction_order: object = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, for quantized weights too: `[M, K]` by `[E, K, N]` to `[M, N]`.

        y = jmoe.ragged_dot(x, jmoe.quantize(w, "int4").prepare(), group_sizes)

    Quantized weights run as in `grouped_matmul`, and have its derivatives: first ones, in reverse
    mode. Arrays may have any type that `jax.lax.ragged_dot` takes, and have its derivatives. It
    also multiplies them, but for floats of one type on a CPU, which run as in `grouped_matmul`.

    Args:
        lhs: `[M, K]`, sorted by group.
        rhs: `[E, K, N]`, quantized or an array.
        group_sizes: `[E]` integers; with a `group_offset`, `[G]` for any G >= E. Negative sizes
            count as zero, and rows after the last group are zero.
        precision: As in `jax.lax.dot`. By default an accelerator may multiply in bfloat16, and a
            CPU only if `lhs` is bfloat16. Any higher precision multiplies in float32.
        preferred_element_type: The result's type. For quantized weights it is a float type, by
            default that of `lhs`, or float32 if `lhs` holds integers or 8-bit floats.
        group_offset: `[1]` or a scalar: the group of the first matrix in `rhs`. Rows of the groups
            that `rhs` does not hold are zero. It may be traced.
        out_sharding: The result's sharding, on a mesh with explicit axes.
        reduction_order: Passed to `jax.lax.ragged_dot`, in the versions of JAX that have it. The
            kernels for quantized weights choose their own order, so they refuse one.
    """
    lhs, sizes = _checks.any_array("lhs", lhs), _checks.integer_array("group_sizes", group_sizes)
    if not isinstance(rhs, QuantizedWeights):
        rhs = _checks.any_array("rhs", rhs)
    # Like `jax.lax.ragged_dot`, this lets both have further axes, which end up in the result.
    _checks.check_shape("rhs", rhs.shape[:3], experts=None, inputs=None, outputs=None)
    _checks.check_shape("lhs", lhs.shape[:2], rows=None, inputs=rhs.shape[1])
    offset = None if group_offset is None else _scalar(group_offset)
    if offset is None:
        _checks.check_shape("group_sizes", sizes.shape, groups=rhs.shape[0])
    else:
        check_groups(sizes, offset, rhs.shape[0])
    types = _Types(
        tuple(precision) if isinstance(precision, list) else precision, preferred_element_type
    )

    if reduction_order is not None:
        if isinstance(rhs, QuantizedWeights):
            raise ValueError(
                f"reduction_order is {reduction_order!r}; for quantized weights it should be None"
            )
        # Outside `jit`, since an order need not be hashable.
        return _lax_product(types, lhs, rhs, sizes, offset, out_sharding, reduction_order)
    if isinstance(rhs, QuantizedWeights):
        if lhs.dtype.name not in _checks.FLOATS and not jnp.iscomplexobj(lhs):
            lhs = lhs.astype(jnp.float32)
        if (
            types.result is not None
            and (name := jnp.dtype(types.result).name) not in _checks.FLOATS
        ):
            raise ValueError(
                f"preferred_element_type is {name}; for quantized weights it should be one of "
                + ", ".join(_checks.FLOATS)
            )
        multiply = functools.partial(_by_backend, types)
        if out_sharding is not None:
            multiply = jax.sharding.auto_axes(multiply, out_sharding=out_sharding)
        return multiply(lhs, rhs, sizes, offset)
    if out_sharding is not None or not _is_faster_here(lhs, rhs, preferred_element_type):
        return _by_lax(types, lhs, rhs, sizes, offset, out_sharding)
    # Outside a transformation, `grouped_matmul` can pad the rows, and so compile less often.
    return (_differentiable if _compat.is_tracing() else _by_backend)(
        types, lhs, rhs, sizes, offset
    )


def _scalar(group_offset: ArrayLike) -> ArrayLike:
    """`[1]` or a scalar to a scalar, which stays on the host if it is there, to be checked."""
    offset = _checks.integer_array("group_offset", group_offset)
    if offset.shape:
        _checks.check_shape("group_offset", offset.shape, offsets=1)
    is_on_host = isinstance(group_offset, int | np.ndarray | np.generic)
    return np.asarray(group_offset).item() if is_on_host else offset.reshape(())


def _is_faster_here(lhs: jax.Array, rhs: jax.Array, out_dtype: DTypeLike | None) -> bool:
    """Whether a backend takes these on a CPU, where XLA multiplies every row by every matrix."""
    floats = list(FLOAT_DTYPES.values())
    return (
        (lhs.ndim, rhs.ndim, lhs.dtype) == (2, 3, rhs.dtype)
        and rhs.size > 0
        and lhs.dtype in floats
        and (out_dtype is None or jnp.dtype(out_dtype) in floats)
        and attached_target().platform == "cpu"
    )


def _by_backend(
    types: _Types,
    lhs: jax.Array,
    rhs: QuantizedWeights | jax.Array,
    sizes: jax.Array,
    offset: ArrayLike | None,
) -> jax.Array:
    """`grouped_matmul`, in the arithmetic that `precision` means on the weights' device."""
    precision = types.precision
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    parts = precision if isinstance(precision, tuple) else (precision,)
    is_low = all(part in _LOW_PRECISIONS for part in parts)
    if not is_low:  # It raises for what is no precision.
        vector = jax.ShapeDtypeStruct((1,), jnp.float32)
        jax.eval_shape(functools.partial(lax.dot, precision=precision), vector, vector)
    selection = rhs.prepared_for if isinstance(rhs, QuantizedWeights) else None
    on_cpu = (selection.target if selection else attached_target()).platform == "cpu"
    dtype = jnp.bfloat16 if is_low and (lhs.dtype == jnp.bfloat16 or not on_cpu) else jnp.float32
    offset = 0 if offset is None else offset
    return grouped_matmul(lhs, rhs, sizes, group_offset=offset, dtype=dtype, out_dtype=types.result)


def _lax_product(
    types: _Types,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: ArrayLike | None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    reduction_order: object = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`, with clamped sizes and with the `group_offset` that it lacks."""
    bounds = group_bounds(
        sizes, jnp.asarray(0 if offset is None else offset), lhs.shape[0], len(rhs)
    )
    newer = {"out_sharding": out_sharding, "reduction_order": reduction_order}
    given = {name: value for name, value in newer.items() if value is not None}

    def dot(lhs: jax.Array) -> jax.Array:
        return lax.ragged_dot(lhs, rhs, jnp.diff(bounds), types.precision, types.result, **given)  # type: ignore[arg-type]

    if offset is None:
        y = dot(lhs)
    else:  # The rows of earlier groups go round to the end, past the last group, and back.
        y = jnp.roll(dot(jnp.roll(lhs, -bounds[0], axis=0)), bounds[0], axis=0)
    row = jnp.arange(y.shape[0], dtype=jnp.int32).reshape(-1, *[1] * (y.ndim - 1))
    return jnp.where((row >= bounds[0]) & (row < bounds[-1]), y, jnp.zeros_like(y))


_by_lax = jax.jit(_lax_product, static_argnums=(0, 5))


def _tangent_by_lax(
    types: _Types, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (lhs, rhs, *groups), (dlhs, drhs, *_) = primals, tangents
    y = _differentiable(types, *primals)
    terms = [
        _by_lax(types, left, right, *groups)
        for left, right in ((dlhs, rhs), (lhs, drhs))
        if not isinstance(left, SymbolicZero) and not isinstance(right, SymbolicZero)
    ]
    return y, sum(terms, jnp.zeros_like(y))


_with_lax_tangent = jax.custom_jvp(_by_backend, nondiff_argnums=(0,))
_with_lax_tangent.defjvp(_tangent_by_lax, symbolic_zeros=True)
#: `_by_backend`, with derivatives of any order and in either mode.
_differentiable = jax.jit(_with_lax_tangent, static_argnums=0)
