"""Other ways to run an int4 MoE layer on a CPU, each a function of float32 `[T, H]` tokens."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights

Peer = Callable[[np.ndarray], object]


def ragged_dot(router: np.ndarray, weights: dict[str, PackedWeights], top_k: int) -> Peer:
    """Plain JAX: dequantize the stacks, sort the rows, and call `lax.ragged_dot`."""

    @jax.jit
    def layer(router: jax.Array, weights: dict[str, PackedWeights], x: jax.Array) -> jax.Array:
        logits, ids = jax.lax.top_k(x @ router, top_k)
        order = jnp.argsort(ids.ravel())
        sizes = jnp.bincount(ids.ravel(), length=router.shape[1])

        def project(name: str, rows: jax.Array) -> jax.Array:
            return jax.lax.ragged_dot(rows, dequantize(weights[name]), sizes)

        rows = x[order // top_k]
        rows = project("down", jax.nn.silu(project("gate", rows)) * project("up", rows))
        rows *= jax.nn.softmax(logits).ravel()[order, None]
        return jnp.zeros_like(x).at[order // top_k].add(rows)

    on_device = jnp.asarray(router)
    return lambda x: layer(on_device, weights, x)


def onnx_runtime(router: np.ndarray, weights: dict[str, PackedWeights], top_k: int) -> Peer:
    """A MatMul for the router and a `com.microsoft.QMoE` node, in a session of default settings."""
    arrays = {"router": router}
    for name, parts in (("fc1", ("gate", "up")), ("fc2", ("down",))):
        arrays[name] = _by_output([weights[part].arrays["codes"] for part in parts]).view(np.uint8)
        scales = _by_output([weights[part].arrays["scales"] for part in parts])
        arrays[f"{name}_scales"] = scales.astype(np.float32)
    helper = onnx.helper
    nodes = [
        helper.make_node("MatMul", ["x", "router"], ["logits"]),
        helper.make_node(
            "QMoE",
            ["x", "logits", "fc1", "fc1_scales", "", "fc2", "fc2_scales"],
            ["y"],
            domain="com.microsoft",
            k=top_k,
            normalize_routing_weights=1,
            activation_type="swiglu",
            swiglu_fusion=1,
            expert_weight_bits=4,
            block_size=weights["up"].format.block_k,
            weights_prepacked=0,
        ),
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["tokens", len(router)])
        for name in "xy"
    )
    constants = [onnx.numpy_helper.from_array(arrays.pop(name), name) for name in list(arrays)]
    model = helper.make_model(
        helper.make_graph(nodes, "moe", [x], [y], constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return lambda x: session.run(None, {"x": x})[0]


def _by_output(arrays: list[jax.Array]) -> np.ndarray:
    """Arrays of `[E, rows, N]` to one of `[E, len(arrays) * N, rows]`, with outputs interleaved."""
    stacked = np.stack([np.asarray(array).swapaxes(1, 2) for array in arrays], axis=2)
    return np.ascontiguousarray(stacked.reshape(len(stacked), -1, stacked.shape[-1]))
