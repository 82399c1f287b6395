"""Reads a projection's matrices into portable arrays: on one device, or as shares on a mesh."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.checkpoints.checkpoint import Block
from jmoe.checkpoints.matrix import Matrix
from jmoe.checkpoints.placing import read_experts
from jmoe.checkpoints.settings import CheckpointError
from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights
from jmoe.formats.quantize import quantize_expert, scale_partner
from jmoe.formats.spec import Format
from jmoe.layers.sharding.cut import Cut
from jmoe.layers.sharding.shares import ShardedWeights
from jmoe.ops.weights import QuantizedWeights

_OPTIONAL = ("zero_points", "permutation")


def read_floats(matrix: Matrix) -> Any:
    """The `[k, n]` values: as they are stored, or in float32 if they are quantized."""
    if not matrix.format.is_quantized:
        return matrix.read()["codes"]
    return dequantize(read_stack([matrix], None), jnp.float32)[0]


def with_partners(block: Block, formats: Mapping[str, Format]) -> dict[str, list[Matrix]]:
    """`block.experts`, ready to be read in `formats` as `layer.quantize` would give them."""
    experts = dict(block.experts)
    for name, matrices in block.experts.items():
        part = name.removeprefix("shared_")
        if other := scale_partner(part, formats):
            pairs = zip(matrices, block.experts[name.replace(part, other)], strict=True)
            experts[name] = [dataclasses.replace(one, partner=partner) for one, partner in pairs]
    return experts


def read_as(matrix: Matrix, format: Format) -> dict[str, Any]:
    """A matrix's portable arrays in `format`, requantized only if it is stored in another."""
    if matrix.format == format:
        stored = read_stack([matrix], None)
        if stored.format == format:
            return {name: array[0] for name, array in stored.arrays.items()}
    return read_quantized(matrix, format)


def read_quantized(matrix: Matrix, format: Format) -> dict[str, jax.Array]:
    """A matrix's values, quantized to `format` however they are stored."""
    partner = read_floats(matrix.partner) if matrix.partner else None
    return quantize_expert(read_floats(matrix), format, "search", matrix.name, partner)


def read_stack(matrices: list[Matrix], format: Format | None) -> PackedWeights:
    """The matrices in `format`, or for None as they are stored."""
    reader = _Reader(matrices, format)
    return reader.weights(read_experts(len(matrices), reader.read))


def read_shares(
    matrices: list[Matrix], format: Format | None, cut: Cut, name: str
) -> QuantizedWeights:
    """As `read_stack`, on a mesh. Only the experts of this process's devices are read, once."""
    reader, axes = _Reader(matrices, format), cut.axes
    sharding, across = axes.sharding(cut.shares), axes.size(axes.tensor)
    count = axes.size(cut.shares)
    parts: Any = sharding.addressable_devices_indices_map((count,))
    places = {device: divmod(part.start or 0, across) for device, (part,) in parts.items()}
    pieces: dict[str, list[jax.Array]] = {}
    for place in sorted({place for place, _ in places.values()}):
        stack = _on_host(cut.expert_table[place].tolist(), reader.read)
        for key, array in stack.items():
            takes = cut.width_takes(name, key, format or matrices[0].format)
            for device, column in ((d, c) for d, (p, c) in places.items() if p == place):
                part = takes[0].host_part(array, column) if takes else array
                pieces.setdefault(key, []).append(jax.device_put(part, device))
        jax.block_until_ready(pieces)
    arrays = {
        key: jax.make_array_from_single_device_arrays(
            (count * cut.own_experts, *own[0].shape[1:]), sharding, own
        )
        for key, own in pieces.items()
    }
    # Another process may have met the only zero point or order that changes anything.
    whole = reader.weights(arrays, agreed=axes.in_any_process)
    cut.check(name, whole.format)
    share = cut.own(name, whole, whole.arrays)
    return ShardedWeights(share, cut=cut, name=name, whole_format=whole.format)


def _on_host(experts: list[int], read: Callable[[int], dict[str, Any]]) -> dict[str, np.ndarray]:
    stack: dict[str, np.ndarray] = {}
    for expert in sorted(set(experts)):
        for key, array in read(expert).items():
            if key not in stack:
                stack[key] = np.empty((len(experts), *array.shape), array.dtype)
            stack[key][np.equal(experts, expert)] = array
    return stack


class _Reader:
    """Reads matrices in `format`, or for None as they are stored.

    Then the values decide, not the config: files hold zero points and orders that change nothing.
    """

    def __init__(self, matrices: list[Matrix], format: Format | None) -> None:
        self.matrices, self.format = matrices, format
        self.first: tuple[str, Iterable[str]] | None = None
        self.needed = {"zero_points": matrices[0].format.zero_points, "permutation": False}

    def read(self, index: int) -> dict[str, Any]:
        matrix = self.matrices[index]
        if self.format:
            return read_as(matrix, self.format)
        arrays = matrix.read()
        self.first = first, names = self.first or (matrix.name, set(arrays))
        for name in sorted(arrays.keys() ^ names):
            raise CheckpointError(f"only one of {first} and {matrix.name} has {name}")
        identity = 2 ** (matrix.format.bits - 1), np.arange(matrix.k)
        for name, neutral in zip(_OPTIONAL, identity, strict=True):
            self.needed[name] |= name in arrays and bool((arrays[name] != neutral).any())
        return arrays

    def weights(
        self, arrays: dict[str, Any], agreed: Callable[[bool], bool] = bool
    ) -> PackedWeights:
        """The stacked `arrays` of all that was read, less those that are not needed."""
        matrix, format = self.matrices[0], self.format
        if format is None:
            idle = [name for name in _OPTIONAL if name in arrays and not agreed(self.needed[name])]
            arrays = {name: array for name, array in arrays.items() if name not in idle}
            format = dataclasses.replace(
                matrix.format, zero_points="zero_points" in arrays, permuted="permutation" in arrays
            )
        return PackedWeights(arrays, format, matrix.k, matrix.n)
