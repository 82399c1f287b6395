"""Whether a kernel's result agrees with that of `xla`, for the first-use check and the tuner."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmoe.formats.activation_formats import parse_activation_format

_TOLERANCES = {"bfloat16": 3e-2, "float32": 1e-4}  # For the worst row or column, not the mean.

Rows = jax.Array | np.ndarray


def disagreement(
    result: Rows, expected: Rows, dtype: DTypeLike, hidden_format: str | None = None
) -> str | None:
    """How `result` differs from `xla`'s `expected`, or None if it is close enough.

    Both are `[rows, N]`. The first rows, which both have, are compared; the rest must be finite.

    Args:
        dtype: The least precision of the matmuls.
        hidden_format: The activation format of a layer's hidden rows, if they have one.
    """
    format = parse_activation_format(hidden_format)
    tolerance = format.tolerance if format else _TOLERANCES[jnp.dtype(dtype).name]
    difference = _worst_difference(np.asarray(result), np.asarray(expected, np.float64))
    return None if difference <= tolerance else f"differs from xla by {difference:.2g}"


def summarize(error: Exception) -> str:
    """Its type and the start of its message, which from a compiler can run to pages."""
    cause = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {cause}"


def _worst_difference(result: np.ndarray, expected: np.ndarray) -> float:
    """The largest rms difference of a row or a column, with each column scaled to an rms of 1."""
    if not np.isfinite(result).all():
        return np.nan
    rms = np.sqrt(np.square(expected).mean(axis=0))
    rms = np.maximum(rms, rms.min(initial=1, where=rms > 0))  # A column may be all zeros.
    errors = result[: len(expected)].astype(np.float64) - expected[: len(result)]
    squares = np.square(errors / rms)
    # A mean over very few values would be too noisy for the tolerance.
    means = [squares.sum(axis).max() / max(squares.shape[axis], 16) for axis in (0, 1)]
    return float(np.sqrt(np.max(means)))
