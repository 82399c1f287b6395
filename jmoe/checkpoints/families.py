"""The table of model families: what each one's MoE block computes, and in which layers."""

import dataclasses
from collections.abc import Callable

from jmoe.activation import Activation
from jmoe.checkpoints.foreign_keys import check_model_keys
from jmoe.checkpoints.settings import MAX_EXPERTS, MAX_LAYERS, CheckpointError, Settings
from jmoe.layers.config import MoEConfig, SharedExpert
from jmoe.routing import GroupLimit, Routing, SparseMixer

_EXPERT_COUNT = ("num_local_experts", "num_experts", "n_routed_experts")
_FUNCTIONS = {
    "silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu2",
    "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
}  # fmt: skip


def _hidden_act(config: Settings) -> Activation:
    return Activation(function=_FUNCTIONS[config.choice("hidden_act", _FUNCTIONS, "silu")])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of MoE block. Each function takes the model's config.json.

    Attributes:
        name: What people call it.
        width: The key that holds a routed expert's width.
        moe_layers: Which of the model's layers have the block.
        transposed: Whether stacked experts are `[E, inputs, outputs]`.
        interleaved: Whether stacked gate and up outputs alternate; otherwise they are halves.
        notes: What a user should know about how the config was read.
        unused_keys: Keys that its configs may hold, and that its implementation does not read.
    """

    name: str
    width: str = "intermediate_size"
    moe_layers: Callable[[Settings, range], list[int]] = lambda config, layers: list(layers)
    routing: Callable[[Settings], Routing] = lambda config: Routing()
    activation: Callable[[Settings], Activation] = _hidden_act
    shared_expert: Callable[[Settings], SharedExpert | None] = lambda config: None
    router_bias: bool = False
    selection_bias: bool = False
    expert_bias: bool = False
    transposed: bool = False
    interleaved: bool = False
    notes: Callable[[Settings], list[str]] = lambda config: []
    unused_keys: tuple[str, ...] = ()

    def layer_config(self, config: Settings) -> MoEConfig:
        """The block of every MoE layer. A key that asks for another computation is refused."""
        layer = self._read(config)
        check_model_keys(config, layer, self.unused_keys)
        overrides = config.section("per_layer_config")
        for index in overrides.values:
            own = overrides.section(index)
            merged = Settings(config.values | own.values, own.file, own.prefix)
            if self._read(merged) != layer:
                overrides.refuse(index, "without keys of the MoE block, which all layers share")
            check_model_keys(merged, layer, self.unused_keys)
        return layer

    def _read(self, config: Settings) -> MoEConfig:
        try:
            return MoEConfig(
                hidden_size=config.integer("hidden_size"),
                intermediate_size=config.integer(self.width),
                num_experts=config.integer(config.first_key(*_EXPERT_COUNT), most=MAX_EXPERTS),
                top_k=config.integer("num_experts_per_tok", most=MAX_EXPERTS),
                routing=self.routing(config),
                activation=self.activation(config),
                shared_expert=self.shared_expert(config),
                router_bias=self.router_bias,
                selection_bias=self.selection_bias,
                expert_bias=self.expert_bias,
            )
        except CheckpointError:
            raise
        except ValueError as error:
            raise CheckpointError(f"{config.file}: {error}") from error


def _softmax(normalize: bool) -> Callable[[Settings], Routing]:
    return lambda config: Routing(normalize=config.flag("norm_topk_prob", normalize))


def _qwen_layers(config: Settings, layers: range) -> list[int]:
    dense, step = config.list_of("mlp_only_layers", int), config.integer("decoder_sparse_step", 1)
    return [layer for layer in layers[step - 1 :: step] if layer not in dense]


def _qwen_shared(config: Settings) -> SharedExpert | None:
    width = config.integer("shared_expert_intermediate_size", least=0)
    return SharedExpert(intermediate_size=width, output_gate=True) if width else None


def _llama4_layers(config: Settings, layers: range) -> list[int]:
    if "moe_layers" in config:
        return sorted(set(layers).intersection(config.list_of("moe_layers", int)))
    step = config.integer("interleave_moe_layer_step", 1)
    return list(layers[step - 1 :: step])


def _deepseek(
    name: str, routing: Callable[[Settings], Routing], *, dense: int, shared: int
) -> Family:
    """`dense` and `shared` are the default numbers of dense layers and of shared experts."""

    def moe_layers(config: Settings, layers: range) -> list[int]:
        first = config.integer("first_k_dense_replace", dense, least=0, most=MAX_LAYERS)
        step = config.integer("moe_layer_freq", 1)
        return [layer for layer in layers[first:] if layer % step == 0]

    def shared_expert(config: Settings) -> SharedExpert | None:
        # Here a null means none, and only an absent key means the default.
        default = 0 if "n_shared_experts" in config.values else shared
        count = config.integer("n_shared_experts", default, least=0, most=MAX_EXPERTS)
        width = count * config.integer("moe_intermediate_size")
        return SharedExpert(intermediate_size=width) if count else None

    return Family(
        name=name,
        width="moe_intermediate_size",
        moe_layers=moe_layers,
        routing=routing,
        shared_expert=shared_expert,
    )


def _group_limit(groups: int, keep: int, rank_by: int) -> GroupLimit | None:
    return None if groups == keep else GroupLimit(groups=groups, keep=keep, rank_by=rank_by)


def _v2_routing(config: Settings) -> Routing:
    limit = None
    if config.choice("topk_method", ("greedy", "group_limited_greedy"), "greedy") != "greedy":
        limit = _group_limit(config.integer("n_group"), config.integer("topk_group"), rank_by=1)
    return Routing(
        score=config.choice("scoring_func", ("softmax",), "softmax"),
        normalize=False,
        scale=config.number("routed_scaling_factor", 1),
        group_limit=limit,
    )


def _v2_notes(config: Settings) -> list[str]:
    note = "norm_topk_prob is ignored, as in transformers; DeepSeek-V2's own code honours it"
    return [note] if config.flag("norm_topk_prob", False) else []


def _deepseek_v3(name: str, *, dense: int, groups: int, keep: int, scale: float) -> Family:
    def routing(config: Settings) -> Routing:
        config.choice("topk_method", ("noaux_tc",), "noaux_tc")
        return Routing(
            score=config.choice("scoring_func", ("sigmoid",), "sigmoid"),
            normalize=config.flag("norm_topk_prob", True),
            scale=config.number("routed_scaling_factor", scale),
            group_limit=_group_limit(
                config.integer("n_group", groups), config.integer("topk_group", keep), rank_by=2
            ),
        )

    return dataclasses.replace(_deepseek(name, routing, dense=dense, shared=1), selection_bias=True)


_QWEN3 = Family(
    name="Qwen3-MoE",
    width="moe_intermediate_size",
    moe_layers=_qwen_layers,
    routing=_softmax(normalize=False),
)
_QWEN2 = dataclasses.replace(_QWEN3, name="Qwen2-MoE", shared_expert=_qwen_shared)
_ALWAYS_NORMALIZED = ("norm_topk_prob",)  # As in transformers, whatever that key says.

# By `model_type`, less any `_text` at its end.
FAMILIES = {
    "mixtral": Family(name="Mixtral", unused_keys=_ALWAYS_NORMALIZED),
    "granitemoe": Family(name="GraniteMoE", unused_keys=_ALWAYS_NORMALIZED),
    "olmoe": Family(name="OLMoE", routing=_softmax(normalize=False)),
    "phimoe": Family(
        name="PhiMoE",
        routing=lambda c: Routing(
            function=SparseMixer(jitter=c.number("router_jitter_noise", 0.01))
        ),
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": _QWEN3,
    "qwen3_next": dataclasses.replace(_QWEN2, name="Qwen3-Next", routing=_softmax(normalize=True)),
    "qwen3_5_moe": Family(
        name="Qwen3.5", width="moe_intermediate_size", shared_expert=_qwen_shared
    ),
    "deepseek_v2": dataclasses.replace(
        _deepseek("DeepSeek-V2", _v2_routing, dense=0, shared=2),
        notes=_v2_notes,
        unused_keys=("norm_topk_prob", "n_group"),  # Greedy choice leaves the groups unused.
    ),
    "deepseek_v3": _deepseek_v3("DeepSeek-V3", dense=3, groups=8, keep=4, scale=2.5),
    "kimi_k2": _deepseek_v3("Kimi-K2", dense=3, groups=8, keep=4, scale=2.5),
    "glm4_moe": _deepseek_v3("GLM-4.5", dense=1, groups=1, keep=1, scale=1),
    "gpt_oss": Family(
        name="gpt-oss",
        unused_keys=_ALWAYS_NORMALIZED,
        activation=lambda c: Activation(
            alpha=c.number("swiglu_alpha", 1.702), beta=1.0, limit=c.number("swiglu_limit", 7)
        ),
        router_bias=True,
        expert_bias=True,
        transposed=True,
        interleaved=True,
    ),
    "llama4": Family(
        name="Llama-4",
        moe_layers=_llama4_layers,
        routing=lambda c: Routing(score="sigmoid", normalize=False, weight_on_input=True),
        shared_expert=lambda c: SharedExpert(intermediate_size=c.integer("intermediate_size")),
        transposed=True,
    ),
}


def find_family(config: Settings) -> tuple[Family, Settings]:
    """The family, and the part of config.json that describes the language model."""
    text = config.section("text_config") if "text_config" in config else config
    model_type = (text if "model_type" in text else config).values.get("model_type")
    if not isinstance(model_type, str):
        config.refuse("model_type", f"one of {', '.join(FAMILIES)}")
    if family := FAMILIES.get(model_type.removesuffix("_text")):
        return family, text
    if any("expert" in key and value for key, value in text.values.items()):
        cause = "an unknown MoE family"
    else:
        cause = "a dense model with no experts, or an unknown family"
    raise CheckpointError(
        f"{config.file}: model_type is {model_type!r}, {cause}; jmoe reads {', '.join(FAMILIES)}"
    )
