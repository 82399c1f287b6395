"""The state of a set of experts: their projections and biases, and the backend that runs them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe.backends.protocol import Experts, Problem, Target
from jmoe.backends.registry import FALLBACK
from jmoe.backends.selection import (
    PORTABLE_LAYOUT,
    BackendChoice,
    Selection,
    choose_in_place,
    implementation_of,
)
from jmoe.backends.targets import attached_target
from jmoe.formats.quantize import quantize, scale_partner
from jmoe.formats.rounding import Rounding, round_stack
from jmoe.formats.spec import FAMILIES, Format
from jmoe.layers.config import MoEConfig
from jmoe.ops.backward import straight_through
from jmoe.ops.first_use import choose_checked
from jmoe.ops.runner import Runner
from jmoe.ops.weights import (
    QuantizedWeights,
    dequantize,
    problem_of,
    quantized_from,
    repacked,
    wrap_floats,
)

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

    @property
    def target(self) -> Target:
        """The kind of device that holds the arrays."""
        return attached_target()

    def selection(self, config: MoEConfig) -> Selection:
        if fixed := self.fixed_selection:
            return fixed
        backend = None if self.is_float and not self.shared else FALLBACK
        return choose_in_place(self._problem(config), self.target, backend)

    def runner(self, config: MoEConfig) -> Runner:
        return Runner.of(self.selection(config), self._problem(config))

    def bind(self, config: MoEConfig) -> tuple[Runner, Experts]:
        """What `run_experts` takes, once `Layer.at` has set the first expert."""
        return self.runner(config), self._experts(config)

    def holding(self, arrays: Mapping[str, Any], pinned: Selection | None = None) -> "ExpertSet":
        """The same kind of set, with other arrays."""
        return ExpertSet(arrays, shared=self.shared, pinned=pinned)

    def joined(self, sets: Sequence["ExpertSet"]) -> "ExpertSet":
        """Sets like this one, end to end."""
        arrays = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(s.arrays() for s in sets))
        return self.holding(arrays, self.pinned)

    def quantize(self, formats: Mapping[str, Format], method: str) -> "ExpertSet":
        """With each projection in its format, and not yet prepared."""
        projections: dict[str, Any] = {}
        originals = self.projections()
        for name, weights in originals.items():
            partner = originals[other] if (other := scale_partner(name, formats)) else None
            try:
                projections[name] = self._converted(name, weights, formats[name], method, partner)
            except ValueError as error:
                raise ValueError(f"cannot quantize {name}: {error}") from error
        return self.holding(self.arrays() | (thaw(projections) if self.shared else projections))

    def trainable(self, rounding: Rounding) -> "ExpertSet":
        """With float `Param`s that can be quantized by `rounding`; it raises if they cannot."""
        formats = dict(rounding.formats)
        floats = self.portable()
        if not floats.is_float:
            floats = floats.quantize(dict.fromkeys(formats, FAMILIES["f32"]), "nearest").portable()
        jax.eval_shape(lambda floats: floats.quantize(formats, rounding.method), floats)
        return floats

    def rounded(self, rounding: Rounding) -> "ExpertSet":
        """Float experts with the values that quantizing leaves, and the gradients of their own."""
        arrays, formats = self.arrays(), dict(rounding.formats)
        values = {name: jax.lax.stop_gradient(arrays[name]) for name in formats}
        for name, format in formats.items():
            partner = values[other] if (other := scale_partner(name, formats)) else None
            rounded = self._rounded(name, values[name], format, rounding.method, partner)
            arrays[name] = straight_through(arrays[name], rounded)
        return self.holding(arrays)

    def prepare(
        self, config: MoEConfig, target: Target, backend: BackendChoice, interpret: bool
    ) -> "ExpertSet":
        problem = self._problem(config)
        selection = choose_checked(problem, target, backend, interpret, self._experts(config))
        packed = {
            name: self._repacked(name, w, selection) for name, w in self.projections().items()
        }
        return self.holding(self.arrays() | packed)

    def pin(self, config: MoEConfig, backend: BackendChoice) -> "ExpertSet":
        """Float experts on a named backend: still trainable if it reads them in place."""
        prepared = self.prepare(config, self.target, backend, interpret=False)
        selection = prepared.selection(config)
        if implementation_of(selection).layout != PORTABLE_LAYOUT:
            return prepared
        return self.holding(self.arrays(), selection)

    def portable(self) -> "ExpertSet":
        portable = {name: w.portable() for name, w in self.projections().items()}
        return self.holding(self.arrays() | thaw(portable))

    def _converted(
        self,
        name: str,
        weights: QuantizedWeights,
        format: Format,
        method: str,
        partner: QuantizedWeights | None,
    ) -> QuantizedWeights:
        """`weights` in `format`. Quantized ones are expanded an expert at a time."""
        stacks = [w.portable() for w in (weights, partner) if w is not None]

        def convert(own: jax.Array, other: jax.Array | None = None) -> QuantizedWeights:
            return quantized_from(own, quantize(own, format, method=method, partner=other))

        if not any(w.packed.format.is_quantized for w in stacks):
            return convert(*(w.packed.arrays["codes"] for w in stacks))
        if weights.packed.format == format:
            return stacks[0]
        experts = (jax.tree.map(lambda a, e=e: a[e, None], stacks) for e in range(weights.shape[0]))
        pieces = [convert(*map(dequantize, expert)) for expert in experts]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *pieces)

    def _rounded(
        self, name: str, values: jax.Array, format: Format, method: str, partner: jax.Array | None
    ) -> jax.Array:
        return round_stack(values, format, method, partner)

    def _repacked(
        self, name: str, weights: QuantizedWeights, selection: Selection
    ) -> QuantizedWeights:
        return repacked(weights, selection)

    def _count(self, config: MoEConfig) -> int:
        """How many experts one call to the backend chooses among."""
        return 1 if self.shared else config.num_experts

    def _problem(self, config: MoEConfig) -> Problem:
        packed = (w.packed for w in self.projections().values())
        return problem_of(packed, config.dtype, None if self.shared else config.activation_format)

    def _experts(self, config: MoEConfig) -> Experts:
        packed = {name: w.packed for name, w in self.projections().items()}
        fields: dict[str, Any] = {"gate": None, **self.arrays(), **packed}
        return Experts(
            **fields,
            first_expert=None,  # type: ignore[arg-type]
            count=self._count(config),
            activation=config.activation,
            weight_on_input=config.routing.weight_on_input and not self.shared,
        )


def thaw(projections: Mapping[str, QuantizedWeights]) -> dict[str, QuantizedWeights | jax.Array]:
    """Plain arrays if no projection is quantized; otherwise the projections as they are."""
    if any(w.packed.format.is_quantized for w in projections.values()):
        return dict(projections)
    floats = {name: w.portable().packed.arrays["codes"] for name, w in projections.items()}
    return {name: jnp.asarray(a) if isinstance(a, np.ndarray) else a for name, a in floats.items()}
