"""The state of a set of experts: their projections and biases, and the backend that runs them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe.backends.dispatch import Runner
from jmoe.backends.first_use import choose_checked
from jmoe.backends.protocol import Experts, Problem, Target
from jmoe.backends.registry import FALLBACK
from jmoe.backends.selection import BackendChoice, Selection, choose_in_place
from jmoe.backends.targets import attached_target
from jmoe.backends.weights import QuantizedWeights, problem_of, wrap_floats
from jmoe.layers.config import MoEConfig

PROJECTIONS = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")


class PackedVariable(nnx.Variable):
    """Holds one projection's `QuantizedWeights`. It is no `Param`, so optimizers leave it alone."""


class ExpertSet(nnx.Module):
    """`gate` and `up` `[E, H, I]`, `down` `[E, I, H]`, and a bias `[E, outputs]` for each.

    The projections are all float `Param`s, or all packed for one backend, or all portable.
    """

    gate: nnx.Variable | None
    up: nnx.Variable
    down: nnx.Variable

    def __init__(self, arrays: Mapping[str, Any], *, shared: bool, pinned: Selection | None = None):
        """`pinned` is the backend that a caller named for float projections."""
        for name in (*PROJECTIONS, *BIASES):
            value = arrays.get(name)
            kind = PackedVariable if isinstance(value, QuantizedWeights) else nnx.Param
            setattr(self, name, None if value is None else kind(value))
        self.shared = shared
        self.pinned = pinned

    def arrays(self) -> dict[str, Any]:
        """The projections and biases that are present, as they are held."""
        variables = {name: getattr(self, name) for name in (*PROJECTIONS, *BIASES)}
        return {name: v.get_value() for name, v in variables.items() if v is not None}

    def projections(self) -> dict[str, QuantizedWeights]:
        held = {name: value for name, value in self.arrays().items() if name in PROJECTIONS}
        return {name: wrap_floats(a) for name, a in held.items()} if self.is_float else held

    @property
    def is_float(self) -> bool:
        """Whether the projections are plain, trainable arrays."""
        return not isinstance(self.up, PackedVariable)

    @property
    def fixed_selection(self) -> Selection | None:
        """The selection that was made ahead of any call, if one was."""
        return self.pinned if self.is_float else self.up.get_value().prepared_for

    def selection(self, config: MoEConfig) -> Selection:
        if fixed := self.fixed_selection:
            return fixed
        backend = None if self.is_float and not self.shared else FALLBACK
        return choose_in_place(self._problem(config), attached_target(), backend)

    def bind(self, config: MoEConfig) -> tuple[Runner, Experts]:
        """What `run_experts` takes, once `Layer.at` has set the first expert."""
        return Runner.of(self.selection(config), self._problem(config)), self._experts(config)

    def prepare(
        self, config: MoEConfig, target: Target, backend: BackendChoice, interpret: bool
    ) -> "ExpertSet":
        problem = self._problem(config)
        selection = choose_checked(problem, target, backend, interpret, self._experts(config))
        packed = {name: w._repacked(selection) for name, w in self.projections().items()}
        return ExpertSet(self.arrays() | packed, shared=self.shared)

    def pin(self, config: MoEConfig, backend: BackendChoice) -> "ExpertSet":
        """Float experts on a named backend: still trainable if it reads them in place."""
        prepared = self.prepare(config, attached_target(), backend, interpret=False)
        if prepared.up.get_value()._layout != self.projections()["up"]._layout:
            return prepared
        return ExpertSet(self.arrays(), shared=self.shared, pinned=prepared.fixed_selection)

    def portable(self) -> "ExpertSet":
        portable = {name: w.portable() for name, w in self.projections().items()}
        return ExpertSet(self.arrays() | thaw(portable), shared=self.shared)

    def _problem(self, config: MoEConfig) -> Problem:
        packed = (w.packed for w in self.projections().values())
        return problem_of(packed, config.dtype, None if self.shared else config.activation_format)

    def _experts(self, config: MoEConfig) -> Experts:
        packed = {name: w.packed for name, w in self.projections().items()}
        fields: dict[str, Any] = {"gate": None, **self.arrays(), **packed}
        return Experts(
            **fields,
            first_expert=None,  # type: ignore[arg-type]
            count=1 if self.shared else config.num_experts,
            activation=config.activation,
            weight_on_input=config.routing.weight_on_input and not self.shared,
        )


def thaw(projections: Mapping[str, QuantizedWeights]) -> dict[str, QuantizedWeights | jax.Array]:
    """Plain arrays if no projection is quantized; otherwise the projections as they are."""
    if any(w.packed.format.is_quantized for w in projections.values()):
        return dict(projections)
    return {
        name: jnp.asarray(w.portable().packed.arrays["codes"]) for name, w in projections.items()
    }
