"""What `pallas-hopper` and `pallas-mma` share: everything but a few steps inside the kernel."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends.gpu import packing
from jmoe.backends.protocol import Context, Experts, Groups, Problem, Target
from jmoe.formats.packed import PackedWeights
from jmoe.formats.rows import quantize_rows
from pallas_kernels.gpu import layout, schedule, tiling

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup


class GpuBackend(abc.ABC):
    """The kernel itself is imported only to run it, since it needs JAX 0.11.2."""

    name: str
    priority: int
    platforms: tuple[str, ...] = ("cuda",)
    layout = "blocks-v1"
    probe_tokens = (1, 512)
    features = frozenset(
        {"bfloat16 arithmetic", "zero points", "expert scales"}
        | {f"{name} elements" for name in ("bf16", "f16", "e4m3", "e2m1", "int8", "int4", "int2")}
        | {f"{name} scales" for name in ("bf16", "f16", "f32", "e4m3", "e8m0")}
    )
    fused_features = frozenset(
        {"gate", "no gate", "biases"}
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
            yield f"needs scale blocks of a multiple of 16 inputs, and {format} has {format.block_k}"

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
        heights = tiling.choose_heights(len(x), len(groups.bounds) - 1)
        tiles = schedule.group_tiles(
            groups.bounds, groups.first_expert, rows=len(x), height=heights[-1]
        )
        kernel_dtype = jnp.bfloat16 if out_dtype == jnp.bfloat16 else jnp.float32
        out = self._matmul(x, [(weights, None)], tiles, heights, context, out_dtype=kernel_dtype)
        return out.astype(out_dtype)

    def scratch_bytes(self, experts: Experts, top_k: int, context: Context) -> int:
        return 2 * top_k * (experts.down.k + experts.down.n + 16) + 6 * experts.down.n

    def run_experts(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        expert_weights: jax.Array,
        experts: Experts,
        context: Context,
    ) -> jax.Array:
        """Two kernels: gate, up and the activation on rows gathered from `x`, and then down."""
        tokens, top_k = expert_ids.shape
        ids = expert_ids.ravel()
        if tokens == 1 or 8 * len(ids) <= experts.count:
            heights: tuple[int, ...] = (8,)
            tiles = schedule.pair_tiles(ids, experts.first_expert, experts=experts.count)
            order = row = jnp.arange(len(ids), dtype=jnp.int32)
        else:
            heights = tiling.choose_heights(len(ids), experts.count)
            order, row, bounds = schedule.sort_pairs(ids, experts=experts.count)
            tiles = schedule.group_tiles(
                bounds, experts.first_expert, rows=len(ids), height=heights[-1]
            )
        first = [(experts.up, experts.up_bias)]
        if experts.gate is not None:
            first.append((experts.gate, experts.gate_bias))
        hidden = self._matmul(
            x,
            first,
            tiles,
            heights,
            context,
            sources=jax.lax.div(order, np.int32(top_k)),
            epilogue=lambda up, gate=None: experts.activation(gate, up),
        )
        out = self._matmul(hidden, [(experts.down, experts.down_bias)], tiles, heights, context)

        def term(slot: int) -> jax.Array:
            rows = out.at[row[slot::top_k]].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            )
            weighted = rows.astype(jnp.float32) * expert_weights[:, slot, None]
            return jnp.where(expert_ids[:, slot, None] < experts.count, weighted, 0)

        return sum(map(term, range(1, top_k)), term(0))

    def _matmul(
        self,
        x: jax.Array,
        projections: Sequence[tuple[PackedWeights, jax.Array | None]],
        tiles: jax.Array,
        heights: tuple[int, ...],
        context: Context,
        *,
        sources: jax.Array | None = None,
        epilogue: Callable[..., jax.Array] = lambda product: product,
        out_dtype: jax.typing.DTypeLike = jnp.bfloat16,
    ) -> jax.Array:
        from pallas_kernels.gpu.interpreted import Interpreted
        from pallas_kernels.gpu.matmul import Operand, grouped_matmul

        operands = [
            Operand(
                blocks=weights.arrays["blocks"],
                encoding=packing.encoding_for(weights.format, weights.k),
                factors=weights.arrays.get("factors", weights.arrays.get("expert_scales")),
                bias=None if bias is None else packing.pad_columns(bias),
                block_scales=weights.arrays.get("block_scales") if context.activations else None,
            )
            for weights, bias in projections
        ]
        chip = tiling.chip_for(context.target.compute_capability or (0, 0))
        warpgroup = self.warpgroup(context)
        if context.interpret:  # So few that each takes several items, as it would at real sizes.
            chip, warpgroup = dataclasses.replace(chip, multiprocessors=1), Interpreted(warpgroup)
        encodings = [operand.encoding for operand in operands]
        if context.activations:
            codes, x_scales = quantize_rows(x)
            x, row_bytes = layout.order_inputs(codes), 128 + 64
        else:
            x, x_scales, row_bytes = x.astype(jnp.bfloat16), None, 256
        return grouped_matmul(
            x,
            operands,
            tiles,
            x_scales=x_scales,
            sources=sources,
            n=projections[0][0].n,
            out_dtype=out_dtype,
            epilogue=epilogue,
            tiling=tiling.choose(chip, encodings, heights, operands[0].blocks.shape[2], row_bytes),
            warpgroup=warpgroup,
        )
