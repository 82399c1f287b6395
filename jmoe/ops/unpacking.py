"""A grouped matmul on `xla`, for weights that are packed for a backend that declines the call."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.protocol import Backend, Context, Groups, Problem, Target
from jmoe.backends.xla import XlaBackend, project_groups
from jmoe.backends.xla.matmul import Product, project
from jmoe.backends.xla.portable import window
from jmoe.formats.packed import PackedWeights
from jmoe.ops.runner import Runner


class _Unpacking:
    """`xla` with another backend's layout, from which each tile of rows unpacks its own expert."""

    name = XlaBackend.name
    platforms = XlaBackend.platforms
    priority = XlaBackend.priority
    features = XlaBackend.features

    def __init__(self, packer: Backend) -> None:
        self.packer, self.layout = packer, packer.layout

    def objections(self, problem: Problem, target: Target) -> tuple[str, ...]:
        return ()

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        return self.packer.pack(weights, target)

    def unpack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        return self.packer.unpack(weights, target)

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
    ) -> jax.Array:
        @jax.custom_batching.sequential_vmap  # `xla` maps over tiles, and a backend sees no `vmap`.
        def portable(weights: PackedWeights, expert: jax.Array) -> PackedWeights:
            one = jax.tree.map(lambda a: window(a, expert, shape=(1, *a.shape[1:])), weights)
            return dataclasses.replace(one, arrays=self.unpack(one, context.target))

        def project_unpacked(
            rows: jax.Array, weights: PackedWeights, expert: jax.Array, product: Product
        ) -> jax.Array:
            return project(rows, portable(weights, expert), jnp.int32(0), product)

        return project_groups(x, weights, groups, context, project_unpacked).astype(out_dtype)


@functools.cache  # Runners compare by their backend's identity, so a new one would compile again.
def on_xla(runner: Runner) -> Runner:
    """A runner that takes the same weights as this one, and multiplies with `xla`."""
    return Runner(_Unpacking(runner.backend), runner.context)
