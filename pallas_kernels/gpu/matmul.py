"""The grouped matmul: gathers rows, decodes weights in registers, and fuses the activation.

Weights are the tensor cores' first operand and rows their second, so that a decoded weight never
returns to shared memory and a tile can be as short as 8 rows. Thread blocks are persistent, and
take turns at (row tile, columns) items. In each, one warpgroup fills a ring of stages, running
ahead into the next item, while the others multiply.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.encoding import BLOCK_COLUMNS, BLOCK_DEPTH, Encoding
from pallas_kernels.gpu.tiling import Tiling
from pallas_kernels.gpu.warpgroup import Ref, Warpgroup, swizzled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A stack of experts, whose product with x is `x @ weights * factors + bias`.

    Attributes:
        blocks: uint32 `[E, K blocks, N blocks, words]`, from `layout.pack_blocks`.
        factors: float32 `[E]`, or `[E, 64 * N blocks]`.
        bias: float32 `[E, 64 * N blocks]`.
        block_scales: float32 `[E, K blocks, N blocks]`. Only FP8 rows use them, in place of the
            scales in the blocks.
    """

    blocks: Any
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    factors: Any = None
    bias: Any = None
    block_scales: Any = None


def grouped_matmul(
    x: jax.Array,
    operands: Sequence[Operand],
    tiles: jax.Array,
    *,
    x_scales: jax.Array | None = None,
    sources: jax.Array | None,
    n: int,
    out_dtype: Any,
    epilogue: Callable[..., jax.Array],
    tiling: Tiling,
    warpgroup: Warpgroup,
) -> jax.Array:
    """`epilogue` of the products of rows with each operand. Rows in no tile are left unwritten.

    Args:
        x: bfloat16 `[T, K]`; or e4m3 in whole blocks, from `layout.order_inputs`.
        operands: One for a plain matmul; gate and up, of one shape, for a gated one.
        tiles: From `schedule`, with at most `tiling.rows` rows in each.
        x_scales: float32 `[T, K blocks]`, for e4m3.
        sources: int32 `[M]`, the row of `x` that each output row is computed from. None for all
            of them in order.
        n: Columns of the output.
        out_dtype: bfloat16 or float32.
        epilogue: Elementwise, from one float32 array for each operand.
        tiling: How the work is cut.
        warpgroup: The steps of one architecture, or their interpreted twins.
    """
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 8)))  # Rows are gathered 16 bytes at a time,
    shape = (len(x if sources is None else sources), n + n % 2)  # and stored in pairs of columns.
    items = (tiles.shape[1] - 1) * pl.cdiv(operands[0].blocks.shape[2], tiling.blocks)
    thread_blocks = min(tiling.thread_blocks, items)

    def body(inputs: Any, operands: Any, tiles: Ref, out: Ref, **ring: Any) -> None:
        kernel = _Kernel(operands, tiles, tiling, thread_blocks, warpgroup, **ring)
        warpgroup.await_inputs()
        lax.cond(
            lax.axis_index("warpgroup") == tiling.consumers,
            functools.partial(kernel.produce, *inputs),
            functools.partial(kernel.consume, out, epilogue),
        )

    stages, slices = tiling.stages, x.dtype.itemsize
    x_shape = (stages, slices, tiling.rows, BLOCK_DEPTH // slices)
    scale_stages: Any = None if x_scales is None else plgpu.SMEM((stages, 128), jnp.float32)
    out = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(shape, out_dtype),
        scratch_types={
            "x_stages": plgpu.SMEM(x_shape, x.dtype, transforms=swizzled(x.dtype)),
            "scale_stages": scale_stages,
            "weight_stages": [
                plgpu.SMEM((stages, tiling.blocks, operand.encoding.block_words), jnp.uint32)
                for operand in operands
            ],
            "filled": plgpu.Barrier(
                num_arrivals=warpgroup.arrivals(len(operands)), num_barriers=stages
            ),
            "emptied": plgpu.Barrier(num_arrivals=tiling.consumers, num_barriers=stages),
        },
        grid=(thread_blocks,),
        grid_names=("thread_block",),
        num_threads=tiling.consumers + 1,
        thread_name="warpgroup",
        kernel_name=f"jmoe_{warpgroup.name}_{'_'.join(o.encoding.element for o in operands)}",
        compiler_params=ptx.COMPILER_PARAMS,
        interpret=warpgroup.interpret,
    )((x, x_scales, sources), list(operands), tiles)
    return out[:, :n]


