"""Other ways to run an int4 MoE layer on a CPU, each a function of float32 `[T, H]` tokens."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime

import jmoe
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


def onnx_runtime(layer: jmoe.MoE) -> Peer:
    """The layer's ONNX export, in a session of default settings."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.onnx")
        jmoe.export.to_onnx(layer, path)
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]
