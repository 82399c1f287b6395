"""The Mixture-of-Experts layer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jmoe import _checks
from jmoe.backends.selection import BackendChoice, parse_choice
from jmoe.layers.arrays import check_routing_values, checked_arrays, random_arrays
from jmoe.layers.buckets import CompiledLayer
from jmoe.layers.config import MoEConfig
from jmoe.layers.experts import BIASES, PROJECTIONS, ExpertSet, thaw
from jmoe.layers.forward import choose_experts
from jmoe.layers.sharding.axes import AxisMapping, mesh_axes_of
from jmoe.layers.sharding.forward import route_on_mesh
from jmoe.layers.state import ROUTING, LayerState, Notes, Parts
from jmoe.layers.stats import RouterStats
from jmoe.ops import eager
from jmoe.ops.weights import QuantizedWeights

Weights = QuantizedWeights | ArrayLike

_choose_experts = jax.jit(choose_experts, static_argnames="config")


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
        check_routing_values(config, arrays)
        parts = _split(arrays, Notes((notes,) if isinstance(notes, str) else tuple(notes)))
        backend = parse_choice(backend)

        def ready(experts: ExpertSet) -> ExpertSet:
            if not experts.is_float:
                return experts.prepare(config, experts.target, backend, interpret=False)
            return experts.pin(config, backend) if backend and not experts.shared else experts

        return cls(config, _parts=parts.spread(config, axes))._with(ready)

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """`[..., H]` to `[..., H]`, in `x`'s dtype.

        Where the `[...]` `mask` is false, a token is padding: it uses no expert, and gives zeros.
        """
        return self._forward(x, mask)

    def route(self, x: ArrayLike) -> tuple[jax.Array, jax.Array]:
        """The `[T, k]` expert ids and float32 weights of `[T, H]` tokens."""
        config, routing, x = self.config, self._routing(), self._tokens(x)
        if self._axes:
            eager.limit_programs(route_on_mesh, config, x.shape)
            return route_on_mesh(self._axes, config, routing, x)
        if padding := eager.padding_for(_choose_experts, config, x.shape[:1], (routing, x)):
            return padding.cut(_choose_experts(config, routing, padding.pad(x)))
        return _choose_experts(config, routing, x)

    def router_stats(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> RouterStats:
        """The tokens per expert, and the load-balancing and z losses, of `layer(x, mask=mask)`."""
        return self._router_stats(x, mask)

    def run_experts(
        self,
        x: ArrayLike,
        expert_ids: ArrayLike,
        expert_weights: ArrayLike,
        *,
        mask: ArrayLike | None = None,
    ) -> jax.Array:
        """The layer with the caller's routing: `[T, H]`, `[T, k]` and `[T, k]` to `[T, H]`.

        An id outside `[0, E)`, such as -1, means none. The weights are used as they are, with no
        routed scale. A shared expert is added, so `run_experts(x, *route(x))` is `layer(x)`.
        Padding, where `mask` is false, does not use the shared expert either.
        """
        x = self._tokens(x)
        ids = _checks.integer_array("expert_ids", expert_ids, batch=True)
        weights = _checks.float_array("expert_weights", expert_weights, batch=True)
        _checks.check_shape("expert_ids", ids.shape, tokens=x.shape[0], k=None)
        _checks.check_shape("expert_weights", weights.shape, tokens=x.shape[0], k=ids.shape[1])
        return self._forward(x, mask, (ids, weights))

    def compile(
        self, buckets: Iterable[int], *, dtype: DTypeLike | None = None, stats: bool = False
    ) -> CompiledLayer:
        """The layer, compiled now for each token count in `buckets`. No call compiles again.

        Args:
            buckets: A batch runs in the smallest that holds it.
            dtype: That of the tokens; by default the config's.
            stats: Whether a call also returns its `RouterStats`.
        """
        stats = _checks.flag("stats", stats)
        return CompiledLayer(self, buckets, self.config.dtype if dtype is None else dtype, stats)

    def weights(self) -> dict[str, Any]:
        """The keywords that `from_weights` would make this layer from, in the portable layout."""
        shared = self.shared.portable().arrays() if self.shared else {}
        routed = {"gate": None} | self.experts.portable().arrays()
        return self._routing() | routed | {f"shared_{name}": w for name, w in shared.items()}

    def _tokens(self, x: ArrayLike) -> jax.Array:
        x = _checks.float_array("x", x, batch=True)
        _checks.check_shape("x", x.shape, tokens=None, hidden_size=self.config.hidden_size)
        return x


def abstract_layer(build: Callable[..., MoE], *shapes: Any) -> MoE:
    """As `jax.eval_shape`, but with shardings on automatic mesh axes too."""
    layer = jax.eval_shape(build, *shapes)
    return MoE(layer.config, _parts=layer._parts.spread(layer.config, layer._axes))


def _split(arrays: Mapping[str, Any], notes: Notes) -> Parts:
    """Sorts the result of `checked_arrays` into parts, with nothing prepared."""
    routed = thaw({name: arrays[name] for name in PROJECTIONS if name in arrays})
    shared = thaw({p: arrays[name] for p in PROJECTIONS if (name := f"shared_{p}") in arrays})
    return Parts(
        routing={name: arrays[name] for name in ROUTING if name in arrays},
        experts=ExpertSet(routed | {name: arrays.get(name) for name in BIASES}, shared=False),
        shared=ExpertSet(shared, shared=True) if shared else None,
        notes=notes,
    )
