"""What a call is given for each token, and the checks of it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.ops.eager import Padding

#: Each token's expert ids and their weights, both `[..., k]`.
Routes = tuple[jax.Array, jax.Array]


class Tokens(NamedTuple):
    """Arrays with the same first axes, which are padded, chunked and split over a mesh together.

    Attributes:
        x: `[..., H]`.
        mask: `[...]`, false or 0 for padding. None means that there is none.
        routes: The caller's own. None leaves the choice to the router.
    """

    x: jax.Array
    mask: jax.Array | None = None
    routes: Routes | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes that count tokens."""
        return self.x.shape[:-1]

    def flattened(self) -> "Tokens":
        """With one such axis."""
        count, axes = math.prod(self.shape), len(self.shape)
        return jax.tree.map(lambda array: array.reshape(count, *array.shape[axes:]), self)

    def padded(self, padding: Padding) -> "Tokens":
        """Flattened and padded on the host, with a mask that leaves out the new rows."""
        return padding.pad(self)._replace(mask=padding.mask(self.mask))

    def unless_padding(self, array: jax.Array, other: int) -> jax.Array:
        """`[..., n]` values, with `other` in place of those of padding."""
        return array if self.mask is None else jnp.where(self.mask[..., None], array, other)


def checked_tokens(
    hidden_size: int,
    x: ArrayLike,
    mask: ArrayLike | None = None,
    routes: tuple[ArrayLike, ArrayLike] | None = None,
) -> Tokens:
    """A call's arguments as arrays; it raises unless their types and shapes fit."""
    x = _checks.float_array("x", x, batch=True)
    check_width(x.shape, hidden_size)
    if mask is not None:
        mask = _checks.any_array("mask", mask, batch=True)
        check_mask(mask, x.shape)
    if routes is None:
        return Tokens(x, mask)
    ids = _checks.integer_array("expert_ids", routes[0], batch=True)
    weights = _checks.float_array("expert_weights", routes[1], batch=True)
    names = ["tokens"] if x.ndim == 2 else [f"x.shape[{axis}]" for axis in range(x.ndim - 1)]
    axes = dict(zip(names, x.shape[:-1], strict=True))
    _checks.check_shape("expert_ids", ids.shape, **axes, k=None)
    _checks.check_shape("expert_weights", weights.shape, **axes, k=ids.shape[-1])
    return Tokens(x, mask, (ids, weights))


def check_layer_index(index: ArrayLike, num_layers: int) -> None:
    """For an index whose value the host knows."""
    if not 0 <= index < num_layers:  # type: ignore[operator]
        raise IndexError(f"layer_index is {index}; it should be from 0 to {num_layers - 1}")


def check_width(shape: tuple[int, ...], hidden_size: int) -> None:
    if shape[-1:] != (hidden_size,):
        raise ValueError(
            f"x has shape {list(shape)}; it should be [..., hidden_size={hidden_size}]"
        )


def check_mask(mask: jax.Array | np.ndarray, shape: tuple[int, ...]) -> None:
    """For tokens of this `shape`. Integers are taken too, since tokenizers give those."""
    if mask.dtype.kind not in "biu":
        raise TypeError(f"mask has dtype {mask.dtype}; it should hold booleans or integers")
    if mask.shape != shape[:-1]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; it should be {list(shape[:-1])}, "
            "with one value for each token of x"
        )
