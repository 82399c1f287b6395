"""Tile sizes, and the order of scaling. Thresholds come from the compiler's scheduled cycles."""

import dataclasses
import itertools
from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels.tpu.chips import LANES, SUBLANES, Chip, round_up
from pallas_kernels.tpu.layout import Encoding

# Activations and results move in slabs of this many rows: one register of bfloat16.
SLAB = 16
# The fixed cost of a grid step, as the weights that could be multiplied in that time.
_STEP_WEIGHTS = 1 << 18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """The work of one visit. K is always whole.

    Attributes:
        rows: Rising multiples of `SLAB`. A visit multiplies the first that covers its rows.
        columns: Of each matrix; a multiple of 128.
    """

    rows: tuple[int, ...]
    columns: int

    def __str__(self) -> str:
        return f"{'/'.join(map(str, self.rows))}x{self.columns}"


def vmem_limit(chip: Chip) -> int:
    return min(chip.vmem_bytes, 56 << 20)


def fits_at_all(encodings: Sequence[Encoding], chip: Chip) -> bool:
    """Whether any tile fits these matrices side by side."""
    return _fits(SLAB, LANES, encodings, chip)


def tile_candidates(m: int, groups: int, encodings: Sequence[Encoding], chip: Chip) -> list[Tiles]:
    """For `m` rows in at most `groups` groups: the best guess, then others to tune over."""
    # Most groups should need one visit, even when they start late in a slab. As many rows as the
    # matrix unit is deep already hide the decoding, so more would only waste work on the last tile.
    typical = m // groups
    wanted = SLAB if m <= SLAB or typical < 2 else typical * 3 // 2 + SLAB
    rows = min(pl.next_power_of_2(wanted), chip.mxu)
    while rows > SLAB and not _fits(rows, LANES, encodings, chip):
        rows //= 2

    def best(rows: int, count: int) -> list[Tiles]:
        # Routing is skewed, so long batches have many short groups and remainders too. They get
        # half a tile, unless decoding is so slow that it would take as long.
        heights = (rows // 2, rows) if rows >= chip.mxu and chip.narrow_types else (rows,)
        widths = [w for w in _widths(rows, encodings, chip) if _fits(rows, w, encodings, chip)]
        return [Tiles(rows=heights, columns=width) for width in widths[:count]]

    neighbours = (best(other, 1) for other in (rows // 2, rows * 2) if SLAB <= other <= 256)
    return [*best(rows, 3), *itertools.chain(*neighbours)]


def scales_after(encoding: Encoding, rows: int, chip: Chip) -> bool:
    """Whether to scale each group's product, and not the weights."""
    if encoding.groups == 1 or encoding.group % chip.mxu == 0:
        return True
    # A group of 128 half fills a wider matrix unit, which is free while loading weights is slower.
    costly_to_widen = encoding.element == "e4m3" and not chip.ocp_floats
    return encoding.group % LANES == 0 and rows <= (128 if costly_to_widen else 64)


def _widths(rows: int, encodings: Sequence[Encoding], chip: Chip) -> list[int]:
    """Tile widths, by the work that they give the busiest core: the last tile is computed whole."""
    depth, n = encodings[0].padded_k * len(encodings), encodings[0].padded_n
    # The compiler unrolls a tile, so its size sets the compile time. Only 256 rows need the largest
    # tiles, to keep their activations from being fetched faster than HBM can give them.
    most_weights = (8 if rows > 128 else 4 if chip.narrow_types else 2) << 20
    widest = min(max(most_weights // depth, chip.mxu), n)

    def work(columns: int) -> int:
        steps = pl.cdiv(pl.cdiv(n, columns), chip.cores)
        return steps * (round_up(columns, chip.mxu) * depth + _STEP_WEIGHTS)

    widths = range(LANES, widest + 1, LANES)
    # Two plain matrices are the halves of one array, and the second must start at a whole tile.
    halves = len(encodings) > 1 and encodings[0].plain
    usable = (columns for columns in widths if not (halves and n % columns))
    return sorted(usable, key=lambda columns: (work(columns), n % columns))


def _fits(rows: int, columns: int, encodings: Sequence[Encoding], chip: Chip) -> bool:
    """Whether the buffers, with room for what the compiler spills, fit in VMEM."""
    # In words for each column: two buffers of weights, then decoded scales and zero points. The v4
    # compiler also keeps each of those repeated over the sublanes.
    # A plain row of scales may take a whole register, in each buffer.
    copies = 2 * SUBLANES if encodings[0].plain else 1 if chip.narrow_types else 1 + SUBLANES
    weights = sum(
        2 * sum(e.word_rows(chip).values()) + copies * e.groups * (1 + e.zero_points)
        for e in encodings
    )
    results = rows * (2 + 2 * len(encodings))
    activations = 3 * rows * encodings[0].padded_k * 2
    return 4 * (weights + results) * columns + activations <= vmem_limit(chip) * 7 // 8
