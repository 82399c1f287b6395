"""An ONNX file, read backwards from a node: where each value comes from."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from jmoe.export.qmoe.operator import DOMAIN, OPERATOR

#: A node's attributes by name. The file decides each one's type: a number, text, list or tensor.
Attributes = dict[str, Any]

#: Operators that exporters put around a node, to flatten its tokens or change their type.
_TRANSPARENT = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def attributes(node: onnx.NodeProto) -> Attributes:
    """Floats are the shortest decimals that round to them, so that 1.702 comes back as 1.702."""

    def plain(value: object) -> object:
        if isinstance(value, float):
            return float(str(np.float32(value)))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {a.name: plain(helper.get_attribute_value(a)) for a in node.attribute}


class Graph:
    """A file's main graph. External data is read only for the constants that are asked for."""

    def __init__(self, path: Path) -> None:
        try:
            graph = onnx.load(path, format="protobuf", load_external_data=False).graph
        except DecodeError as error:
            raise ValueError("it is no ONNX model, or is cut short") from error
        self._folder, self._nodes = path.resolve().parent, graph.node
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers: dict[str, onnx.NodeProto] = {}
        used: set[str] = set()
        for node in graph.node:
            used.update(node.input)
            # A walk backwards ends only if no node reads what it, or a later one, writes.
            if early := used.intersection(filter(None, node.output)):
                raise ValueError(f"its nodes are not sorted: {min(early)} is read, then written")
            self._producers |= dict.fromkeys(node.output, node)

    def qmoe_node(self, which: int | str | None) -> onnx.NodeProto:
        nodes = [n for n in self._nodes if (n.domain, n.op_type) == (DOMAIN, OPERATOR)]
        if not nodes:
            raise ValueError(f"its main graph has no {DOMAIN}.{OPERATOR} node")
        for index, node in enumerate(nodes):
            if which in (index, node.name) or (which is None and len(nodes) == 1):
                return node
        raise ValueError(
            f"node is {which!r}; it should be from 0 to {len(nodes) - 1}, or the name of one of "
            f"its {OPERATOR} nodes, such as {nodes[0].name!r}"
        )

    def source(self, value: str) -> str:
        """The value that this one is, but for its shape and type."""
        while (node := self._producers.get(value)) and node.op_type in _TRANSPARENT:
            value = node.input[0]
        return value

    def producer(self, value: str) -> onnx.NodeProto | None:
        """The node that computes `source(value)`; None for an input or an initializer."""
        return self._producers.get(self.source(value))

    def constant(self, value: str) -> np.ndarray | None:
        """Its array, or None if it is computed from an input."""
        if value in self._initializers:
            return self._array(self._initializers[value])
        node = self._producers.get(value)
        if node is None or node.op_type not in ("Constant", "Identity", "Cast", "Transpose"):
            return None
        settings = attributes(node)
        if node.op_type == "Constant":
            return self._array(settings["value"]) if "value" in settings else None
        if (array := self.constant(node.input[0])) is None:
            return None
        if node.op_type == "Cast":
            return array.astype(helper.tensor_dtype_to_np_dtype(settings["to"]))
        return array.transpose(settings.get("perm")) if node.op_type == "Transpose" else array

    def checked(
        self, name: str, value: str, shape: tuple[int | None, ...], kind: str
    ) -> np.ndarray:
        """The constant `value`, which must be of this shape, and uint8 or finite floats."""
        array = self.constant(value)
        if array is None:
            raise ValueError(f"{name} is {'not a constant' if value else 'missing'}")
        types = ("uint8",) if kind == "uint8" else ("float32", "float16", "bfloat16")
        fits = array.ndim == len(shape) and 0 not in array.shape
        fits = fits and all(n in (None, m) for m, n in zip(array.shape, shape, strict=True))
        if not fits or array.dtype.name not in types:
            wanted = ", ".join("any" if n is None else str(n) for n in shape)
            raise ValueError(
                f"{name} is {array.dtype} {list(array.shape)}; it should be {kind} [{wanted}]"
            )
        if kind != "uint8" and not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinity")
        return array

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        try:
            return numpy_helper.to_array(tensor, str(self._folder))
        except (onnx.checker.ValidationError, OSError, ValueError) as error:
            raise ValueError(f"the data of {tensor.name} is unreadable: {error}") from error
