"""jmoe and its peers. Each maps a subject to a function from inputs to the batches worth timing.

A peer gets gate and up as one matrix, and the best of the tile sizes that are tried for it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jmoe
from benchmarks.gpu.subject import Batch, Subject, chain, route, twice
from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import PackedWeights

Contender = Callable[[list[jax.Array]], list[Batch]]


def ours(subject: Subject, backend: str, activation_format: str | None = None) -> Contender:
    config = dataclasses.replace(subject.config, activation_format=activation_format)
    layer = jmoe.MoE.from_weights(config, router=subject.router, backend="xla", **subject.weights)
    where = {"target": "cuda-sm90", "interpret": True} if jax.default_backend() == "cpu" else {}
    graph, state = nnx.split(layer.prepare(backend=backend, **where))
    copies = twice(state)
    return lambda inputs: [chain(lambda state, x: nnx.merge(graph, state)(x), copies, inputs)]


def _sorted_layer(subject: Subject, matmul: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The usual JAX layer around `matmul(rows, weights, group_sizes)`."""
    experts, top_k = subject.config.num_experts, subject.config.top_k

    def layer(weights: Any, x: jax.Array) -> jax.Array:
        router, first, down = weights
        ids, shares = route(x, router, top_k)
        order = jnp.argsort(ids.ravel())
        sizes = jax.nn.one_hot(ids.ravel(), experts, dtype=jnp.int32).sum(axis=0)
        gate, up = jnp.split(matmul(x[order // top_k], first, sizes).astype(jnp.float32), 2, axis=1)
        rows = matmul((jax.nn.silu(gate) * up).astype(x.dtype), down, sizes)
        rows = rows[jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))]
        return (rows.reshape(len(x), top_k, -1) * shares[..., None]).sum(axis=1).astype(x.dtype)

    return layer


def _bfloat16(parts: list[PackedWeights]) -> jax.Array:
    return jnp.concatenate([dequantize(part, jnp.bfloat16) for part in parts], axis=2)


def _packed(subject: Subject) -> tuple[jax.Array, list[PackedWeights], list[PackedWeights]]:
    weights = subject.weights
    return subject.router, [weights["gate"], weights["up"]], [weights["down"]]


def _plain(subject: Subject) -> tuple[jax.Array, jax.Array, jax.Array]:
    router, first, down = _packed(subject)
    return router, _bfloat16(first), _bfloat16(down)


def ragged_dot(subject: Subject, cudnn: bool = False) -> Contender:
    """Quantized weights are dequantized on each call."""
    quantized = subject.weights["down"].format.is_quantized
    copies = twice(_packed(subject) if quantized else _plain(subject))
    layer = _sorted_layer(
        subject, lambda x, w, sizes: jax.lax.ragged_dot(x, _bfloat16(w) if quantized else w, sizes)
    )
    options = {"xla_gpu_experimental_use_ragged_dot_fusion": True} if cudnn else None
    return lambda inputs: [chain(layer, copies, inputs, options)]


def mosaic_ragged_dot(subject: Subject) -> Contender:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot as kernel

    if jax.default_backend() == "cpu":
        raise ImportError("it runs only on a GPU")

    def matmul(rows: int, most: int, x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        columns = max(n for n in range(64, most + 1, 64) if w.shape[2] % n == 0)
        tiles = {"block_m": rows, "block_n": columns, "block_k": 64, "grid_block_n": 1}
        padded = jnp.pad(x, ((0, -len(x) % rows), (0, 0)))
        return kernel(padded, w, group_sizes=sizes, max_concurrent_steps=4, **tiles)[: len(x)]

    def batches(inputs: list[jax.Array]) -> list[Batch]:
        tiles = [(128, 128), (128, 192)] if len(inputs[0]) > 512 else [(64, 64), (64, 192)]
        layers = (_sorted_layer(subject, functools.partial(matmul, *tile)) for tile in tiles)
        return [chain(layer, copies, inputs) for layer in layers]

    copies = twice(_plain(subject))
    return batches


def tokamax_ragged_dot(subject: Subject) -> Contender:
    import tokamax

    copies, layer = twice(_plain(subject)), _sorted_layer(subject, tokamax.ragged_dot)
    return lambda inputs: [chain(layer, copies, inputs)]


def _in_torch(subject: Subject, experts: Callable[..., Any]) -> Contender:
    """Routing and `experts(x, first [E, 2I, H], down [E, H, I], shares, ids)`, in a CUDA graph."""
    import torch

    if not torch.cuda.is_available():
        raise ImportError("torch has no GPU here")
    router, *matrices = map(torch.from_dlpack, _plain(subject))
    copies = [[matrix.mT.contiguous() for matrix in matrices] for _ in range(2)]

    def run(inputs: list[Any]) -> Any:
        y = None
        for call, x in enumerate(inputs):
            x = x if y is None else torch.add(x, y, alpha=0)
            logits, ids = torch.mm(x, router, out_dtype=torch.float32).topk(subject.config.top_k)
            y = experts(x, *copies[call % 2], logits.softmax(-1), ids)
        return y

    def batches(inputs: list[jax.Array]) -> list[Batch]:
        tensors, graph = list(map(torch.from_dlpack, inputs)), torch.cuda.CUDAGraph()
        run(tensors)
        with torch.cuda.graph(graph):
            replay = _Replay(graph, tensors, run(tensors))
        return [replay]

    return batches


@dataclasses.dataclass
class _Replay:
    """A CUDA graph as a batch, and as the array that the batch returns."""

    graph: Any
    inputs: list[Any]
    output: Any

    def __call__(self) -> "_Replay":
        self.graph.replay()
        return self

    def block_until_ready(self) -> None:
        import torch

        torch.cuda.synchronize()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.output.float().cpu().numpy()


def torch_grouped_mm(subject: Subject) -> Contender:
    import torch

    def experts(x: Any, first: Any, down: Any, shares: Any, ids: Any) -> Any:
        keys, order = ids.flatten().int().sort()
        every = torch.arange(len(first), dtype=torch.int32, device=x.device)
        ends = torch.searchsorted(keys, every, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // ids.shape[1]], first.mT, offs=ends).chunk(2, dim=1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offs=ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        return torch.bmm(shares[:, None].to(x.dtype), rows.view(*ids.shape, -1))[:, 0]

    return _in_torch(subject, experts)


def vllm_fused_moe(subject: Subject) -> Contender:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    return _in_torch(subject, lambda *arrays: fused_experts(*arrays[:-1], arrays[-1].int()))


_QUANTIZED = ("fp8", "nvfp4", "int4")
#: Each contender's formats. The order is that of the runs, in case time runs out.
CONTENDERS: dict[str, tuple[Callable[[Subject], Contender], tuple[str, ...]]] = {
    "pallas-hopper": (functools.partial(ours, backend="pallas-hopper"), (*_QUANTIZED, "bf16")),
    "pallas-hopper, fp8 activations": (
        functools.partial(ours, backend="pallas-hopper", activation_format="fp8"),
        ("fp8",),
    ),
    "torch._grouped_mm": (torch_grouped_mm, ("bf16",)),
    "Mosaic ragged_dot": (mosaic_ragged_dot, ("bf16",)),
    "tokamax": (tokamax_ragged_dot, ("bf16",)),
    "vLLM": (vllm_fused_moe, ("bf16",)),
    "pallas-mma": (functools.partial(ours, backend="pallas-mma"), ("int4",)),
    "xla": (functools.partial(ours, backend="xla"), ("int4",)),
    "lax.ragged_dot, cuDNN": (functools.partial(ragged_dot, cudnn=True), ("bf16", *_QUANTIZED)),
    "lax.ragged_dot": (ragged_dot, ("int4",)),
}
