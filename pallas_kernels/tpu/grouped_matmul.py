"""The grouped matmul kernel, alone or with a second matrix and an activation fused in.

The grid is (column tile, group that has rows). Pallas double-buffers the weights along it, so each
tile of an expert is fetched once, during all the work of the expert before, and an expert with no
rows is never fetched. Within a step, a loop of visits walks the group's rows.

A visit starts at the slab that holds its first row, not at a multiple of the tile, so a group costs
as many visits as its size asks for wherever it lies. Groups are contiguous, so each visit begins
where the last one ended, and may share one slab with it:

    rows      |0 0 0 0 0 1 1 1|1 1 1 1 1 1 1 1|1 1 2 2 2 2 2 2|
    visit 0   |x x x x x . . .|
    visit 1   |c c c c c x x x|x x x x x x x x|x x . . . . . .|    c: carried from the visit before
    visit 2                                   |c c x x x x x x|

Activations and results are double-buffered by hand, and only the slabs in use are moved.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_kernels.tpu import tile_product
from pallas_kernels.tpu.chips import Chip
from pallas_kernels.tpu.layout import Encoding
from pallas_kernels.tpu.tiling import SLAB, Tiles, scales_after, vmem_limit

Index = jax.Array | int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrices:
    """One matrix for each expert.

    Attributes:
        arrays: What `layout.pack` gives, stacked by expert; or arrays in the plain layout.
        multipliers: float32 `[groups]`, which scale each group's product.
        biases: float32 `[groups, 1, padded N]`, added after that.
        first_column: Where the matrix starts in `arrays` and `biases`; a multiple of the tile.
    """

    arrays: dict[str, jax.Array]
    multipliers: jax.Array | None = None
    biases: jax.Array | None = None
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    first_column: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The groups that have rows, in order. The arrays are int32.

    Attributes:
        count: How many there are; `[1]`, and at least 1.
        groups: Which they are.
        bounds: Step i has rows `bounds[i]:bounds[i + 1]`. Entries past `count` repeat the last.
        first_expert: `[1]`: the expert of group 0.
        rows: At most this many are in groups.
        most_groups: At most this many groups have rows.
    """

    count: jax.Array
    groups: jax.Array
    bounds: jax.Array
    first_expert: jax.Array
    rows: int = dataclasses.field(metadata={"static": True})
    most_groups: int = dataclasses.field(metadata={"static": True})


def make_schedule(bounds: jax.Array, first_expert: jax.Array, m: int) -> Schedule:
    """For `m` rows, of which `bounds[g]:bounds[g + 1]` go to expert `first_expert + g`."""
    size = bounds.shape[0] - 1
    seen = jnp.cumsum(bounds[1:] > bounds[:-1], dtype=jnp.int32)
    steps = jnp.arange(min(size, m) + 2, dtype=jnp.int32)
    groups = jnp.sum(seen[None, :] <= steps[:, None], axis=1, dtype=jnp.int32)
    return Schedule(
        count=jnp.maximum(seen[-1:], 1),
        groups=jnp.minimum(groups, size - 1),
        bounds=bounds[groups],
        first_expert=first_expert.reshape(1),
        rows=m,
        most_groups=min(size, m),
    )


class _Buffers(NamedTuple):
    x: jax.Ref  # [2, slabs, SLAB, K]
    out: jax.Ref  # [2, slabs, SLAB, columns]
    x_arrived: jax.Ref
    out_left: jax.Ref
    last_visit: jax.Ref  # The slot that it used, and how many slabs it wrote.
    spread: list[dict[str, jax.Ref]]


def _slabs(rows: jax.Array) -> jax.Array:
    """Whole slabs in `rows`. A shift is one scalar operation, where `//` is several."""
    return rows >> (SLAB.bit_length() - 1)


