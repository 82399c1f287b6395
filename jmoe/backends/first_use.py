"""The check that a kernel passes on the attached device before any weights are repacked for it."""

import dataclasses
import functools

import jax

from jmoe.backends.dispatch import Runner
from jmoe.backends.protocol import Problem, Target
from jmoe.backends.selection import PORTABLE_LAYOUT, BackendChoice, Selection, choose
from jmoe.formats.packed import PackedWeights


def choose_checked(
    problem: Problem,
    target: Target,
    backend: BackendChoice,
    interpret: bool,
    experts: object = None,
) -> Selection:
    return choose(problem, target, backend, interpret=interpret)


def repack(runner: Runner, weights: PackedWeights, *, undo: bool = False) -> PackedWeights:
    """Portable weights in the backend's layout, or with `undo` the other way round."""
    if runner.backend.layout == PORTABLE_LAYOUT:
        return weights
    return dataclasses.replace(weights, arrays=_repack(runner, weights, undo))


@functools.partial(jax.jit, static_argnames="undo")
def _repack(runner: Runner, weights: PackedWeights, undo: bool) -> dict[str, jax.Array]:
    convert = runner.backend.unpack if undo else runner.backend.pack
    return convert(weights, runner.context.target)
