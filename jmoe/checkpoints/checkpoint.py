"""A checkpoint, and the search for the tensors of each of its MoE blocks."""

import collections
import dataclasses
import functools
import operator
import os
import re

from jmoe.checkpoints.conventions import recognize
from jmoe.checkpoints.families import find_family
from jmoe.checkpoints.matrix import FLOATS, Matrix, Module
from jmoe.checkpoints.schemes import Quantization
from jmoe.checkpoints.settings import MAX_LAYERS, CheckpointError, Settings
from jmoe.checkpoints.source import INDEX, SINGLE, Shards, open_source
from jmoe.checkpoints.tensors import Tensor
from jmoe.layers.config import projection_shapes

WEIGHT_ONLY = (
    "the checkpoint quantizes activations too; jmoe runs it weight-only, with no activation scales"
)

# Names depend on the tool that wrote a file as much as on the family, so all are looked for.
PROJECTION_NAMES = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2"),
}
_STACKS = {
    "gate_up": ("experts.gate_up_proj", "input_linear"),
    "down": ("experts.down_proj", "output_linear"),
}
_ROUTERS = ("gate", "router", "router.layer")
_SHARED = ("shared_expert", "shared_experts")
_BLOCK = re.compile(
    r"(?:model\.|language_model\.){0,2}layers\.(\d{1,9})\.(?:mlp|block_sparse_moe|feed_forward)\."
)
# A stacked tensor may have no suffix, or one that is joined with an underscore.
_STACKED = re.compile(r"(experts\.(?:gate_up|down)_proj)(?:[._](.+))?")
_SUFFIXES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """The MoE block of one layer: found and checked, but not read.

    Attributes:
        prefix: What the names of its tensors start with.
        stacked: Whether each tensor holds all the routed experts.
        experts: gate, up and down, and the same with `shared_`: a matrix for each expert.
        routers: The router, and `shared_output_gate` if there is one.
        selection_bias: `[E]`, in families that have one.
        expert_tensors: The names of the tensors that `experts` come from.
        notes: What the selection should mention.
    """

    prefix: str
    stacked: bool
    experts: dict[str, list[Matrix]]
    routers: dict[str, Matrix]
    selection_bias: Tensor | None
    expert_tensors: frozenset[str]
    notes: tuple[str, ...]


class Checkpoint:
    """A folder or a Hub repository. Opening it reads its configs and nothing else.

    With `headers_only`, shards that are not on this machine are never downloaded.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        headers_only: bool = False,
    ) -> None:
        self.source = open_source(model, revision, headers_only)
        path = self.source.find("config.json")
        if path is None:
            raise CheckpointError(self.source.missing("config.json"))
        self.settings = Settings.read(path)
        self.family, text = find_family(self.settings)
        self.config = self.family.layer_config(text)
        self.depth = text.integer("num_hidden_layers", most=MAX_LAYERS)
        self.moe_layers = self.family.moe_layers(text, range(self.depth))
        if not self.moe_layers:
            raise CheckpointError(f"{path} describes a dense model: none of its layers has experts")
        self.quantization = Quantization(self.source, self.settings)
        self.notes = [*self.family.notes(text), *self.quantization.notes]
        if "transformers_weights" in self.settings:  # transformers would read the file it names.
            self.settings.choice("transformers_weights", (SINGLE, INDEX))

    @functools.cached_property
    def shards(self) -> Shards:
        return Shards(self.source)

    def block(self, layer: int) -> Block:
        """Fetches the shards that hold this layer's block, and no others."""
        if not hasattr(layer, "__index__"):
            raise TypeError(f"layer is {layer!r}; it should be an integer")
        layer = operator.index(layer)
        if layer not in self.moe_layers:
            cause = "dense" if 0 <= layer < self.depth else f"out of range for {self.depth} layers"
            raise CheckpointError(
                f"layer {layer} is {cause}; by {self.settings.file}, the MoE layers are "
                f"{format_layers(self.moe_layers)}"
            )
        prefixes = self._names[layer]
        if len(prefixes) != 1:
            found = " and ".join(f"{prefix}*" for prefix in prefixes) or "no tensors"
            raise CheckpointError(
                f"{self.source.name} has {found} for the MoE block of layer {layer}"
            )
        ((prefix, names),) = prefixes.items()
        return _Search(self, prefix, self.shards.fetch(names)).block()

    @functools.cached_property
    def _names(self) -> dict[int, dict[str, list[str]]]:
        """The names of the tensors in feed-forward blocks, by layer and prefix."""
        names: dict[int, dict[str, list[str]]] = collections.defaultdict(dict)
        for name in self.shards.files:
            if match := _BLOCK.match(name):
                names[int(match[1])].setdefault(match[0], []).append(name)
        return names


def format_layers(layers: list[int]) -> str:
    """Such as `1, 3-60`."""
    present = set(layers)
    firsts = [layer for layer in layers if layer - 1 not in present]
    lasts = [layer for layer in layers if layer + 1 not in present]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


