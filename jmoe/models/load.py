"""From a checkpoint to a decoder, through the readers that load its experts."""

import collections
import dataclasses
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jmoe.backends.selection import BackendChoice
from jmoe.backends.weights import QuantizedWeights
from jmoe.checkpoints.checkpoint import Checkpoint
from jmoe.checkpoints.conventions import recognize
from jmoe.checkpoints.load import LayerLoader
from jmoe.checkpoints.matrix import FLOATS, Matrix, Module
from jmoe.checkpoints.reading import read_floats, read_stack
from jmoe.checkpoints.settings import CheckpointError
from jmoe.checkpoints.tensors import Tensor
from jmoe.layers.config import LayerFormat, projection_shapes
from jmoe.layers.moe import MoE
from jmoe.models.attention import Attention
from jmoe.models.config import read_config
from jmoe.models.decoder import MLP, Block, Decoder, Vocabulary
from jmoe.models.linear import Linear, RMSNorm

# A table that follows from the config, and the scales of a quantized cache; ours is float32.
_NOT_NEEDED = {
    "inv_freq", "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale",
    "q_zero_point", "k_zero_point", "v_zero_point",
}  # fmt: skip


def load_model(
    model: str | os.PathLike[str],
    *,
    quantize: LayerFormat | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    backend: BackendChoice = None,
    revision: str | None = None,
) -> Decoder:
    """A GraniteMoE, Qwen3-MoE, Mixtral or OLMoE model, in the formats that it shipped in.

    What the decoder does not implement raises a ValueError that names it, before any download.

    Args:
        model: A folder, or an id on the Hugging Face Hub.
        quantize: A format for the experts, which are quantized as they are read.
        dtype: The least precision that matmuls may use. Weights keep their own types.
        backend: A name, or an ordered list of names, one of which must run the packed weights.
        revision: A branch, tag or commit on the Hub.
    """
    return ModelReader(Checkpoint(model, revision=revision), dtype, backend).model(quantize)


class ModelReader:
    """Reads a model whole, or a part at a time. Making one reads nothing but the config."""

    def __init__(self, checkpoint: Checkpoint, dtype: DTypeLike, backend: BackendChoice) -> None:
        self.checkpoint, self.backend = checkpoint, backend
        self.config = read_config(checkpoint, dtype)
        self._layer_prefixes = tuple(f"model.layers.{i}." for i in range(checkpoint.depth))

    def model(
        self, quantize: LayerFormat | None, each_block: Callable[[], None] = lambda: None
    ) -> Decoder:
        self.loader(quantize)  # A bad format fails before any download.
        vocabulary, blocks = self.vocabulary(), []
        for index in range(self.checkpoint.depth):
            blocks.append(self.block(index, quantize))
            each_block()
        return Decoder(vocabulary, blocks)

    def loader(self, quantize: LayerFormat | None) -> LayerLoader:
        return LayerLoader(self.checkpoint, quantize, self.config.dtype, self.backend)

    def vocabulary(self) -> Vocabulary:
        size, hidden = self.config.vocab_size, self.config.hidden_size
        names = [n for n in self.checkpoint.shards.files if not n.startswith(self._layer_prefixes)]
        modules = _Modules(self, "", names)
        table = modules.matrix("model.embed_tokens", hidden, size)
        # A tied model's file may hold the head all the same.
        tied = self.checkpoint.settings.flag("tie_word_embeddings", False)
        if tied and "lm_head" not in modules.left:
            embedding, head = None, Linear(jnp.asarray(read_floats(table)), None, self.config.dtype)
        else:
            embedding = jnp.asarray(read_floats(table).T)
            head = modules.linear("lm_head", hidden, size)
        norm = modules.norm("model.norm", hidden)
        modules.refuse_the_rest()
        return Vocabulary(self.config, embedding=embedding, norm=norm, head=head)

    def block(self, index: int, quantize: LayerFormat | None) -> Block:
        checkpoint, hidden = self.checkpoint, self.config.hidden_size
        prefix = self._layer_prefixes[index]
        names = [name for name in checkpoint.shards.files if name.startswith(prefix)]
        mlp: MoE | MLP
        if index in checkpoint.moe_layers:
            found = checkpoint.block(index)
            modules = _Modules(self, prefix, [n for n in names if not n.startswith(found.prefix)])
            mlp = self.loader(quantize).layer(found)
        else:
            modules, width = _Modules(self, prefix, names), "intermediate_size"
            shapes = projection_shapes(checkpoint.config, checkpoint.settings.integer(width))
            parts = {p: modules.linear(f"mlp.{p}_proj", *shape) for p, shape in shapes.items()}
            mlp = MLP(checkpoint.config.activation, **parts)
        block = Block(
            self.config,
            attention_norm=modules.norm("input_layernorm", hidden),
            attention=self._attention(modules),
            mlp_norm=modules.norm("post_attention_layernorm", hidden),
            mlp=mlp,
        )
        modules.refuse_the_rest()
        return block

    def _attention(self, modules: "_Modules") -> Attention:
        config, hidden = self.config, self.config.hidden_size
        queries, keys = (n * config.head_size for n in (config.num_heads, config.num_kv_heads))

        def linear(letter: str, k: int, n: int) -> Linear:
            return modules.linear(f"self_attn.{letter}_proj", k, n, bias=config.attention_bias)

        def norm(letter: str, whole: int) -> RMSNorm | None:
            size = config.head_size if config.qk_norm == "head" else whole
            return modules.norm(f"self_attn.{letter}_norm", size) if config.qk_norm else None

        return Attention(
            config,
            query=linear("q", hidden, queries),
            key=linear("k", hidden, keys),
            value=linear("v", hidden, keys),
            out=linear("o", queries, hidden),
            query_norm=norm("q", queries),
            key_norm=norm("k", keys),
        )