@dataclasses.dataclass(frozen=True)
class _Item:
    """`count` rows from `start`, times the column blocks from `block` of one expert.

    The last item of a row tile is moved back to fit. Its blocks before `first_new` are repeats.
    """

    expert: jax.Array
    start: jax.Array
    count: jax.Array
    block: jax.Array
    first_new: jax.Array


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A thread block's references. A stage is `filled` by the producer, then `emptied`."""

    operands: Sequence[Operand]
    tiles: Ref
    tiling: Tiling
    thread_blocks: int
    warpgroup: Any  # With `HopperFp8`'s steps too, if there are `scale_stages`.
    x_stages: Ref
    scale_stages: Ref
    weight_stages: Sequence[Ref]
    filled: Ref
    emptied: Ref

    def produce(self, x: Ref, x_scales: Ref | None, sources: Ref | None) -> None:
        self.warpgroup.set_registers(self.tiling, producer=True)

        def fill_item(item: _Item, slot: jax.Array) -> jax.Array:
            rows = self.warpgroup.find_rows(x, sources, item.start, item.count, self.tiling.rows)
            columns = pl.ds(item.block, self.tiling.blocks)

            def fill(step: jax.Array, slot: jax.Array) -> jax.Array:
                plgpu.barrier_wait(self.emptied.at[slot])
                self.warpgroup.gather(self.x_stages.at[slot], x, rows, step)
                if self.scale_stages is not None:
                    self.warpgroup.gather_scales(self.scale_stages.at[slot], x_scales, rows, step)
                copies = [
                    (operand.blocks.at[item.expert, step, columns], stages.at[slot])
                    for operand, stages in zip(self.operands, self.weight_stages, strict=True)
                ]
                self.warpgroup.fetch(copies, self.filled, slot)
                return self._after(slot)

            return lax.fori_loop(jnp.int32(0), self._steps, fill, slot)

        self._for_each_item(fill_item)
        for slot in range(self.tiling.stages):
            plgpu.barrier_wait(self.emptied.at[slot])

    def consume(self, out: Ref, epilogue: Callable[..., jax.Array]) -> None:
        self.warpgroup.set_registers(self.tiling, producer=False)
        for slot in range(self.tiling.stages):
            plgpu.barrier_arrive(self.emptied.at[slot])
        first = lax.axis_index("warpgroup") * self.tiling.fragments
        multiply = self._multiply_decoded if self.scale_stages is None else self._multiply_codes

        def compute_item(item: _Item, slot: jax.Array) -> jax.Array:
            heights = self.tiling.heights
            sums, slot = self.warpgroup.accumulate(
                self.tiling.fragments * len(self.operands),
                heights,
                sum(((item.count > rows).astype(jnp.int32) for rows in heights[:-1]), jnp.int32(0)),
                self._steps,
                functools.partial(multiply, item, first),
                slot,
            )
            if self.warpgroup.asynchronous:
                self.warpgroup.fence()
                plgpu.barrier_arrive(self.emptied.at[self._before(slot)])
            unread = iter(sums)
            for fragment in range(self.tiling.fragments):
                block = item.block + first + fragment
                column = block * BLOCK_COLUMNS
                products = [self._finish(next(unread), o, item, column) for o in self.operands]
                count = jnp.where(block >= item.first_new, item.count, jnp.int32(0))
                self.warpgroup.store(out, epilogue(*products), item.start, count, column)
            return slot

        self._for_each_item(compute_item)

    def _multiply_decoded(
        self, item: _Item, first: jax.Array, step: jax.Array, sums: Sequence[Any], slot: jax.Array
    ) -> tuple[list[Any], jax.Array]:
        warpgroup, sums = self.warpgroup, list(sums)
        plgpu.barrier_wait(self.filled.at[slot])
        blocks = [
            (stages.at[slot, first + i], operand.encoding)
            for i in range(self.tiling.fragments)
            for operand, stages in zip(self.operands, self.weight_stages, strict=True)
        ]
        warpgroup.fence()
        # Asynchronous products go one by one, each hiding the next one's decoding. The others go
        # together, and share their loads of x.
        together = 1 if warpgroup.asynchronous else len(blocks)
        for half in range(2):
            for i in range(0, len(blocks), together):
                batch = slice(i, i + together)
                weights = [warpgroup.decode(*block, half) for block in blocks[batch]]
                x = self.x_stages.at[slot, half, : sums[0].shape[1]]
                sums[batch] = warpgroup.multiply(sums[batch], weights, x)
                if warpgroup.asynchronous and half == i == 0:  # The last stage's are now done.
                    plgpu.barrier_arrive(self.emptied.at[self._before(slot)], predicate=step > 0)
        if not warpgroup.asynchronous:
            plgpu.barrier_arrive(self.emptied.at[slot])
        return sums, self._after(slot)

    def _multiply_codes(
        self, item: _Item, first: jax.Array, step: jax.Array, sums: Sequence[Any], slot: jax.Array
    ) -> tuple[list[Any], jax.Array]:
        def scale(operand: Operand, block: jax.Array) -> jax.Array:
            scales = operand.block_scales
            return jnp.float32(1) if scales is None else scales[item.expert, step, block]

        blocks = [
            (stages.at[slot, first + i], scale(operand, item.block + first + i))
            for i in range(self.tiling.fragments)
            for operand, stages in zip(self.operands, self.weight_stages, strict=True)
        ]
        plgpu.barrier_wait(self.filled.at[slot])
        self.warpgroup.fence()
        x, row_scales = self.x_stages.at[slot, 0, : sums[0].shape[1]], self.scale_stages.at[slot]
        sums = [
            self.warpgroup.multiply_codes(total, block, x, row_scales, scale)
            for total, (block, scale) in zip(sums, blocks, strict=True)
        ]
        self.warpgroup.fence()
        plgpu.barrier_arrive(self.emptied.at[slot])
        return sums, self._after(slot)

    def _finish(
        self, sums: jax.Array, operand: Operand, item: _Item, column: jax.Array
    ) -> jax.Array:
        def columns(values: Ref) -> jax.Array:
            return self.warpgroup.load_columns(values.at[item.expert], column, sums.shape[1])

        factor = jnp.float32(operand.encoding.gain)
        if operand.factors is not None:
            per_expert = len(operand.factors.shape) == 1
            factor *= operand.factors[item.expert] if per_expert else columns(operand.factors)
        sums *= factor
        return sums if operand.bias is None else sums + columns(operand.bias)

    def _for_each_item(self, visit: Callable[[_Item, jax.Array], jax.Array]) -> None:
        """Folds `visit` over this thread block's items, carrying the next slot of the ring."""
        width, blocks = self.operands[0].blocks.shape[2], self.tiling.blocks
        per_tile, stride = jnp.int32(pl.cdiv(width, blocks)), jnp.int32(self.thread_blocks)
        first = lax.axis_index("thread_block")

        def take_turn(turn: jax.Array, slot: jax.Array) -> jax.Array:
            index = first + turn * stride
            tile, block = lax.div(index, per_tile), lax.rem(index, per_tile) * blocks
            expert, start, count = (self.tiles[field, tile] for field in range(3))
            item = _Item(expert, start, count, jnp.minimum(block, width - blocks), block)
            return lax.cond(count > 0, lambda: visit(item, slot), lambda: slot)

        items = self.tiles[0, self.tiles.shape[1] - 1] * per_tile
        turns = lax.div(items - first + stride - 1, stride)
        lax.fori_loop(jnp.int32(0), turns, take_turn, jnp.int32(0))

    @property
    def _steps(self) -> jax.Array:
        return jnp.int32(self.operands[0].blocks.shape[1])

    def _after(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == self.tiling.stages - 1, jnp.int32(0), slot + 1)

    def _before(self, slot: jax.Array) -> jax.Array:
        return jnp.where(slot == 0, jnp.int32(self.tiling.stages), slot) - 1