class _Search:
    """Takes a block's modules one by one. Any that is left over contradicts the config."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, tensors: dict[str, Tensor]) -> None:
        self.checkpoint, self.prefix = checkpoint, prefix
        self.config, self.family = checkpoint.config, checkpoint.family
        self.weight_only = False
        self.modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, tensor in tensors.items():
            name = name.removeprefix(prefix)
            if match := _STACKED.fullmatch(name):
                module, suffix = match[1], _SUFFIXES.get(match[2], match[2])
            else:
                module, _, suffix = name.rpartition(".")
            self.modules[module][suffix] = tensor

    def block(self) -> Block:
        config, hidden = self.config, self.config.hidden_size
        router = self._module(_ROUTERS, hidden, config.num_experts)
        selection_bias = None
        if config.selection_bias:
            selection_bias = router.take("e_score_correction_bias", FLOATS, (config.num_experts,))
        routers = {"router": self._matrix(router, bias=config.router_bias)}
        shared = config.shared_expert
        if shared and shared.output_gate:
            gate = self._module(["shared_expert_gate"], hidden, 1)
            routers["shared_output_gate"] = self._matrix(gate)

        names = frozenset(t.name for module in self.modules.values() for t in module.values())
        stacked = any(name in self.modules for names in _STACKS.values() for name in names)
        experts = self._stacked() if stacked else self._separate()
        if shared:
            for part, (k, n) in projection_shapes(config, shared.intermediate_size).items():
                module = self._module([f"{name}.{part}_proj" for name in _SHARED], k, n)
                experts[f"shared_{part}"] = [self._matrix(module)]
        for tensor in (t for module in self.modules.values() for t in module.values()):
            raise CheckpointError(
                f"{tensor} is no part of the block that the config describes: "
                f"{self.family.name} with {config.num_experts} experts"
            )
        for first, *others in experts.values():
            for other in (matrix for matrix in others if matrix.format != first.format):
                raise CheckpointError(
                    f"{other.name} is {other.format}, but {first.name} is {first.format}; a "
                    "projection should have one format for all the experts of a layer"
                )
        return Block(
            prefix=self.prefix,
            stacked=stacked,
            experts=experts,
            routers=routers,
            selection_bias=selection_bias,
            expert_tensors=names,
            notes=(
                *self.checkpoint.notes,
                *self.checkpoint.shards.notes,
                *self.checkpoint.source.notes,
                *[WEIGHT_ONLY] * self.weight_only,
            ),
        )

    def _separate(self) -> dict[str, list[Matrix]]:
        experts: dict[str, list[Matrix]] = {}
        for part, (k, n) in projection_shapes(self.config, self.config.intermediate_size).items():
            for index in range(self.config.num_experts):
                names = [f"experts.{index}.{name}" for name in PROJECTION_NAMES[part]]
                matrix = self._matrix(self._module(names, k, n), bias=self.config.expert_bias)
                experts.setdefault(part, []).append(matrix)
        return experts

    def _stacked(self) -> dict[str, list[Matrix]]:
        hidden, width = self.config.hidden_size, self.config.intermediate_size
        both = self._unstack(self._module(_STACKS["gate_up"], hidden, 2 * width))
        return {
            "gate": [matrix.half(0, self.family.interleaved) for matrix in both],
            "up": [matrix.half(1, self.family.interleaved) for matrix in both],
            "down": self._unstack(self._module(_STACKS["down"], width, hidden)),
        }

    def _unstack(self, stack: Module) -> list[Matrix]:
        count = self.config.num_experts
        # gpt-oss's MXFP4 is [outputs, inputs], though its floats are not.
        transposed = self.family.transposed and "weight" in stack.tensors

        def one(suffix: str, tensor: Tensor, index: int) -> Tensor:
            shared_by_all = len(tensor.shape) < 2 and (
                suffix == "weight_shape" or tensor.shape != (count,)
            )
            if shared_by_all:
                return tensor
            if tensor.shape[0] != count:
                raise CheckpointError(
                    f"{tensor} has shape {list(tensor.shape)}, but the config has {count} experts"
                )
            tensor = tensor.at(index)
            return tensor.transpose() if transposed and len(tensor.shape) == 2 else tensor

        matrices = []
        for index in range(count):
            tensors = {suffix: one(suffix, t, index) for suffix, t in stack.tensors.items()}
            module = dataclasses.replace(stack, tensors=tensors)
            matrix = self._matrix(module, bias=self.config.expert_bias)
            matrices.append(dataclasses.replace(matrix, name=f"expert {index} of {stack.name}"))
        return matrices

    def _module(self, names: list[str] | tuple[str, ...], k: int, n: int) -> Module:
        """Takes the first of these that is present."""
        name = next((name for name in names if name in self.modules), None)
        if name is None:
            raise CheckpointError(
                f"{self.prefix}{' or '.join(names)} is missing from {self.checkpoint.source.name}"
            )
        in_memory = re.sub(r"block_sparse_moe\.$", "mlp.", self.prefix)
        return Module(
            name=self.prefix + name,
            k=k,
            n=n,
            tensors=self.modules.pop(name),
            aliases=(self.prefix + names[0], in_memory + names[0]),
        )

    def _matrix(self, module: Module, *, bias: bool = False) -> Matrix:
        matrix, weight_only = recognize(module, self.checkpoint.quantization, bias=bias)
        self.weight_only |= weight_only
        return matrix
