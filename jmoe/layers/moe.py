"""The Mixture-of-Experts layer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.backends.protocol import Target
from jmoe.backends.selection import BackendChoice, Selection, parse_choice
from jmoe.backends.targets import parse_target
from jmoe.backends.weights import QuantizedWeights
from jmoe.layers.arrays import checked_arrays, random_arrays
from jmoe.layers.config import LayerFormat, MoEConfig, projection_formats
from jmoe.layers.experts import BIASES, PROJECTIONS, ExpertSet, thaw
from jmoe.layers.forward import Layer, Routes, choose_experts, forward
from jmoe.layers.sharding.axes import AxisMapping, MeshAxes, mesh_axes_of
from jmoe.layers.sharding.experts import ShardedExperts
from jmoe.layers.sharding.forward import Bound, forward_on_mesh, route_on_mesh

Weights = QuantizedWeights | ArrayLike

_ROUTING = ("router", "router_bias", "selection_bias", "shared_output_gate")
_choose_experts = jax.jit(choose_experts, static_argnames="config")


@dataclasses.dataclass(frozen=True)
class Notes:
    """Remarks for the selection. They all compare equal, so that they never keep layers apart."""

    lines: tuple[str, ...] = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """What a layer or a stack is made from."""

    routing: Mapping[str, jax.Array]
    experts: ExpertSet
    shared: ExpertSet | None
    notes: Notes

    def spread(self, config: MoEConfig, axes: MeshAxes | None) -> "Parts":
        """On the mesh, if there is one."""
        if axes is None:
            return self
        return Parts(
            routing={name: axes.place(array) for name, array in self.routing.items()},
            experts=ShardedExperts.spread(self.experts, config, axes),
            shared=ShardedExperts.spread(self.shared, config, axes) if self.shared else None,
            notes=self.notes,
        )


class LayerState(nnx.Module):
    """The variables that a layer and a stack of layers both have."""

    def __init__(self, config: MoEConfig, parts: Parts):
        self.config = config
        for name in _ROUTING:
            # The selection bias gets no gradient: training moves it by a rule of its own.
            kind = nnx.Variable if name == "selection_bias" else nnx.Param
            setattr(self, name, kind(parts.routing[name]) if name in parts.routing else None)
        self.experts = parts.experts
        self.shared = parts.shared
        self.notes = parts.notes

    @property
    def selection(self) -> Selection:
        """The backend that runs the routed experts, and why no other does."""
        selection = self.experts.selection(self.config)
        notes = (*selection.notes, *self.notes.lines)
        shared = self.shared.fixed_selection if self.shared else None
        if shared and shared.backend != selection.backend:
            reasons = "; ".join(shared.rejected.get(selection.backend, ()))
            notes += (f"the shared expert runs on {shared.backend}{reasons and ': '}{reasons}",)
        return dataclasses.replace(selection, notes=notes)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the layer is spread over, if any."""
        return self._axes.mesh if self._axes else None

    @property
    def _axes(self) -> MeshAxes | None:
        return self.experts.cut.axes if isinstance(self.experts, ShardedExperts) else None

    def _forward(
        self, x: jax.Array, routes: Routes | None = None, index: jax.Array | None = None
    ) -> jax.Array:
        if not isinstance(self.experts, ShardedExperts):
            return forward(self._bind(), x, routes, index)
        sets = tuple(one and Bound.of(one, self.config) for one in (self.experts, self.shared))  # type: ignore[arg-type]
        return forward_on_mesh(self.config, self._routing(), sets, x, routes, index)

    def _routing(self) -> dict[str, jax.Array]:
        variables = {name: getattr(self, name) for name in _ROUTING}
        return {name: v.get_value() for name, v in variables.items() if v is not None}

    def _bind(self) -> Layer:
        return Layer(
            config=self.config,
            routing=self._routing(),
            routed=self.experts.bind(self.config),
            shared=self.shared.bind(self.config) if self.shared else None,
        )

    def _input(self, x: ArrayLike) -> jax.Array:
        x = _checks.float_array("x", x)
        if x.shape[-1:] != (self.config.hidden_size,):
            raise ValueError(
                f"x has shape {list(x.shape)}; it should be "
                f"[..., hidden_size={self.config.hidden_size}]"
            )
        return x


