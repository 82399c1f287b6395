"""What `pallas-hopper` and `pallas-mma` share: everything but a few steps inside the kernel."""

import abc
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.gpu import packing
from jmoe.backends.gpu.launcher import Launcher
from jmoe.backends.protocol import Context, Experts, Groups, Problem, Target
from jmoe.formats.packed import PackedWeights
from pallas_kernels.gpu import schedule

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup


class GpuBackend(abc.ABC):
    """The kernel itself is imported only to run it, since it needs JAX 0.11.2."""

    name: str
    priority: int
    platforms: tuple[str, ...] = ("cuda",)
    layout = "blocks-v1"
    probe_tokens = (1, 16, 512)
    features = frozenset(
        {"bfloat16 arithmetic", "zero points", "expert scales"}
        | {f"{name} elements" for name in ("bf16", "f16", "f32", "e4m3", "e2m1")}
        | {f"int{bits} elements" for bits in (2, 4, 8)}
        | {f"{name} scales" for name in ("bf16", "f16", "f32", "e4m3", "e8m0")}
    )
    fused_features = frozenset(
        {"gate", "no gate", "biases"}
        | {"activation alpha", "activation beta", "activation limit"}
        | {f"{name} activation" for name in ("silu", "gelu", "gelu_tanh", "relu", "relu2")}
    )

    @abc.abstractmethod
    def warpgroup(self, context: Context) -> "Warpgroup":
        """This architecture's steps."""

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        if jax.__version_info__ < (0, 11, 2):
            yield f"needs JAX 0.11.2 or later, and this is {jax.__version__}"
        for format in dict.fromkeys(
            p.format for p in problem.projections if packing.encoding_for(p.format, p.k).group < 16
        ):
            yield f"needs scales to cover a multiple of 16 inputs, which {format}'s do not"

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        return packing.pack(weights)

    def unpack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        return packing.unpack(weights)

    def interpreter_faults(self) -> contextlib.AbstractContextManager[None]:
        from pallas_kernels.gpu.interpreted import faults

        return faults()

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
    ) -> jax.Array:
        launcher = Launcher(self.warpgroup(context), context, len(x), len(groups.bounds) - 1)
        heights = launcher.choose_heights([[weights]])
        tiles = schedule.group_tiles(
            groups.bounds, groups.first_expert, rows=len(x), height=heights[-1]
        )
        kernel_dtype = jnp.bfloat16 if out_dtype == jnp.bfloat16 else jnp.float32
        out = launcher.run(x, [weights], [None], tiles, heights, out_dtype=kernel_dtype)
        return out.astype(out_dtype)

    def scratch_bytes(self, experts: Experts, top_k: int, context: Context) -> int:
        hidden = experts.down.k * (3 if context.activations else 2)
        return top_k * (hidden + 2 * experts.down.n + 32) + 6 * experts.down.n

    def run_experts(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        expert_weights: jax.Array,
        experts: Experts,
        context: Context,
    ) -> jax.Array:
        """One matmul for gate, up and the activation, on rows gathered from `x`; one for down."""
        launcher = Launcher(self.warpgroup(context), context, expert_ids.size, experts.count)
        first = [experts.up] if experts.gate is None else [experts.up, experts.gate]
        if len(x) == 1 or 8 * expert_ids.size <= experts.count:
            heights: tuple[int, ...] = (8,)
            tiles, sources, rows = schedule.dispatch_in_place(
                expert_ids, experts.first_expert, experts=experts.count
            )
        else:
            heights = launcher.choose_heights([first, [experts.down]])
            tiles, sources, rows = launcher.dispatch(expert_ids, experts.first_expert, heights[-1])
        hidden = launcher.run(
            x,
            first,
            [experts.up_bias, experts.gate_bias][: len(first)],
            tiles,
            heights,
            sources=sources,
            epilogue=lambda up, gate=None: experts.activation(gate, up),
        )
        out = launcher.run(hidden, [experts.down], [experts.down_bias], tiles, heights)
        terms = out.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        terms = terms.astype(jnp.float32) * expert_weights[..., None]
        return jnp.where(expert_ids[..., None] < experts.count, terms, 0).sum(axis=1)
