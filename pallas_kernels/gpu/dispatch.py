"""Groups routed tokens by expert and lists their tiles, in one launch: a counting sort.

`schedule.dispatch` is its twin in XLA, which the interpreter runs. The order of rows within a group
differs from run to run here, which no result depends on.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from pallas_kernels.gpu import ptx, schedule
from pallas_kernels.gpu.encoding import THREADS
from pallas_kernels.gpu.ptx import Register
from pallas_kernels.gpu.warpgroup import Ref, Warpgroup

MOST_EXPERTS = 1023  # A thread for each, and one for the pairs that have none.
_BATCH = 8  # Ids that a thread loads at once, so as to wait for memory once.


def _running_sum(value: Register, warp_totals: Register) -> Register:
    """The sum of `value` over all earlier threads of the thread block."""
    thread, total = ptx.thread_in_block(), value
    for distance in (1, 2, 4, 8, 16):
        [total] = ptx.emit(
            f".reg .pred p; .reg .b32 v; shfl.sync.up.b32 v|p, $1, {distance}, 0, -1; "
            "selp.b32 v, v, 0, p; add.s32 $0, $1, v;",
            total,
            results=1,
        )
    with ptx.when_less(30, thread % 32):
        ptx.emit("st.shared.b32 [$0], $1;", warp_totals + thread // 32 * 4, total)
    ptx.emit("bar.sync 0;")
    [earlier] = ptx.emit(
        ".reg .pred p; .reg .b32 v; setp.lt.s32 p, $2, $3; mov.b32 v, 0; "
        "@p ld.shared.b32 v, [$1]; redux.sync.add.s32 $0, v, -1;",
        *(warp_totals + thread % 32 * 4, thread % 32, thread // 32),
        results=1,
    )
    return earlier + total - value


def dispatch(
    ids: jax.Array, first_expert: jax.Array, *, experts: int, height: int, warpgroup: Warpgroup
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """As `schedule.dispatch`, for at most `MOST_EXPERTS` experts."""
    pairs, top_k = ids.size, ids.shape[1]
    warpgroups = min(pl.cdiv(max(experts + 1, pairs // 2), THREADS), 8)
    threads, most = warpgroups * THREADS, schedule.most_tiles(pairs, experts, height)

    def store(ref: ir.Value, index: Register, value: Register) -> None:
        ptx.emit("st.global.b32 [$0], $1;", ptx.global_address(ref, (index, 4)), value)

    def for_each_pair(ids: ir.Value, visit: Callable[[Register, Register], object]) -> None:
        batch = min(pl.cdiv(pairs, threads), _BATCH)
        for first in ptx.loop(ptx.thread_in_block(), pairs, batch * threads):
            own = [first + i * threads for i in range(batch)]
            addresses = [ptx.global_address(ids, (pair.minimum(pairs - 1), 4)) for pair in own]
            found = [ptx.emit("ld.global.b32 $0, [$1];", at, results=1)[0] for at in addresses]
            for pair, expert in zip(own, found, strict=True):
                with ptx.when_less(pair, pairs):
                    visit(pair, expert)

    def sort(
        ids: ir.Value,
        first: Register,
        tiles: ir.Value,
        sources: ir.Value,
        rows: ir.Value,
        scratch: ir.Value,
    ) -> None:
        thread, counters = ptx.thread_in_block(), ptx.shared_address(scratch)
        own, warp_totals = counters + thread * 4, counters + threads * 4

        def take_row(pair: Register, expert: Register) -> None:
            [row] = ptx.emit("atom.shared.add.u32 $0, [$1], 1;", counters + expert * 4, results=1)
            store(rows, pair, row)
            store(sources, row, pair // top_k)

        ptx.emit("st.shared.b32 [$0], 0; bar.sync 0;", own)
        for_each_pair(ids, lambda _, e: ptx.emit("red.shared.add.u32 [$0], 1;", counters + e * 4))
        [count] = ptx.emit("bar.sync 0; ld.shared.b32 $0, [$1];", own, results=1)
        start = _running_sum(count, warp_totals)
        ptx.emit("st.shared.b32 [$0], $1;", own, start)
        first_tile = _running_sum((count + (height - 1)) // height, warp_totals + 128)
        for_each_pair(ids, take_row)
        with ptx.when_less(thread, experts):
            for done in ptx.loop(0, count, height):
                fields = first + thread, start + done, (count - done).minimum(height)
                for i, field in enumerate(fields):
                    store(tiles, first_tile + done // height + i * (most + 1), field)
        with ptx.when_less(thread ^ experts, 1):  # The tiles before those of no expert are all.
            store(tiles, thread - experts + most, first_tile)

    def body(ids: Ref, first_expert: Ref, *refs: Ref) -> None:
        warpgroup.await_inputs()
        ptx.inline(sort, ids, first_expert[0], *refs, writes=refs)

    tiles, sources, rows = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(s, jnp.int32) for s in ((3, most + 1), (pairs,), ids.shape)],
        scratch_types=[plgpu.SMEM((threads + 64,), jnp.int32)],
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=f"jmoe_{warpgroup.name}_dispatch",
        compiler_params=ptx.COMPILER_PARAMS,
    )(ids, first_expert[None])
    return tiles, sources, rows
