"""From a checkpoint to layers on the device, with one expert at a time in host memory."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jmoe.backends.selection import BackendChoice, parse_choice
from jmoe.checkpoints.checkpoint import Block, Checkpoint
from jmoe.checkpoints.matrix import Matrix
from jmoe.checkpoints.settings import CheckpointError
from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights
from jmoe.formats.quantize import quantize_expert
from jmoe.formats.spec import Format
from jmoe.formats.stacking import stack_experts
from jmoe.layers.config import LayerFormat, projection_formats
from jmoe.layers.moe import MoE
from jmoe.layers.stack import MoEStack, stack


def load_layer(
    model: str | os.PathLike[str],
    layer: int = 0,
    *,
    quantize: LayerFormat | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    backend: BackendChoice = None,
    mesh: None = None,
    revision: str | None = None,
) -> MoE:
    """The MoE block of one layer of a Hugging Face checkpoint, in the formats that it shipped in.

    Only that block's tensors are read, and only the shards that hold them are downloaded. A
    checkpoint that cannot be used raises a ValueError that names the file or tensor, and the cause.

    Args:
        model: A folder, or an id on the Hugging Face Hub.
        layer: Counts all the model's layers from 0, dense ones too.
        quantize: Gives the same layer as `.quantize(format)`, without ever holding its floats.
        dtype: The least precision that the expert matmuls may use. Weights keep their own types.
        backend: A name, or an ordered list of names, one of which must run.
        mesh: As in `MoE.from_weights`.
        revision: A branch, tag or commit on the Hub.
    """
    loader = _Loader(Checkpoint(model, revision=revision), quantize, dtype, backend, mesh)
    return loader.layer(loader.checkpoint.block(layer))


def load_layers(
    model: str | os.PathLike[str],
    *,
    stacked: bool = False,
    quantize: LayerFormat | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    backend: BackendChoice = None,
    mesh: None = None,
    revision: str | None = None,
) -> Any:
    """A list of all the MoE layers in order, with dense layers left out; see `load_layer`.

    With `stacked`, the result is that of `jmoe.stack`, filled in place one layer at a time.
    """
    loader = _Loader(Checkpoint(model, revision=revision), quantize, dtype, backend, mesh)
    checkpoint = loader.checkpoint
    if stacked:
        return loader.stack()
    return [loader.layer(checkpoint.block(layer)) for layer in checkpoint.moe_layers]


class _Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: LayerFormat | None,
        dtype: DTypeLike,
        backend: BackendChoice,
        mesh: None,
    ) -> None:
        """Checks the arguments, ahead of any download."""
        self.checkpoint, self.backend, self.mesh = checkpoint, parse_choice(backend), mesh
        self.config = dataclasses.replace(checkpoint.config, dtype=dtype)
        self.formats = {} if quantize is None else projection_formats(self.config, quantize)

    def layer(self, block: Block, place: Callable[[Any], Any] = lambda weights: weights) -> MoE:
        """`place` is applied to each projection as soon as it has been read."""
        arrays: dict[str, Any] = {}
        for name, matrix in block.routers.items():
            arrays[name] = jnp.asarray(read_floats(matrix))
            if matrix.bias:
                arrays[f"{name}_bias"] = jnp.asarray(matrix.read_bias())
        if "shared_output_gate" in arrays:
            arrays["shared_output_gate"] = arrays["shared_output_gate"][:, 0]
        if block.selection_bias:
            arrays["selection_bias"] = jnp.asarray(block.selection_bias.read())
        for name, matrices in block.experts.items():
            format = self.formats.get(name.removeprefix("shared_"))
            arrays[name] = place(_read_stack(matrices, format))
            if biases := [matrix.read_bias() for matrix in matrices if matrix.bias]:
                arrays[f"{name}_bias"] = jnp.asarray(np.stack(biases))
        layer = MoE.from_weights(
            self.config, **arrays, backend=self.backend, mesh=self.mesh, notes=block.notes
        )
        jax.block_until_ready(nnx.state(layer))  # So that the portable arrays can be freed.
        return layer

    def stack(self) -> MoEStack:
        layers = self.checkpoint.moe_layers
        graph, state = None, None
        for index, layer in enumerate(layers):
            # From the host, the portable arrays visit the device one projection at a time.
            one = stack([self.layer(self.checkpoint.block(layer), jax.device_get)])
            its_graph, its_state = nnx.split(one)
            kinds = _kinds(its_state)
            if state is None:
                graph, first_kinds = its_graph, kinds
                state = jax.tree.map(
                    lambda a: jnp.zeros((len(layers) * len(a), *a.shape[1:]), a.dtype), its_state
                )
            for kind in sorted(kinds - first_kinds):
                raise CheckpointError(
                    f"layer {layer} of {self.checkpoint.source.name} has {kind}, unlike layer "
                    f"{layers[0]}, so they cannot be stacked; load them with stacked=False, or "
                    "give all one format with quantize="
                )
            state = jax.block_until_ready(_set_layer(state, its_state, index))
            del one, its_state
        assert graph is not None and state is not None
        return nnx.merge(graph, state)


def _kinds(state: nnx.State) -> set[str]:
    """Each leaf's type and key, which for packed weights spells their format and layout."""
    return {
        f"{leaf.dtype} {jax.tree_util.keystr(path, simple=True, separator='.')}"
        for path, leaf in jax.tree.leaves_with_path(state)
    }


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(state: nnx.State, layer: nnx.State, index: int) -> nnx.State:
    return jax.tree.map(
        lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, index * len(part), 0),
        state,
        layer,
    )


def read_floats(matrix: Matrix) -> Any:
    """The `[k, n]` values: as they are stored, or in float32 if they are quantized."""
    if not matrix.format.is_quantized:
        return matrix.read()["codes"]
    return dequantize(_read_stack([matrix], None), jnp.float32)[0]


def read_as(matrix: Matrix, format: Format) -> dict[str, Any]:
    """A matrix's portable arrays in `format`, requantized only if it is stored in another."""
    if matrix.format == format:
        stored = _read_stack([matrix], None)
        if stored.format == format:
            return {name: array[0] for name, array in stored.arrays.items()}
    return quantize_expert(read_floats(matrix), format, "search", matrix.name)


def _read_stack(matrices: list[Matrix], format: Format | None) -> PackedWeights:
    """The matrices in `format`, or for None as they are stored."""
    first, count = matrices[0], len(matrices)
    if format is not None:
        arrays = stack_experts(count, lambda index: read_as(matrices[index], format))
        return PackedWeights(arrays, format, first.k, first.n)

    # The values decide, not the config: files hold zero points and orders that change nothing.
    identity = {"zero_points": 2 ** (first.format.bits - 1), "permutation": np.arange(first.k)}
    needed = {"codes", "scales", "expert_scales", *["zero_points"] * first.format.zero_points}
    names: list[str] = []

    def read(index: int) -> dict[str, Any]:
        arrays = matrices[index].read()
        names[:] = names or sorted(arrays)
        for name in sorted(arrays.keys() ^ set(names)):
            raise CheckpointError(f"only one of {first.name} and {matrices[index].name} has {name}")
        needed.update(n for n in identity if n in arrays and (arrays[n] != identity[n]).any())
        return arrays

    arrays = {name: array for name, array in stack_experts(count, read).items() if name in needed}
    stored = dataclasses.replace(
        first.format, zero_points="zero_points" in arrays, permuted="permutation" in arrays
    )
    return PackedWeights(arrays, stored, first.k, first.n)
