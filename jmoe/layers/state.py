"""What a layer and a stack of layers have in common: their variables, and changing their form."""

import dataclasses
from collections.abc import Callable, Mapping
from types import EllipsisType
from typing import Any, Self

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmoe import _checks
from jmoe.backends.protocol import Target
from jmoe.backends.selection import BackendChoice, Selection, named_for, parse_choice
from jmoe.backends.targets import parse_target
from jmoe.formats.rounding import Rounding
from jmoe.layers.config import LayerFormat, MoEConfig, projection_formats
from jmoe.layers.experts import ExpertSet
from jmoe.layers.forward import Layer, Routes, forward
from jmoe.layers.sharding.axes import MeshAxes
from jmoe.layers.sharding.experts import ShardedExperts
from jmoe.layers.sharding.forward import Bound, forward_on_mesh, router_stats_on_mesh
from jmoe.layers.stats import RouterStats, router_stats
from jmoe.ops import eager

ROUTING = ("router", "router_bias", "selection_bias", "shared_output_gate")


@dataclasses.dataclass(frozen=True)
class Notes:
    """Remarks for the selection. They all compare equal, so that they never keep layers apart."""

    lines: tuple[str, ...] = dataclasses.field(default=(), compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """What a layer or a stack is made from. With a `rounding`, its experts are floats."""

    routing: Mapping[str, jax.Array]
    experts: ExpertSet
    shared: ExpertSet | None
    notes: Notes
    rounding: Rounding | None = None

    def spread(self, config: MoEConfig, axes: MeshAxes | None) -> "Parts":
        """On the mesh, if there is one."""
        if axes is None:
            return self
        return dataclasses.replace(
            self,
            routing={name: axes.place(array) for name, array in self.routing.items()},
            experts=ShardedExperts.spread(self.experts, config, axes),
            shared=ShardedExperts.spread(self.shared, config, axes) if self.shared else None,
        )


class LayerState(nnx.Module):
    """The base of a layer and of a stack of layers."""

    def __init__(self, config: MoEConfig, parts: Parts):
        for name in ROUTING:
            # The selection bias gets no gradient: training moves it by a rule of its own.
            kind = nnx.Variable if name == "selection_bias" else nnx.Param
            setattr(self, name, kind(parts.routing[name]) if name in parts.routing else None)
        self._hold(config, parts)

    def _hold(self, config: MoEConfig, parts: Parts) -> None:
        """Takes all of `parts` but the routing, whose variables stay."""
        self.config = config
        self.experts = parts.experts
        self.shared = parts.shared
        self.notes = parts.notes
        self.rounding = parts.rounding

    @property
    def selection(self) -> Selection:
        """The backend that runs the routed experts, and why no other does."""
        selection = self.experts.selection(self.config)
        notes = (*selection.notes, *self.notes.lines)
        shared = self.shared.fixed_selection if self.shared else None
        if shared and shared.backend != selection.backend:
            reasons = "; ".join(shared.rejected.get(selection.backend, ()))
            notes += (f"the shared expert runs on {shared.backend}{reasons and ': '}{reasons}",)
        if self.rounding:
            notes += (f"each call rounds the float experts to {self.rounding}, for training",)
        return dataclasses.replace(selection, notes=notes)

    @property
    def mesh(self) -> Mesh | None:
        """The mesh that the layer is spread over, if any."""
        return self._axes.mesh if self._axes else None

    def quantize(
        self,
        format: LayerFormat,
        *,
        method: str = "search",
        backend: BackendChoice = None,
        trainable: bool = False,
    ) -> Self:
        """A new layer with its experts, a shared one too, in `format`.

        It is prepared as this layer is, or for the attached device if this one is not.

        Args:
            format: One format, or a mapping with the keys gate, up and down.
            method: As in `jmoe.quantize`.
            backend: By default the one last named, if any.
            trainable: For quantization-aware training. The experts stay float `Param`s, each call
                rounds them to `format`, and gradients pass straight through the rounding. When
                they are trained, `prepare` packs those very values.
        """
        formats = projection_formats(self.config, format)
        if _checks.flag("trainable", trainable):
            if backend is not None:
                raise ValueError(
                    f"backend is {backend!r}, but trainable experts are not packed for one; "
                    "pass it to prepare after training"
                )
            rounding = Rounding(formats=tuple(formats.items()), method=method)
            return self._with(lambda experts: experts.trainable(rounding), rounding=rounding)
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
    ) -> Self:
        """A new layer, repacked for the best backend. Float routed experts are frozen by this.

        Experts from `quantize(trainable=True)` are frozen in the format that they were trained in.

        Args:
            target: The kind of device; by default the attached one, or that of the mesh.
            backend: A name or an ordered list; by default the one last named, if any.
            interpret: Whether to run kernels in their interpreter, on the CPU.
            activation_format: Replaces the config's, if given.
        """
        resolved = self.experts.target if target is None else parse_target(target)
        backend, config = self._backend(backend), self.config
        interpret = _checks.flag("interpret", interpret)
        if activation_format is not ...:
            config = dataclasses.replace(config, activation_format=activation_format)

        def repack(experts: ExpertSet) -> ExpertSet:
            if self.rounding:
                experts = experts.quantize(dict(self.rounding.formats), self.rounding.method)
            if experts.shared and experts.is_float:
                return experts.portable()
            return experts.prepare(config, resolved, backend, interpret)

        return self._with(repack, config)

    def portable(self) -> Self:
        """A new layer in the portable layout, bit for bit: the one to save. It runs on `xla`."""
        return self._with(ExpertSet.portable, rounding=self.rounding)

    def _with(
        self,
        change: Callable[[ExpertSet], ExpertSet],
        config: MoEConfig | None = None,
        rounding: Rounding | None = None,
    ) -> Self:
        """A new layer, with `change` applied to the routed experts and to the shared one."""
        if isinstance(self.experts, ShardedExperts) and self.experts.stacked:
            raise ValueError(
                "a stack on a mesh holds only the devices' shares of its experts; quantize, "
                "prepare or save its layers before jmoe.stack"
            )
        experts, shared = change(self.experts), change(self.shared) if self.shared else None
        parts = dataclasses.replace(self._parts, experts=experts, shared=shared, rounding=rounding)
        layer = nnx.clone(self)  # With whatever a subclass adds.
        layer._hold(config or self.config, parts)
        return layer

    def _backend(self, backend: BackendChoice) -> BackendChoice:
        before = self.experts.fixed_selection
        return named_for(before) if backend is None and before else parse_choice(backend)

    @property
    def _parts(self) -> Parts:
        return Parts(
            routing=self._routing(),
            experts=self.experts,
            shared=self.shared,
            notes=self.notes,
            rounding=self.rounding,
        )

    @property
    def _axes(self) -> MeshAxes | None:
        return self.experts.cut.axes if isinstance(self.experts, ShardedExperts) else None

    def _routing(self) -> dict[str, jax.Array]:
        variables = {name: getattr(self, name) for name in ROUTING}
        return {name: v.get_value() for name, v in variables.items() if v is not None}

    def _sets(self) -> list[Any]:
        """The routed experts and any shared one, as a call uses them."""
        sets = [self.experts, self.shared]
        return [one and one.rounded(self.rounding) for one in sets] if self.rounding else sets

    def _bind(self) -> Layer:
        routed, shared = (one and one.bind(self.config) for one in self._sets())
        return Layer(config=self.config, routing=self._routing(), routed=routed, shared=shared)

    def _forward(
        self,
        x: ArrayLike,
        mask: ArrayLike | None,
        routes: Routes | None = None,
        index: jax.Array | None = None,
    ) -> jax.Array:
        x, mask = self._inputs(x, mask)
        if self._axes:
            eager.limit_programs(forward_on_mesh, self.config, x.shape)
            sets = tuple(one and Bound.of(one, self.config) for one in self._sets())
            return forward_on_mesh(self.config, self._routing(), sets, x, routes, index, mask)
        layer = self._bind()
        owner = self.config, layer.routed[0], layer.routed[1].up.format, not routes, index is None
        if padding := eager.padding_for(forward, owner, x.shape[:-1], (layer, x, routes)):
            x, routes = padding.pad((x, routes))
            return padding.cut(forward(layer, x, routes, index, padding.mask(mask)))
        return forward(layer, x, routes, index, mask)

    def _router_stats(
        self, x: ArrayLike, mask: ArrayLike | None, index: jax.Array | None = None
    ) -> RouterStats:
        config, routing, (x, mask) = self.config, self._routing(), self._inputs(x, mask)
        if self._axes:
            eager.limit_programs(router_stats_on_mesh, config, x.shape)
            return router_stats_on_mesh(self._axes, config, routing, x, mask, index)
        if padding := eager.padding_for(router_stats, config, x.shape[:-1], (routing, x)):
            x, mask = padding.pad(x), padding.mask(mask)
        return router_stats(config, routing, x, mask, index)

    def _inputs(self, x: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
        x = _checks.float_array("x", x, batch=True)
        if x.shape[-1:] != (self.config.hidden_size,):
            raise ValueError(
                f"x has shape {list(x.shape)}; it should be "
                f"[..., hidden_size={self.config.hidden_size}]"
            )
        if mask is None:
            return x, None
        mask = _checks.any_array("mask", mask, batch=True)
        check_mask(mask, x.shape)
        return x, mask


def check_mask(mask: Any, shape: tuple[int, ...]) -> None:
    """For tokens of this `shape`. Integers are taken too, since tokenizers give those."""
    if mask.dtype.kind not in "biu":
        raise TypeError(f"mask has dtype {mask.dtype}; it should hold booleans or integers")
    if mask.shape != shape[:-1]:
        raise ValueError(
            f"mask has shape {list(mask.shape)}; it should be {list(shape[:-1])}, "
            "with one value for each token of x"
        )