class MoE(LayerState):
    """A router and its experts: `[..., H]` to `[..., H]`.

    `MoE(config, rngs=...)` draws float32, trainable weights; `from_weights` takes yours.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        rngs: nnx.Rngs | None = None,
        mesh: Mesh | None = None,
        mesh_axes: AxisMapping | None = None,
        _parts: Parts | None = None,
    ):
        if _parts is None:
            _checks.check_type("config", config, MoEConfig)
            _checks.check_type("rngs", rngs, nnx.Rngs)
            assert rngs is not None
            axes = mesh_axes_of(mesh, mesh_axes)
            arrays = checked_arrays(config, random_arrays(config, rngs, axes))[1]
            _parts = _split(arrays, Notes()).spread(config, axes)
        super().__init__(config, _parts)

    @classmethod
    def from_weights(
        cls,
        config: MoEConfig,
        *,
        router: ArrayLike,
        gate: Weights | None,
        up: Weights,
        down: Weights,
        router_bias: ArrayLike | None = None,
        selection_bias: ArrayLike | None = None,
        gate_bias: ArrayLike | None = None,
        up_bias: ArrayLike | None = None,
        down_bias: ArrayLike | None = None,
        shared_gate: Weights | None = None,
        shared_up: Weights | None = None,
        shared_down: Weights | None = None,
        shared_output_gate: ArrayLike | None = None,
        backend: BackendChoice = None,
        mesh: Mesh | None = None,
        mesh_axes: AxisMapping | None = None,
        notes: Sequence[str] = (),
    ) -> "MoE":
        """A layer of these weights, as they are. Quantized experts come prepared for this device.

        The layer's `config` gains the biases and the shared expert that are given here.

        Args:
            config: The sizes, routing and activation.
            router: `[H, E]`.
            gate: `[E, H, I]`, float or quantized; None for experts with no gate.
            up: `[E, H, I]`.
            down: `[E, I, H]`.
            router_bias: `[E]`, added to the logits.
            selection_bias: `[E]`, added to the scores for choosing only. It is kept in float32.
            gate_bias: `[E, I]`. If only some expert biases are given, the others are zero.
            up_bias: `[E, I]`.
            down_bias: `[E, H]`, inside the routing weight.
            shared_gate: `[H, S]` or `[1, H, S]`, for a shared expert of width S.
            shared_up: `[H, S]` or `[1, H, S]`.
            shared_down: `[S, H]` or `[1, S, H]`.
            shared_output_gate: `[H]`.
            backend: A name, or an ordered list of names, one of which must run.
            mesh: Spreads the layer over these devices, by the axes `data`, `expert` and `tensor`.
            mesh_axes: Other axes for those roles, as in `{"expert": ("x", "y"), "tensor": "z"}`.
            notes: Remarks on where the weights came from, which `selection` repeats.
        """
        axes = mesh_axes_of(mesh, mesh_axes)
        given = {
            "router": router, "router_bias": router_bias, "selection_bias": selection_bias,
            "gate": gate, "up": up, "down": down,
            "gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias,
            "shared_gate": shared_gate, "shared_up": shared_up, "shared_down": shared_down,
            "shared_output_gate": shared_output_gate,
        }  # fmt: skip
        config, arrays = checked_arrays(config, given, on_mesh=axes is not None)
        parts = _split(arrays, Notes((notes,) if isinstance(notes, str) else tuple(notes)))
        backend = parse_choice(backend)

        def ready(experts: ExpertSet) -> ExpertSet:
            if not experts.is_float:
                return experts.prepare(config, experts.target, backend, interpret=False)
            return experts.pin(config, backend) if backend and not experts.shared else experts

        return cls(config, _parts=parts.spread(config, axes))._with(ready)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """`[..., H]` to `[..., H]`, in `x`'s dtype."""
        return self._forward(self._input(x))

    def route(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The `[T, k]` expert ids and float32 weights of `[T, H]` tokens."""
        x = _checks.at_most_float32(self._tokens(x))
        if self._axes:
            return route_on_mesh(self._axes, self.config, self._routing(), x)
        return _choose_experts(self.config, self._routing(), x)

    def run_experts(
        self, x: ArrayLike, expert_ids: ArrayLike, expert_weights: ArrayLike
    ) -> jax.Array:
        """The layer with the caller's routing: `[T, H]`, `[T, k]` and `[T, k]` to `[T, H]`.

        An id outside `[0, E)`, such as -1, means none. The weights are used as they are, with no
        routed scale. A shared expert is added, so `run_experts(x, *route(x))` is `layer(x)`.
        """
        x = self._tokens(x)
        ids = _checks.integer_array("expert_ids", expert_ids)
        weights = _checks.float_array("expert_weights", expert_weights)
        _checks.check_shape("expert_ids", ids.shape, tokens=x.shape[0], k=None)
        _checks.check_shape("expert_weights", weights.shape, tokens=x.shape[0], k=ids.shape[1])
        return self._forward(x, (ids, weights))

    def quantize(
        self, format: LayerFormat, *, method: str = "search", backend: BackendChoice = None
    ) -> "MoE":
        """A new layer with its experts, a shared one too, in `format`.

        It is prepared as this layer is, or for the attached device if this one is not.

        Args:
            format: One format, or a mapping with the keys gate, up and down.
            method: As in `jmoe.quantize`.
            backend: By default the one last named, if any.
        """
        formats = projection_formats(self.config, format)
        before = self.experts.fixed_selection
        target = before.target if before else self.experts.target
        backend = self._backend(backend)

        def convert(experts: ExpertSet) -> ExpertSet:
            experts = experts.quantize(formats, method)
            if experts.is_float:
                return experts
            return experts.prepare(self.config, target, backend, bool(before and before.interpret))

        return self._with(convert)

    def prepare(
        self,
        *,
        target: str | Target | None = None,
        backend: BackendChoice = None,
        interpret: bool = False,
        activation_format: str | EllipsisType | None = ...,
    ) -> "MoE":
        """A new layer, repacked for the best backend. Float routed experts are frozen by this.

        Args:
            target: The kind of device; by default the attached one, or that of the mesh.
            backend: A name or an ordered list; by default the one last named, if any.
            interpret: Whether to run kernels in their interpreter, on the CPU.
            activation_format: Replaces the config's, if given.
        """
        resolved = self.experts.target if target is None else parse_target(target)
        backend, config = self._backend(backend), self.config
        if activation_format is not ...:
            config = dataclasses.replace(config, activation_format=activation_format)

        def repack(experts: ExpertSet) -> ExpertSet:
            if experts.shared and experts.is_float:
                return experts.portable()
            return experts.prepare(config, resolved, backend, interpret)

        return self._with(repack, config)

    def portable(self) -> "MoE":
        """A new layer in the portable layout, bit for bit: the one to save. It runs on `xla`."""
        return self._with(ExpertSet.portable)

    def weights(self) -> dict[str, Any]:
        """The keywords that `from_weights` would make this layer from, in the portable layout."""
        shared = self.shared.portable().arrays() if self.shared else {}
        routed = {"gate": None} | self.experts.portable().arrays()
        return self._routing() | routed | {f"shared_{name}": w for name, w in shared.items()}

    def _backend(self, backend: BackendChoice) -> BackendChoice:
        before = self.experts.fixed_selection
        return before._named if backend is None and before else parse_choice(backend)

    def _tokens(self, x: ArrayLike) -> jax.Array:
        x = _checks.float_array("x", x)
        _checks.check_shape("x", x.shape, tokens=None, hidden_size=self.config.hidden_size)
        return x

    def _with(
        self, change: Callable[[ExpertSet], ExpertSet], config: MoEConfig | None = None
    ) -> "MoE":
        """A new layer, with `change` applied to the routed experts and to the shared one."""
        experts, shared = change(self.experts), change(self.shared) if self.shared else None
        parts = Parts(routing=self._routing(), experts=experts, shared=shared, notes=self.notes)
        return type(self)(config or self.config, _parts=parts)


def abstract_layer(build: Callable[..., MoE], *shapes: Any) -> MoE:
    """As `jax.eval_shape`, but with shardings on automatic mesh axes too."""
    layer = jax.eval_shape(build, *shapes)
    parts = Parts(
        routing=layer._routing(), experts=layer.experts, shared=layer.shared, notes=layer.notes
    )
    return MoE(layer.config, _parts=parts.spread(layer.config, layer._axes))


def _split(arrays: Mapping[str, Any], notes: Notes) -> Parts:
    """Sorts the result of `checked_arrays` into parts, with nothing prepared."""
    routed = thaw({name: arrays[name] for name in PROJECTIONS if name in arrays})
    shared = thaw({p: arrays[name] for p in PROJECTIONS if (name := f"shared_{p}") in arrays})
    return Parts(
        routing={name: arrays[name] for name in _ROUTING if name in arrays},
        experts=ExpertSet(routed | {name: arrays.get(name) for name in BIASES}, shared=False),
        shared=ExpertSet(shared, shared=True) if shared else None,
        notes=notes,
    )
