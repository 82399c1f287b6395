"""Builds a stack one expert at a time, so that scratch never exceeds one expert's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Arrays = dict[str, jax.Array]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_stack_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or 0 in shape:
        raise ValueError(
            f"{name} has shape {shape}; it should be [experts, inputs, outputs], with no empty axis"
        )


def stack_experts(count: int, make: Callable[[int], Arrays]) -> Arrays:
    """The arrays of `make(0)`, `make(1)`, ... stacked in place on the device."""
    stack: Arrays = {}
    for index in range(count):
        expert = make(index)
        stack = stack or {name: jnp.zeros((count, *a.shape), a.dtype) for name, a in expert.items()}
        # Waiting keeps the host from queueing every expert's inputs ahead of the device.
        stack = jax.block_until_ready(_set_expert(stack, expert, index))
    return stack


@functools.partial(jax.jit, donate_argnums=0)
def _set_expert(stack: Arrays, expert: Arrays, index: int) -> Arrays:
    return {
        name: jax.lax.dynamic_update_index_in_dim(array, expert[name], index, 0)
        for name, array in stack.items()
    }
