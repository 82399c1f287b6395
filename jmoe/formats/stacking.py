"""Builds the arrays of all experts one expert at a time, so that scratch never exceeds one's."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_weights_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}; it should be [experts, inputs, outputs], with no empty axis"
        )


def stack_experts(count: int, make: Callable[[int], Arrays]) -> Arrays:
    """The arrays of `make(0)`, `make(1)`, ... stacked in place on the device."""
    whole: Arrays = {}
    for index in range(count):
        expert = make(index)
        whole = whole or {name: jnp.zeros((count, *a.shape), a.dtype) for name, a in expert.items()}
        # Waiting keeps the host from queueing every expert's inputs ahead of the device.
        whole = jax.block_until_ready(_set_expert(whole, expert, index))
    return whole


@functools.partial(jax.jit, donate_argnums=0)
def _set_expert(whole: Arrays, expert: Arrays, index: int) -> Arrays:
    return {
        name: jax.lax.dynamic_update_index_in_dim(array, expert[name], index, 0)
        for name, array in whole.items()
    }
