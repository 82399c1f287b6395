"""A layer as an ONNX file, and back. Only these two functions need the onnx package."""

from pathlib import Path

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jmoe import _checks
from jmoe._files import Destination, PathLike
from jmoe.backends.selection import BackendChoice
from jmoe.layers.moe import MoE


def to_onnx(
    layer: MoE,
    path: PathLike,
    *,
    dtype: DTypeLike = jnp.float32,
    block_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a layer with INT2, INT4 or INT8 experts as its router and a `com.microsoft.QMoE` node.

    The graph maps `x`, of `[tokens, H]`, to `y`. No weight is rounded or requantized: a ValueError
    names everything in the layer that the operator cannot express.

    Args:
        layer: A `jmoe.MoE`, prepared for any backend.
        path: The file. Weights of over 2 GB go beside it, with `.data` added to its name.
        dtype: Of `x`, `y`, the scales and the biases: float32, float16 or bfloat16.
        block_size: The node's; it may be smaller than the layer's, with each scale repeated. By
            default it is the largest possible, or 16 for a float32 INT2 layer whose inputs ONNX
            Runtime's much faster CPU kernel for larger blocks would round.
        overwrite: Whether to replace an export that is there.
    """
    from jmoe.export.qmoe.write import write

    _checks.check_type("layer", layer, MoE)
    destination = onnx_destination(path, overwrite)
    write(layer, jnp.dtype(dtype), block_size, destination)


def from_onnx(
    path: PathLike,
    *,
    node: int | str | None = None,
    router: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: BackendChoice = None,
) -> MoE:
    """The layer that a `com.microsoft.QMoE` node and its router compute, with every bit kept.

    Args:
        path: An ONNX file, from any tool. Only this node's external data is read.
        node: Its name, or its place among the QMoE nodes from 0, if there are several.
        router: `[H, E]`, for a graph that takes the logits as an input.
        dtype: The least precision that the expert matmuls may use. By default it is that of the
            layer that was exported; else float32 if the node's scales are, and otherwise bfloat16.
        backend: A name, or an ordered list of names, one of which must run.
    """
    from jmoe.export.qmoe.read import read

    return read(Path(path).expanduser(), node, router, dtype, backend)


def onnx_destination(path: PathLike, overwrite: bool) -> Destination:
    file = Path(path).expanduser()
    return Destination(file.parent, (file.name, f"{file.name}.data"), overwrite)
