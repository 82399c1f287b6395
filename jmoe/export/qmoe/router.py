"""The router and the routing of a QMoE node, from the nodes that feed it."""

from collections.abc import Mapping

import numpy as np
import onnx
from jax.typing import ArrayLike

from jmoe._math import ceil_div
from jmoe.export.qmoe.graph import Graph, attributes
from jmoe.export.qmoe.matrices import Matrices, unpack_bytes
from jmoe.formats.dequantize import dequantize


def read_router(
    graph: Graph, inputs: Mapping[str, str], experts: int, given: ArrayLike | None
) -> tuple[str, dict[str, ArrayLike]]:
    """The `Routing.score`, and the router's keywords for `from_weights`."""
    logits, score = inputs["router_probs"], "softmax"
    arrays: dict[str, ArrayLike] = {}
    if mixing := inputs.get("router_weights"):
        node = graph.producer(mixing)
        if node is None or node.op_type not in ("Softmax", "Sigmoid"):
            raise ValueError("router_weights is not a Softmax or Sigmoid of the logits")
        if attributes(node).get("axis", -1) not in (-1, 1):
            raise ValueError("the Softmax of router_weights is not over the experts")
        choice, logits, score = logits, node.input[0], node.op_type.lower()
        if graph.source(choice) not in (graph.source(logits), graph.source(mixing)):
            choice, selection_bias = _without_bias(graph, choice, experts)
            if selection_bias is not None:
                arrays["selection_bias"] = selection_bias
            if graph.source(choice) != graph.source(mixing):
                raise ValueError(
                    "router_probs is neither the logits nor router_weights plus a constant"
                )
    product, bias = _without_bias(graph, logits, experts)
    biases = [] if bias is None else [bias]
    node = graph.producer(product)
    if node is not None:
        if node.op_type not in ("MatMul", "Gemm", "MatMulNBits"):
            raise ValueError(
                f"the logits come from {node.op_type}, and not from MatMul, Gemm or MatMulNBits"
            )
        if graph.source(node.input[0]) != graph.source(inputs["input"]):
            raise ValueError("the router and the experts read different inputs")
        own_bias = node.input[5:] if node.op_type == "MatMulNBits" else node.input[2:]
        biases += [graph.checked("router_bias", v, (experts,), "float") for v in own_bias if v]
    if biases:
        arrays["router_bias"] = sum(biases[1:], biases[0])
    return score, arrays | {"router": _matrix(graph, node, experts) if given is None else given}


def _without_bias(graph: Graph, value: str, experts: int) -> tuple[str, np.ndarray | None]:
    """The two terms of `value`, if it adds a constant to something."""
    node = graph.producer(value)
    if node is not None and node.op_type == "Add":
        for rest, term in (node.input, node.input[::-1]):
            if (bias := graph.constant(term)) is not None and bias.shape in (
                (experts,),
                (1, experts),
            ):
                return rest, bias.ravel()
    return value, None


def _matrix(graph: Graph, node: onnx.NodeProto | None, experts: int) -> np.ndarray:
    """The router's `[H, E]` weights, from the node that multiplies by them."""
    if node is None:
        raise ValueError("the graph takes the logits as an input, so router= must give the router")
    settings = attributes(node)
    if node.op_type == "MatMulNBits":
        return _quantized_matrix(graph, node, experts)
    for name, default in {"alpha": 1, "beta": 1, "transA": 0}.items():
        if settings.get(name, default) != default:
            raise ValueError(f"the router's Gemm has {name}={settings[name]}")
    if settings.get("transB"):
        return graph.checked("the router", node.input[1], (experts, None), "float").T
    return graph.checked("the router", node.input[1], (None, experts), "float")


def _quantized_matrix(graph: Graph, node: onnx.NodeProto, experts: int) -> np.ndarray:
    """MatMulNBits has the layout of one expert, padded to whole blocks, with any axes merged."""
    settings = attributes(node)
    codes, scales, zeros, order = [*node.input, "", ""][1:5]
    k, bits, block = settings["K"], settings.get("bits", 4), settings["block_size"]
    if order or bits not in (2, 4, 8) or settings.get("weight_prepacked"):
        raise ValueError("the router's MatMulNBits is reordered, or not of 2, 4 or 8 bits")
    blocks = ceil_div(k, block)

    def rows(name: str, value: str, width: int, kind: str) -> np.ndarray:
        array = graph.constant(value)
        if (
            array is None
            or array.size != experts * width
            or (array.dtype == np.uint8) != (kind == "uint8")
        ):
            raise ValueError(f"the router's {name} should be {experts * width} constant {kind}s")
        return array.reshape(1, experts, width)

    packed_zeros = (
        rows("zero points", zeros, ceil_div(blocks * bits, 8), "uint8") if zeros else None
    )
    stack = Matrices(
        bits=bits,
        k=blocks * block,
        block=block,
        codes=rows("codes", codes, blocks * block * bits // 8, "uint8"),
        scales=rows("scales", scales, blocks, "float"),
        zero_points=None if packed_zeros is None else unpack_bytes(packed_zeros, bits, blocks),
    )
    return np.asarray(dequantize(stack.portable()))[0, :k]