def _kernel(
    schedule: Schedule,
    x_hbm: jax.Ref,
    matrices: Sequence[Matrices],
    out_hbm: jax.Ref,
    buffers: _Buffers,
    *,
    combine: Callable[..., jax.Array],
    tiles: Tiles,
    chip: Chip,
) -> None:
    step = pl.program_id(1)
    columns = pl.ds(pl.multiple_of(pl.program_id(0) * tiles.columns, tiles.columns), tiles.columns)
    group = schedule.groups[step]
    start, end, next_end = (schedule.bounds[step + i] for i in range(3))

    def extent(row: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first slab of the visit that starts at `row`, and how many it has."""
        first = _slabs(row)
        return first, jnp.minimum(_slabs(end + SLAB - 1) - first, tiles.rows[-1] // SLAB)

    def fetch(slot: Index, first: Index, slabs: Index) -> Any:
        source, buffer = (
            x_hbm.at[pl.ds(first, slabs), :, : buffers.x.shape[-1]],
            buffers.x.at[slot, pl.ds(0, slabs)],
        )
        return pltpu.make_async_copy(source, buffer, buffers.x_arrived.at[slot])

    def write(slot: Index, first: Index, slabs: Index) -> Any:
        buffer = buffers.out.at[slot, pl.ds(0, slabs)]
        destination = out_hbm.at[pl.ds(first, slabs), :, columns]
        return pltpu.make_async_copy(buffer, destination, buffers.out_left)

    def product(x: jax.Array, matrix: Matrices, scratch: dict[str, jax.Ref]) -> jax.Array:
        after = scales_after(matrix.encoding, x.shape[0], chip)
        result, gain = tile_product.tile_product(
            x, matrix.arrays, scratch, matrix.encoding, chip, scale_after=after
        )
        if matrix.multipliers is not None:
            result *= matrix.multipliers[group] * gain
        elif gain != 1:
            result *= gain
        return result if matrix.biases is None else result + matrix.biases[...]

    def multiply(rows: int, slot: jax.Array, row: jax.Array, last_slabs: jax.Array) -> None:
        slabs = rows // SLAB
        carried = buffers.out[1 - slot, jnp.maximum(last_slabs - 1, 0)].astype(jnp.float32)
        x = buffers.x[slot, :slabs].reshape(rows, -1)
        result = combine(*map(functools.partial(product, x), matrices, buffers.spread))
        is_carried = lax.broadcasted_iota(jnp.int32, carried.shape, 0) < (row & (SLAB - 1))
        head = jnp.where(is_carried, carried, result[:SLAB])
        result = jnp.concatenate([head, result[SLAB:]]) if slabs > 1 else head
        buffers.out[slot, :slabs] = result.astype(out_hbm.dtype).reshape(slabs, SLAB, -1)

    def visit(row: jax.Array) -> jax.Array:
        slot, last_slabs = 1 - buffers.last_visit[0], buffers.last_visit[1]
        first, slabs = extent(row, end)
        next_row = jnp.minimum((first + slabs) * SLAB, end)
        following = extent(next_row, jnp.where(next_row < end, end, next_end))
        pl.when(next_row < next_end)(fetch(1 - slot, *following).start)
        fetch(slot, first, slabs).wait()
        sizes = [functools.partial(multiply, rows, slot, row, last_slabs) for rows in tiles.rows]
        lax.switch(sum((slabs * SLAB > rows).astype(jnp.int32) for rows in tiles.rows[:-1]), sizes)
        # The last write must land first, since this one may cover the same slab.
        pl.when(last_slabs > 0)(write(1 - slot, 0, last_slabs).wait)
        write(slot, first, slabs).start()
        buffers.last_visit[0], buffers.last_visit[1] = slot, slabs
        return next_row

    @pl.when(step == 0)
    def _() -> None:
        buffers.last_visit[0], buffers.last_visit[1] = jnp.int32(1), jnp.int32(0)
        pl.when(start < end)(fetch(0, *extent(start, end)).start)

    lax.while_loop(lambda row: row < end, visit, start)

    @pl.when((end == next_end) & (start < end))
    def _() -> None:
        write(buffers.last_visit[0], 0, buffers.last_visit[1]).wait()


def grouped_matmul(
    x: jax.Array,
    matrices: Sequence[Matrices],
    schedule: Schedule,
    *,
    combine: Callable[..., jax.Array],
    out_dtype: DTypeLike,
    tiles: Tiles,
    chip: Chip,
    interpret: pltpu.InterpretParams | None = None,
) -> jax.Array:
    """`combine` of the float32 products of each row with its expert's `matrices`.

    Args:
        x: bfloat16 `[M, padded K or more]`, with M a multiple of `SLAB` and finite padding.
        matrices: All of one shape, in any encodings.
        out_dtype: bfloat16 or float32.

    Returns:
        `[M, padded N or more]`. Rows outside every group, and columns past the padded N, hold
        anything.
    """
    m, k = x.shape[0], matrices[0].encoding.padded_k
    column_tiles = pl.cdiv(matrices[0].encoding.padded_n, tiles.columns)
    out = jax.ShapeDtypeStruct((m // SLAB, SLAB, column_tiles * tiles.columns), out_dtype)
    slots = 2, tiles.rows[-1] // SLAB, SLAB
    buffers = _Buffers(
        x=pltpu.VMEM((*slots, k), x.dtype),
        out=pltpu.VMEM((*slots, tiles.columns), out_dtype),
        x_arrived=pltpu.SemaphoreType.DMA((2,)),
        out_left=pltpu.SemaphoreType.DMA(()),
        last_visit=pltpu.SMEM((2,), jnp.int32),
        spread=[tile_product.scratch_shapes(w.encoding, tiles.columns) for w in matrices],
    )
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(
        functools.partial(_kernel, combine=combine, tiles=tiles, chip=chip),
        out_shape=out,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(column_tiles, schedule.count[0]),
            in_specs=[in_hbm, [_block_specs(matrix, tiles) for matrix in matrices]],
            out_specs=in_hbm,
            scratch_shapes=[buffers],  # type: ignore[list-item]
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"),
            vmem_limit_bytes=vmem_limit(chip),
            disable_bounds_checks=True,
        ),
        cost_estimate=_cost(m, matrices, schedule, out, column_tiles),
        interpret=interpret or False,
        name="grouped_matmul_" + "_".join(matrix.encoding.element for matrix in matrices),
    )
    if interpret is None:
        matrices = [_kept_in_hbm(matrix) for matrix in matrices]
    with jax.enable_x64(False):  # Mosaic has no 64-bit numbers, which Python's would become.
        return call(schedule, x.reshape(m // SLAB, SLAB, -1), list(matrices)).reshape(m, -1)


def _kept_in_hbm(matrix: Matrices) -> Matrices:
    """Or XLA would copy any array that fits into VMEM beforehand, unused experts and all."""
    pin = functools.partial(pltpu.with_memory_space_constraint, memory_space=pltpu.HBM)
    return dataclasses.replace(matrix, arrays=jax.tree.map(pin, matrix.arrays))


def _block_specs(matrix: Matrices, tiles: Tiles) -> Any:
    """A `Matrices` of the specs that cut it into tiles."""
    skipped = matrix.first_column // tiles.columns

    def tiled(array: jax.Array, *, by_expert: bool) -> pl.BlockSpec:
        def index(column: jax.Array, step: jax.Array, schedule: Schedule) -> tuple[Index, ...]:
            group = schedule.groups[step]
            place = schedule.first_expert[0] + group if by_expert else group
            return place, *[0] * (array.ndim - 2), column + skipped if skipped else column

        return pl.BlockSpec((None, *array.shape[1:-1], tiles.columns), index)

    return dataclasses.replace(
        matrix,
        arrays=jax.tree.map(functools.partial(tiled, by_expert=True), matrix.arrays),
        multipliers=jax.tree.map(
            lambda _: pl.BlockSpec(memory_space=pltpu.SMEM), matrix.multipliers
        ),
        biases=jax.tree.map(functools.partial(tiled, by_expert=False), matrix.biases),
    )


def _cost(
    m: int,
    matrices: Sequence[Matrices],
    schedule: Schedule,
    out: jax.ShapeDtypeStruct,
    column_tiles: int,
) -> pl.CostEstimate:
    """With every row routed, over as many experts as they can reach."""
    k, n = matrices[0].encoding.padded_k, matrices[0].encoding.padded_n
    arrays = [array for matrix in matrices for array in matrix.arrays.values()]
    expert_bytes = sum(n * a.shape[1] * jax.dtypes.itemsize_bits(a.dtype) // 8 for a in arrays)
    row_bytes = 2 * k * column_tiles + n * out.dtype.itemsize
    return pl.CostEstimate(
        flops=2 * m * k * n * len(matrices),
        transcendentals=m * n * (len(matrices) - 1),
        bytes_accessed=schedule.most_groups * expert_bytes + m * row_bytes,
    )
