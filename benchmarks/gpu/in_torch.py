"""Peers in torch: routing, a batch as a CUDA graph, and the two peers with bfloat16 weights."""

import copy
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu.in_jax import in_bfloat16
from benchmarks.gpu.program import Contender, Program
from benchmarks.gpu.subject import Projections, Subject

Weights = TypeVar("Weights")
#: `first` is gate above up, `[E, 2I, H]`, and `down` is `[E, H, I]`. Empty for no experts.
Matrices = dict[str, Tensor]


def to_torch(array: jax.Array) -> Tensor:
    """The same memory. The two libraries run on different streams, so JAX finishes first."""
    return torch.from_dlpack(array.block_until_ready())


class Router:
    """The subject's routing in torch: normalized softmax, or DeepSeek's."""

    def __init__(self, subject: Subject) -> None:
        self._top_k, self._routing = subject.config.top_k, subject.config.routing
        self._arrays = {name: to_torch(array) for name, array in subject.router.items()}

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[T, H]` to `[T, k]` ids and float32 weights."""
        return self.choose(torch.mm(x, self._arrays["router"], out_dtype=torch.float32))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._routing.score == "softmax":
            chosen, ids = logits.topk(self._top_k)
            return ids, chosen.softmax(-1)
        limit, scores = self._routing.group_limit, logits.sigmoid()
        grouped = (scores + self._arrays["selection_bias"]).unflatten(1, (limit.groups, -1))
        rank = grouped.topk(limit.rank_by, sorted=False).values.sum(-1)
        worst = rank.topk(limit.groups - limit.keep, largest=False, sorted=False).indices
        grouped.scatter_(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf)
        ids = grouped.flatten(1).topk(self._top_k, sorted=False).indices
        chosen = scores.gather(1, ids)
        return ids, chosen * self._routing.scale / chosen.sum(-1, keepdim=True)


def combine(rows: Tensor, shares: Tensor) -> Tensor:
    """`[T * k, H]` rows, in the order of the `[T, k]` weights, to `[T, H]`."""
    return torch.bmm(shares[:, None].to(rows.dtype), rows.view(*shares.shape, -1))[:, 0]


@dataclasses.dataclass
class _Replay:
    """A CUDA graph as a batch, and as the array that the batch returns."""

    graph: torch.cuda.CUDAGraph
    output: Tensor
    #: The graph reads this memory, but does not keep it alive.
    weights: object

    def __call__(self) -> "_Replay":
        self.graph.replay()
        return self

    def block_until_ready(self) -> None:
        torch.cuda.synchronize()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return self.output.float().cpu().numpy()


def graphed(
    layer: Callable[[Weights, Tensor, int], Tensor], weights: Weights, inputs: list[Tensor]
) -> Program:
    """As `in_jax.chain`, for `layer(weights, x, which call)`."""

    def run(copies: list[Weights]) -> Tensor:
        y = layer(copies[0], inputs[0], 0)
        for call, x in enumerate(inputs[1:], 1):
            y = layer(copies[call % 2], torch.add(x, y, alpha=0), call)
        return y

    def load() -> _Replay:
        copies, graph = [weights, copy.deepcopy(weights)], torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from one of JAX's threads would spoil the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = run(copies)
        return _Replay(graph, output, copies)

    # A first run compiles the kernels, which a capture cannot. Its peak counts the weights, and
    # so stands for their second copy too.
    torch.cuda.reset_peak_memory_stats()
    run([weights, weights])
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return Program(torch.cuda.max_memory_allocated(), load)


def _swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.chunk(2, dim=1)
    return torch.nn.functional.silu(gate) * up


def _matrices(experts: Projections) -> Matrices:
    matrices = in_bfloat16(experts)
    tensors = {name: to_torch(array).mT.contiguous() for name, array in matrices.items()}
    torch.cuda.synchronize()  # JAX reuses its memory as soon as `matrices` goes.
    return tensors


def _bfloat16_peer(
    subject: Subject, experts: Callable[[Tensor, Matrices, Tensor, Tensor], Tensor]
) -> Contender:
    """Routing and a shared expert around `experts(x, matrices, ids, shares)`."""
    router, weights = Router(subject), (_matrices(subject.routed), _matrices(subject.shared))

    def layer(weights: tuple[Matrices, Matrices], x: Tensor, call: int) -> Tensor:
        routed, shared = weights
        y = experts(x, routed, *router(x))
        if shared:
            y = torch.addmm(y, _swiglu(x @ shared["first"][0].T), shared["down"][0].T)
        return y

    return lambda inputs: [graphed(layer, weights, list(map(to_torch, inputs)))]


def grouped_mm(subject: Subject) -> Contender:
    def experts(x: Tensor, matrices: Matrices, ids: Tensor, shares: Tensor) -> Tensor:
        keys, order = ids.flatten().int().sort()
        every = torch.arange(subject.config.num_experts, dtype=torch.int32, device=x.device)
        ends = torch.searchsorted(keys, every, right=True, out_int32=True)
        rows = torch._grouped_mm(x[order // ids.shape[1]], matrices["first"].mT, offs=ends)
        rows = torch._grouped_mm(_swiglu(rows), matrices["down"].mT, offs=ends)
        return combine(torch.empty_like(rows).index_copy_(0, order, rows), shares)

    return _bfloat16_peer(subject, experts)


def vllm_fused_moe(subject: Subject) -> Contender:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def experts(x: Tensor, matrices: Matrices, ids: Tensor, shares: Tensor) -> Tensor:
        return fused_experts(x, matrices["first"], matrices["down"], shares, ids.int())

    return _bfloat16_peer(subject, experts)