@dataclasses.dataclass
class _Modules:
    """Some of a checkpoint's tensors, to be taken a module at a time."""

    reader: ModelReader
    prefix: str
    names: list[str]

    def __post_init__(self) -> None:
        self.left: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, tensor in self.reader.checkpoint.shards.fetch(self.names).items():
            module, _, suffix = name.removeprefix(self.prefix).rpartition(".")
            if suffix not in _NOT_NEEDED:
                self.left[module][suffix] = tensor

    def matrix(self, name: str, k: int, n: int, *, bias: bool = False) -> Matrix:
        module = Module(name=self.prefix + name, k=k, n=n, tensors=self.left.pop(name, {}))
        return recognize(module, self.reader.checkpoint.quantization, bias=bias)[0]

    def linear(self, name: str, k: int, n: int, *, bias: bool = False) -> Linear:
        matrix, dtype = self.matrix(name, k, n, bias=bias), self.reader.config.dtype
        kernel: jax.Array | QuantizedWeights
        if matrix.format.is_quantized:
            packed = QuantizedWeights(read_stack([matrix], None))
            kernel = packed.prepare(backend=self.reader.backend, dtype=dtype)
        else:
            kernel = jnp.asarray(read_floats(matrix))
        return Linear(kernel, jnp.asarray(matrix.read_bias()) if bias else None, dtype)

    def norm(self, name: str, size: int) -> RMSNorm:
        module = Module(name=self.prefix + name, k=1, n=size, tensors=self.left[name])
        scale = module.take("weight", FLOATS, (size,)).read()
        return RMSNorm(jnp.asarray(scale), self.reader.config.norm_epsilon)

    def refuse_the_rest(self) -> None:
        checkpoint = self.reader.checkpoint
        for tensor in (tensor for module in self.left.values() for tensor in module.values()):
            raise CheckpointError(
                f"{tensor} is no part of the model that the config describes: "
                f"{checkpoint.family.name} with num_hidden_layers {checkpoint.depth}"
            )
