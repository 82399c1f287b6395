"""A QMoE node, whoever wrote it, as a layer. Whatever would be left out is refused."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
from jax.typing import ArrayLike, DTypeLike

from jmoe._math import ceil_div
from jmoe.activation import Activation
from jmoe.backends.selection import BackendChoice
from jmoe.export.qmoe import operator
from jmoe.export.qmoe.graph import Attributes, Graph, attributes
from jmoe.export.qmoe.matrices import Matrices, unpack_bytes
from jmoe.export.qmoe.router import read_router
from jmoe.formats.spec import parse_format
from jmoe.layers.config import MoEConfig
from jmoe.layers.moe import MoE
from jmoe.ops.weights import QuantizedWeights
from jmoe.routing import Routing

_BITS = (2, 4, 8)
_FUNCTIONS = {name: f for names in (operator.GATED, operator.PLAIN) for f, name in names.items()}
#: Each attribute's default, and the values that can be read if not all can.
_ATTRIBUTES: dict[str, tuple[object, tuple[object, ...] | None]] = {
    "quant_type": ("int", ("int",)),
    "expert_weight_bits": (4, _BITS),
    **{f"fc{index}_expert_weight_bits": (None, _BITS) for index in (1, 2, 3)},
    "block_size": (0, None),
    "weights_prepacked": (-1, (-1, 0)),
    "accuracy_level": (0, None),
    "k": (1, None),
    "normalize_routing_weights": (0, (0, 1)),
    "use_sparse_mixer": (0, (0,)),
    "activation_type": ("relu", tuple(_FUNCTIONS)),
    "activation_alpha": (1.0, None),
    "activation_beta": (0.0, None),
    "swiglu_limit": (math.inf, None),
    "swiglu_limit_after_activation": (0, (0,)),
    "swiglu_fusion": (0, (0, 1, 2)),
}


def read(
    path: Path,
    which: int | str | None,
    router: ArrayLike | None,
    dtype: DTypeLike | None,
    backend: BackendChoice,
) -> MoE:
    try:
        graph = Graph(path)
        return _layer(graph, graph.qmoe_node(which), router, dtype, backend)
    except ValueError as error:
        raise ValueError(f"cannot import {path}: {error}") from error


def _layer(
    graph: Graph,
    node: onnx.NodeProto,
    router: ArrayLike | None,
    dtype: DTypeLike | None,
    backend: BackendChoice,
) -> MoE:
    if obstacles := list(_obstacles(node)):
        raise ValueError(f"jmoe does not read a node with {'; '.join(obstacles)}")
    settings: Attributes = {name: default for name, (default, _) in _ATTRIBUTES.items()}
    settings |= attributes(node)
    inputs = dict.fromkeys(operator.INPUTS, "") | dict(zip(operator.INPUTS, node.input))  # noqa: B905
    stacks = _projections(graph, inputs, settings)
    experts, hidden, _ = stacks["down"].codes.shape
    score, arrays = read_router(graph, inputs, experts, router)

    metadata = {entry.key: entry.value for entry in node.metadata_props}
    stored_as = json.loads(metadata.get(operator.STORED_AS, "{}"))
    arrays |= {f"{name}_bias": s.bias for name, s in stacks.items() if s.bias is not None}
    arrays = {name: _narrowed(array, stored_as.get(name)) for name, array in arrays.items()}
    formats = {name: parse_format(stored_as[name]) for name in stacks if name in stored_as}
    weights = {name: QuantizedWeights(s.portable(formats.get(name))) for name, s in stacks.items()}
    if dtype is None:
        is_wide = stacks["down"].scales.dtype == np.float32
        dtype = stored_as.get("dtype", "float32" if is_wide else "bfloat16")

    config = MoEConfig(
        hidden_size=hidden,
        intermediate_size=stacks["down"].k,
        num_experts=experts,
        top_k=settings["k"],
        routing=Routing(score=score, normalize=bool(settings["normalize_routing_weights"])),
        activation=_activation(settings),
        dtype=dtype,
    )
    notes = list(_doubts(inputs, settings))
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return MoE.from_weights(
        config,
        router=arrays["router"],
        router_bias=arrays.get("router_bias"),
        selection_bias=arrays.get("selection_bias"),
        gate=weights.get("gate"),
        up=weights["up"],
        down=weights["down"],
        gate_bias=arrays.get("gate_bias"),
        up_bias=arrays.get("up_bias"),
        down_bias=arrays.get("down_bias"),
        backend=backend,
        notes=notes,
    )


def _obstacles(node: onnx.NodeProto) -> Iterator[str]:
    for name, value in attributes(node).items():
        if name not in _ATTRIBUTES:
            yield f"the attribute {name}"
        elif (readable := _ATTRIBUTES[name][1]) and value not in readable:
            yield f"{name}={value!r}, which should be {' or '.join(map(repr, readable))}"
    if any(node.input[len(operator.INPUTS) :]):
        yield "global scales or activation scales"


def _doubts(inputs: Mapping[str, str], settings: Attributes) -> Iterator[str]:
    """Where ONNX Runtime's providers read the same node in different ways."""
    if settings["weights_prepacked"] == -1:
        yield (
            "the node does not set weights_prepacked=0. Its weights are read as the CPU reads "
            "them, which is wrong if they were packed for CUDA"
        )
    if not settings["normalize_routing_weights"] and not inputs["router_weights"]:
        yield (
            "the node has normalize_routing_weights=0, and the layer follows that; ONNX Runtime "
            "on a CPU normalizes them all the same"
        )


