"""The three ways to walk over routed rows, and the choice among them.

In an exported program the number of tokens may be symbolic. Tiles then keep fixed sizes, as JAX
takes minutes to reason about sizes that are nested quotients. The program holds a form for each
range of tokens, under `lax.cond`, and XLA drops all but one when it compiles for an input.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jmoe._math import ceil_div, round_up
from jmoe.backends.protocol import Context, Target
from jmoe.backends.xla.matmul import Product, can_stream, expanded_product, streamed_product
from jmoe.backends.xla.walk import count_up_to, sort_pairs, walk_tiles
from jmoe.formats.packed import PackedWeights

# Up to this many rows an expert, streaming its codes once for each row beats expanding them.
# Floats cost more to stream than integers do.
DECODE_ROWS = {"integer": 10, "float": 6}
# Matrices with fewer weights take longer to compile well than to run badly.
SMALL_MATRIX = 2**16
# How many weights of a projection are held expanded: what fits a CPU's cache, or fills a GPU.
CPU_PANEL = 2**21
ACCELERATOR_PANEL = 2**24

#: The target of a program that is exported for several platforms, and has the forms of each.
ANY_PLATFORM = Target(name="any", platform="any", generic=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """Result row `t` is the sum over `j` of what group `ids[t, j]` makes of pair `t * k + j`.

    Attributes:
        ids: int32 `[T, k]`, in `[0, groups]`, where `groups` means none.
        apply: `(pairs [m], group, product)` to float32 `[m, width]`, each row on its own. It is
            also given pairs past the last, and its rows for those are dropped.
        projections: What `apply` multiplies by, in order.
    """

    ids: jax.Array
    groups: int
    apply: Callable[[jax.Array, jax.Array, Product], jax.Array]
    projections: tuple[PackedWeights, ...]

    @property
    def width(self) -> int:
        return self.projections[-1].n

    @property
    def mean_rows(self) -> int:
        return ceil_div(self.ids.size, self.groups)

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic_dim(self.ids.size)

    @property
    def matrix_size(self) -> int:
        return max(weights.k * weights.n for weights in self.projections)


Form = Callable[[Work, Context], jax.Array]


def choose_form(work: Work, context: Context) -> Form:
    """The form that computes `work` fastest. Each gives the same float32 `[T, width]`."""
    if context.target == ANY_PLATFORM:
        return _by_platform
    return _cpu_form(work) if context.target.platform == "cpu" else _accelerator_form(work)


def _by_platform(work: Work, context: Context) -> jax.Array:
    return lax.platform_dependent(
        cpu=lambda: _cpu_form(work)(work, context),
        default=lambda: _accelerator_form(work)(work, context),
    )


def _cpu_form(work: Work) -> Form:
    form: Form = prefill
    if work.is_symbolic:
        form = functools.partial(prefill, unit=128)
        for unit in (64, 32, 16, 8):
            form = _up_to(2 * unit, functools.partial(prefill, unit=unit), form, work)
    if not all(map(can_stream, work.projections)):
        return form
    kind = "integer" if all(w.format.is_integer for w in work.projections) else "float"
    return _up_to(DECODE_ROWS[kind], decode, form, work)


def _accelerator_form(work: Work) -> Form:
    if not work.is_symbolic:
        return batched
    form: Form = functools.partial(batched, height=512)
    for rows, height in ((256, 128), (64, 32), (16, 8), (1, 1)):
        form = _up_to(rows, functools.partial(batched, height=height), form, work)
    return form


def _up_to(mean_rows: int, few: Form, many: Form, work: Work) -> Form:
    """One form for up to so many rows an expert, and another for more."""
    if not work.is_symbolic:
        return few if work.mean_rows <= mean_rows else many
    return lambda work, context: lax.cond(
        jnp.asarray(work.ids.size) <= mean_rows * work.groups,
        lambda: few(work, context),
        lambda: many(work, context),
    )


def decode(work: Work, context: Context) -> jax.Array:
    """For few rows on a CPU: streams each pair's codes, about eight pairs in one fused loop."""
    steps, batch = _split(work.ids.shape[1] if work.is_symbolic else work.ids.size, 8)
    unroll = 32 if work.matrix_size >= SMALL_MATRIX else 1
    product = functools.partial(streamed_product, unroll=unroll)

    def one_pair(pair: jax.Array, group: jax.Array) -> jax.Array:
        return work.apply(pair[None], jnp.minimum(group, work.groups - 1), product)[0]

    def step(pairs: jax.Array, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        return groups < work.groups, jax.vmap(one_pair)(pairs, groups)

    if work.is_symbolic or steps > 1:
        return _sum_tiles(work, batch, step)
    done, rows = step(jnp.arange(batch, dtype=jnp.int32), work.ids.ravel())
    return jnp.where(done[:, None], rows, 0).reshape(*work.ids.shape, work.width).sum(axis=1)


def prefill(work: Work, context: Context, unit: int | None = None) -> jax.Array:
    """For many rows on a CPU: expands an expert for each tile of its rows.

    Each tile is computed at the lowest of four heights, multiples of `unit`, that holds its rows.
    """
    unit = unit or min(round_up(ceil_div(work.mean_rows, 2), 8), 128)
    tallest = 4 * unit if work.is_symbolic else min(4 * unit, round_up(work.ids.size, unit))
    heights = range(unit if work.matrix_size >= SMALL_MATRIX else tallest, tallest + 1, unit)
    product = functools.partial(
        expanded_product, dtype=_dot_dtype(context), panel_size=CPU_PANEL, on_cpu=True
    )

    def at_height(height: int, pairs: jax.Array, group: jax.Array) -> jax.Array:
        return jnp.pad(work.apply(pairs[:height], group, product), ((0, tallest - height), (0, 0)))

    def step(pairs: jax.Array, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        done = groups == groups[0]
        branches = [functools.partial(at_height, height) for height in heights]
        return done, lax.switch((done.sum() - 1) // unit, branches, pairs, groups[0])

    return _sum_tiles(work, tallest, step)


def _sum_tiles(
    work: Work, height: int, step: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
) -> jax.Array:
    """Adds up each token's rows. `step` takes the next `[height]` pairs and their groups.

    It returns a mask of the first few pairs, which it has done, and `[height, width]` rows.
    """
    tokens, top_k = work.ids.shape

    def add(y: jax.Array, pairs: jax.Array, groups: jax.Array) -> tuple[jax.Array, jax.Array]:
        done, rows = step(pairs, groups)
        owners = jnp.where(done, lax.div(pairs, np.int32(top_k)), tokens)
        return y.at[owners].add(rows, mode="drop"), done

    zeros = jnp.zeros((tokens, work.width), jnp.float32)
    return walk_tiles(work.ids, work.groups, height, add, zeros)


def batched(work: Work, context: Context, height: int | None = None) -> jax.Array:
    """For accelerators: batched dots over as many equal tiles as any routing could need.

    No trip count depends on the data, so the device never waits for the host, and no sum depends
    on the order of atomic additions.
    """
    total = work.ids.size
    height = height or (1 if work.mean_rows == 1 else min(round_up(work.mean_rows, 8), 512))
    # Only the last tile of a group is partly filled.
    spare = (work.groups if work.is_symbolic else min(work.groups, total)) * (height - 1)
    batch = min(max(ACCELERATOR_PANEL // work.matrix_size, 1), 8 if work.is_symbolic else 16)
    if work.is_symbolic:
        steps = (total + spare - 1) // (height * batch) + 1
    else:
        steps, batch = _split((total + spare) // height, batch)
    product = functools.partial(
        expanded_product, dtype=_dot_dtype(context), panel_size=ACCELERATOR_PANEL, on_cpu=False
    )
    pairs, groups = _tiles(work, steps * batch, height)
    apply = jax.vmap(lambda pairs, group: work.apply(pairs, group, product))
    batches = pairs.reshape(steps, batch, height), groups.reshape(steps, batch)
    rows = lax.map(lambda batch: apply(*batch), batches)
    places = jnp.arange(pairs.size, dtype=jnp.int32)
    place_of = jnp.full(total, pairs.size, jnp.int32).at[pairs.ravel()].set(places, mode="drop")
    rows = rows.reshape(pairs.size, work.width)
    return jnp.take(rows, place_of.reshape(work.ids.shape), axis=0, fill_value=0).sum(axis=1)


def _tiles(work: Work, count: int, height: int) -> tuple[jax.Array, jax.Array]:
    """Cuts each group's pairs into tiles: their pairs `[count, height]` and groups `[count]`.

    A place that no pair fills holds the number of pairs.
    """
    ids, order = sort_pairs(work.ids, work.groups)
    bounds = count_up_to(ids, jnp.arange(-1, work.groups, dtype=jnp.int32))
    tiles = lax.div(jnp.diff(bounds) + (height - 1), np.int32(height))
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    tile = jnp.arange(count, dtype=jnp.int32)
    groups = count_up_to(ends[:-1], tile)
    starts = (bounds[:-1] - (ends - tiles) * height)[groups] + tile * height
    ranks = starts[:, None] + jnp.arange(height, dtype=jnp.int32)[None]
    pairs = jnp.take(order, ranks, mode="clip")
    return jnp.where(ranks < bounds[1:][groups][:, None], pairs, work.ids.size), groups


def _dot_dtype(context: Context) -> np.dtype:
    """A quantized row's code times its float32 scale is no bfloat16, and would be rounded again."""
    return np.dtype(np.float32) if context.activations else context.dtype


def _split(total: int, most: int) -> tuple[int, int]:
    """The fewest equal parts of at most `most` that cover `total`, and their size."""
    parts = ceil_div(total, most)
    return parts, ceil_div(total, parts)
