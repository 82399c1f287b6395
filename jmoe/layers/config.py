"""What a layer is, apart from its weights, and which backend such a layer gets."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe import _checks
from jmoe.activation import Activation
from jmoe.backends.protocol import Problem, Projection, Target
from jmoe.backends.selection import BackendChoice, Selection, choose
from jmoe.backends.targets import resolve_target
from jmoe.formats.activation_formats import parse_activation_format
from jmoe.formats.spec import Format, parse_format
from jmoe.routing import Routing

PROJECTIONS = ("gate", "up", "down")
BIASES = ("gate_bias", "up_bias", "down_bias")

LayerFormat = str | Format | Mapping[str, str | Format]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedExpert:
    """An expert that every token uses. Its output is added to that of the routed experts.

    Attributes:
        intermediate_size: Its own width.
        output_gate: Whether its output is multiplied by `sigmoid(x @ shared_output_gate)`.
    """

    intermediate_size: int
    output_gate: bool = False

    def __post_init__(self) -> None:
        _checks.settle_fields(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The sizes and features of a layer.

    Attributes:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width inside an expert.
        num_experts: E, not counting a shared expert.
        top_k: How many experts each token uses.
        routing: How it chooses and weighs them.
        activation: What an expert computes between its projections.
        gated: Whether experts have a gate projection beside the up projection.
        router_bias: Whether a bias is added to the logits.
        selection_bias: Whether a bias is added to the scores, for choosing experts only.
        expert_bias: Whether the routed experts' projections have biases.
        shared_expert: An expert that every token uses.
        dtype: bfloat16 or float32: the least precision that the expert matmuls may use.
        activation_format: `fp8` rounds the inputs of the routed experts' matmuls to e4m3, scaled
            by token and 128 inputs. It changes the result by a few percent.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    routing: Routing = dataclasses.field(default_factory=Routing)
    activation: Activation = dataclasses.field(default_factory=Activation)
    gated: bool = True
    router_bias: bool = False
    selection_bias: bool = False
    expert_bias: bool = False
    shared_expert: SharedExpert | None = None
    dtype: DTypeLike = jnp.bfloat16
    activation_format: str | None = None

    def __post_init__(self) -> None:
        _checks.settle_fields(self)
        _checks.check_type("routing", self.routing, Routing)
        _checks.check_type("activation", self.activation, Activation)
        _checks.check_type("shared_expert", self.shared_expert, SharedExpert, None)
        object.__setattr__(self, "dtype", _checks.compute_dtype(self.dtype))
        parse_activation_format(self.activation_format)
        if self.top_k > self.num_experts:
            raise ValueError(
                f"top_k is {self.top_k}; it should be at most num_experts, {self.num_experts}"
            )
        if self.routing.group_limit:
            self.routing.group_limit.check(self.num_experts, self.top_k)
        if self.selection_bias and self.routing.function:
            raise ValueError("selection_bias is set, but a routing function would not see it")
        if not self.gated and (self.activation.beta or self.activation.limit):
            raise ValueError(
                f"activation is {self.activation}, but only gated experts have a beta or a limit"
            )


def shared_config(config: MoEConfig) -> MoEConfig:
    """The shared expert of `config`, as the only expert of a layer."""
    assert config.shared_expert
    return MoEConfig(
        hidden_size=config.hidden_size,
        intermediate_size=config.shared_expert.intermediate_size,
        num_experts=1,
        top_k=1,
        activation=config.activation,
        gated=config.gated,
        dtype=config.dtype,
    )


def projection_shapes(config: MoEConfig, width: int) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each projection of an expert of this width."""
    into = (config.hidden_size, width)
    return ({"gate": into} if config.gated else {}) | {"up": into, "down": into[::-1]}


def projection_formats(config: MoEConfig, format: LayerFormat) -> dict[str, Format]:
    """The format of each projection, from one for all or from a mapping."""
    names = list(projection_shapes(config, config.intermediate_size))
    if not isinstance(format, Mapping):
        return dict.fromkeys(names, parse_format(format))
    if set(format) != set(names):
        raise ValueError(f"format has the keys {list(format)}; it should have {names}")
    return {name: parse_format(format[name]) for name in names}


def select(
    config: MoEConfig,
    format: LayerFormat,
    *,
    target: str | Target | None = None,
    backend: BackendChoice = None,
) -> Selection:
    """The backend that such a layer's routed experts would get, and why not the others.

    It needs no weights and, once `target` is named, no device. It runs no kernel, so a kernel that
    it picks is reported as unchecked.
    """
    _checks.check_type("config", config, MoEConfig)
    formats = projection_formats(config, format)
    shapes = projection_shapes(config, config.intermediate_size)
    projections = tuple(Projection(format=formats[p], k=k, n=n) for p, (k, n) in shapes.items())
    problem = Problem(
        projections=projections, dtype=jnp.dtype(config.dtype), activations=config.activation_format
    )
    return choose(problem, resolve_target(target), backend)
