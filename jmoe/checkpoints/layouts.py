"""Under which names, and in which convention, a block's quantized experts are written.

A reader skips names that it does not expect, often with no error, so each family is written as
vLLM, SGLang and transformers look for it, whatever names it came with.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import jax
import numpy as np

from jmoe.checkpoints import compressed_tensors
from jmoe.checkpoints.checkpoint import Block, Checkpoint
from jmoe.checkpoints.matrix import Arrays, Matrix
from jmoe.checkpoints.reading import read_as, read_quantized, with_partners
from jmoe.checkpoints.tensors import DTYPES, Tensor
from jmoe.formats.spec import FAMILIES, Format

#: Families whose block is `block_sparse_moe`, with these names for gate, up and down.
_NUMBERED = ("Mixtral", "PhiMoE")
_NUMBERS = {"gate": "w1", "up": "w3", "down": "w2"}

#: Bytes for the tensor of this name, whole or the next piece of it.
Data = Iterator[tuple[str, np.ndarray]]
Advance = Callable[[int], object]


class Quantized(Protocol):
    """Matrices that are yet to be quantized, and the tensors that they will become."""

    def tensors(self) -> Iterator[Tensor]: ...

    def data(self, advance: Advance) -> Data:
        """Calls `advance` with the number of matrices that it has just done."""


@dataclasses.dataclass(frozen=True)
class _Module:
    """One linear module of compressed-tensors."""

    name: str
    matrix: Matrix
    format: Format

    def tensors(self) -> Iterator[Tensor]:
        matrix = self.matrix
        types = compressed_tensors.tensor_types(self.format, matrix.k, matrix.n)
        if matrix.bias:
            types["bias"] = (matrix.bias.dtype, (matrix.n,))
        return (_planned(f"{self.name}.{suffix}", *kind) for suffix, kind in types.items())

    def data(self, advance: Advance) -> Data:
        matrix = self.matrix
        arrays = _read(matrix, self.format)
        data = compressed_tensors.tensor_data(arrays, self.format, matrix.k, matrix.n)
        if matrix.bias:
            data["bias"] = matrix.read_bias()
        yield from ((f"{self.name}.{suffix}", array) for suffix, array in data.items())
        advance(1)


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """A stack of gpt-oss's own MXFP4. The outputs of an expert's matrices take turns."""

    name: str
    experts: list[tuple[Matrix, ...]]

    def tensors(self) -> Iterator[Tensor]:
        first = self.experts[0][0]
        assert first.bias is not None
        rows = len(self.experts), sum(matrix.n for matrix in self.experts[0])
        yield _planned(f"{self.name}_blocks", "U8", (*rows, first.k // 32, 16))
        yield _planned(f"{self.name}_scales", "U8", (*rows, first.k // 32))
        yield _planned(f"{self.name}_bias", first.bias.dtype, rows)

    def data(self, advance: Advance) -> Data:
        first, format = self.experts[0][0], FAMILIES["mxfp4"]
        assert first.bias is not None
        for matrices in self.experts:
            parts = [
                compressed_tensors.tensor_data(_read(m, format), format, m.k, m.n) for m in matrices
            ]
            yield f"{self.name}_blocks", np.stack([p["weight_packed"] for p in parts], axis=1)
            yield f"{self.name}_scales", np.stack([p["weight_scale"] for p in parts], axis=1)
            biases = np.stack([matrix.read_bias() for matrix in matrices], axis=1)
            yield f"{self.name}_bias", biases.astype(DTYPES[first.bias.dtype])
            advance(len(matrices))


class Layout:
    """How a checkpoint's experts are written in `formats`.

    Attributes:
        method: The config's `quant_method`: `mxfp4` for gpt-oss in that format, since no server
            reads its experts from compressed-tensors, and otherwise `compressed-tensors`.
    """

    def __init__(self, checkpoint: Checkpoint, formats: Mapping[str, Format]) -> None:
        self._family, self._depth, self._formats = checkpoint.family.name, checkpoint.depth, formats
        own = self._family == "gpt-oss" and set(formats.values()) == {FAMILIES["mxfp4"]}
        self.method = "mxfp4" if own else "compressed-tensors"

    def quantization_config(self) -> dict[str, object]:
        if self.method == "compressed-tensors":
            return compressed_tensors.quantization_config(self._formats, self._depth)
        floats = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": [*floats, "lm_head"]}

    def experts(self, block: Block) -> Iterator[Quantized]:
        experts, prefix = with_partners(block, self._formats), self._prefix(block)
        if self.method == "mxfp4":
            both = zip(experts["gate"], experts["up"], strict=True)
            yield _Blocks(f"{prefix}experts.gate_up_proj", list(both))
            yield _Blocks(f"{prefix}experts.down_proj", [(down,) for down in experts["down"]])
            return
        for part, matrices in experts.items():
            for index, matrix in enumerate(matrices):
                name = matrix.name
                if part in self._formats:  # A routed expert, which may have been in a stack.
                    last = _NUMBERS[part] if self._family in _NUMBERED else f"{part}_proj"
                    name = f"{prefix}experts.{index}.{last}"
                yield _Module(name, matrix, self._formats[part.removeprefix("shared_")])

    def renamed(self, block: Block, name: str) -> str:
        """The new name of a tensor that is copied. A router follows its experts."""
        if self._family in _NUMBERED and name.startswith(block.prefix):
            return self._prefix(block) + re.sub(r"^router\.", "gate.", name[len(block.prefix) :])
        return name

    def _prefix(self, block: Block) -> str:
        if self._family in _NUMBERED:
            return re.sub(r"\w+\.$", "block_sparse_moe.", block.prefix)
        return block.prefix


def _planned(name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
    nbytes = math.prod(shape) * DTYPES[dtype].itemsize
    return Tensor(name=name, dtype=dtype, shape=shape, nbytes=nbytes)


def _read(matrix: Matrix, format: Format) -> Arrays:
    """As `read_as`, but a stored gate and up whose expert scales differ are quantized again."""
    arrays = read_as(matrix, format)
    if (partner := matrix.partner) and format in (matrix.format, partner.format):
        theirs = read_as(dataclasses.replace(partner, partner=matrix), format)
        if arrays["expert_scales"] != theirs["expert_scales"]:
            arrays = read_quantized(matrix, format)
    return jax.device_get(arrays)