def _projections(
    graph: Graph, inputs: Mapping[str, str], settings: Attributes
) -> dict[str, Matrices]:
    def stack(fc: str, experts: int, n: int, k: int) -> Matrices:
        bits, block = bits_of(fc), max(settings["block_size"], 0) or None

        def array(name: str, *shape: int, kind: str = "float") -> np.ndarray:
            return graph.checked(f"{fc}_{name}", inputs[f"{fc}_{name}"], (experts, *shape), kind)

        *rows, count = (n, ceil_div(k, block)) if block else (n,)
        zero_points = None
        if inputs[f"{fc}_zero_points"]:
            packed = array("zero_points", *rows, ceil_div(count * bits, 8), kind="uint8")
            zero_points = unpack_bytes(packed, bits, count).reshape(experts, n, -1)
        return Matrices(
            bits=bits,
            k=k,
            block=block,
            codes=array("experts_weights", n, ceil_div(k * bits, 8), kind="uint8"),
            scales=array("scales", *rows, count).reshape(experts, n, -1),
            zero_points=zero_points,
            bias=array("experts_bias", n) if inputs[f"{fc}_experts_bias"] else None,
        )

    def bits_of(fc: str) -> int:
        return settings[f"{fc}_expert_weight_bits"] or settings["expert_weight_bits"]

    name = "fc2_experts_weights"
    experts, hidden, nbytes = graph.checked(name, inputs[name], (None,) * 3, "uint8").shape
    width, fusion = nbytes * 8 // bits_of("fc2"), settings["swiglu_fusion"]
    down = {"down": stack("fc2", experts, hidden, width)}
    kind, has_fc3 = settings["activation_type"], bool(inputs["fc3_experts_weights"])
    is_gated = kind in operator.GATED.values()
    if has_fc3 and not fusion:
        first, third = (stack(fc, experts, width, hidden) for fc in ("fc1", "fc3"))
        return {"gate": first, "up": third} | down
    if any(value for name, value in inputs.items() if name.startswith("fc3")) or (
        is_gated and not fusion
    ):
        raise ValueError(
            f"activation_type={kind!r} has swiglu_fusion={fusion}; the up projection should be "
            "either in fc3, with swiglu_fusion=0, or in fc1, with 1 or 2"
        )
    if not is_gated:
        return {"up": stack("fc1", experts, width, hidden)} | down
    both = stack("fc1", experts, 2 * width, hidden)
    gate, up = np.s_[0::2, 1::2] if fusion == 1 else np.s_[:width, width:]
    return {"gate": both.rows(gate), "up": both.rows(up)} | down


def _activation(settings: Attributes) -> Activation:
    if settings["activation_type"] != "swiglu":
        return Activation(function=_FUNCTIONS[settings["activation_type"]])
    limit = settings["swiglu_limit"]
    return Activation(
        alpha=settings["activation_alpha"],
        beta=settings["activation_beta"],
        limit=None if limit == math.inf else limit,
    )


def _narrowed(array: ArrayLike, dtype: str | None) -> ArrayLike:
    """`array` in the type that it had before it was exported, if that still holds it."""
    if dtype not in ("bfloat16", "float16", "float32"):
        return array
    narrow = np.asarray(array).astype(jnp.dtype(dtype))
    same = np.array_equal(narrow.astype(np.float32), np.asarray(array, np.float32))
    return narrow if same else array
