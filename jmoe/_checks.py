"""Checks of arguments. Each error names the argument, what it was and what it should be."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FLOATS = ("bfloat16", "float16", "float32", "float64")


def check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} is {value!r}; it should be a positive integer")


def check_type(name: str, value: Any, *kinds: type | None) -> None:
    if not any(value is None if kind is None else isinstance(value, kind) for kind in kinds):
        wanted = " or ".join("None" if kind is None else kind.__name__ for kind in kinds)
        raise TypeError(f"{name} is {value!r}; its type should be {wanted}")


def check_shape(name: str, shape: tuple[int, ...], **axes: int | None) -> None:
    """`axes` names each axis in order, with its size, or None for any."""
    sizes = axes.values()
    if len(shape) != len(axes) or any(
        n not in (None, m) for m, n in zip(shape, sizes, strict=True)
    ):
        wanted = ", ".join(axis if n is None else f"{axis}={n}" for axis, n in axes.items())
        raise ValueError(f"{name} has shape {list(shape)}; it should be [{wanted}]")


def compute_dtype(dtype: DTypeLike) -> np.dtype:
    """The least precision that the expert matmuls may use."""
    try:
        name = None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ("bfloat16", "float32"):
        raise ValueError(f"dtype is {name or repr(dtype)}; it should be bfloat16 or float32")
    return jnp.dtype(name)


def activation_format(name: str | None) -> str | None:
    if name not in (None, "fp8"):
        raise ValueError(f"activation_format is {name!r}; it should be 'fp8' or None")
    return name


def float_array(name: str, value: Any) -> jax.Array:
    array = _array(name, value)
    if array.dtype.name not in FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; it should be one of {', '.join(FLOATS)}")
    return array


def integer_array(name: str, value: Any) -> jax.Array:
    array = _array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {array.dtype}; it should hold integers")
    return array


def at_most_float32(array: jax.Array) -> jax.Array:
    """Backends never see float64, which `jax_enable_x64` lets in."""
    return array.astype(jnp.float32) if array.dtype == jnp.float64 else array


def _array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}; it should be an array") from error
