"""Tile sizes, and the order of scaling. Thresholds come from the compiler's scheduled cycles."""

import dataclasses
from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels.tpu.chips import LANES, Chip, round_up
from pallas_kernels.tpu.layout import Encoding

# Activations and results move in slabs of this many rows: one register of bfloat16.
SLAB = 16
# The compiler unrolls a whole tile, so its weights bound the code size and the compile time.
_DECODE_WEIGHTS, _PREFILL_WEIGHTS = 4 << 20, 8 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """The work of one visit. K is always whole.

    Attributes:
        rows: Rising multiples of `SLAB`. A visit multiplies the first that covers its rows.
        columns: Of each matrix; a multiple of 128.
    """

    rows: tuple[int, ...]
    columns: int


def vmem_limit(chip: Chip) -> int:
    return min(chip.vmem_bytes, 56 << 20)


def fits_at_all(encodings: Sequence[Encoding], chip: Chip) -> bool:
    return _fits(Tiles(rows=(SLAB,), columns=LANES), encodings, chip)


def _fits(tiles: Tiles, encodings: Sequence[Encoding], chip: Chip) -> bool:
    """Whether the buffers, with room for what the compiler spills, fit in VMEM."""
    rows, k = tiles.rows[-1], encodings[0].padded_k
    # In words for each column: two buffers of weights, then decoded scales and zero points.
    weights = sum(2 * sum(e.word_rows(chip).values()) + 2 * e.groups for e in encodings)
    results = rows * (2 + 2 * len(encodings))
    activations = 3 * rows * k * 2
    return 4 * (weights + results) * tiles.columns + activations <= vmem_limit(chip) * 7 // 8


def choose_tiles(m: int, groups: int, encodings: Sequence[Encoding], chip: Chip) -> Tiles:
    """For `m` rows in at most `groups` groups, times these matrices side by side."""
    # Most groups should need one visit, even when they start late in a slab. As many rows as the
    # matrix unit is deep already hide the decoding, so more would only waste work on the last tile.
    typical = m // groups
    wanted = SLAB if m <= SLAB or typical < 2 else typical * 3 // 2 + SLAB
    rows = min(pl.next_power_of_2(wanted), chip.mxu)
    while rows >= SLAB:
        # Real routing is skewed: long batches have many short groups and remainders too.
        sizes = (2 * SLAB, rows) if rows >= 128 else (rows,)
        for columns in _widths(encodings, chip, _PREFILL_WEIGHTS if rows > 64 else _DECODE_WEIGHTS):
            if _fits(tiles := Tiles(rows=sizes, columns=columns), encodings, chip):
                return tiles
        rows //= 2
    raise ValueError(f"no tile of {encodings[0].k} inputs fits in VMEM")


def _widths(encodings: Sequence[Encoding], chip: Chip, most_weights: int) -> list[int]:
    """Tile widths, best first: the fewest even tiles that give every core the same number."""
    k, n = encodings[0].padded_k, encodings[0].padded_n
    widest = max(most_weights // (k * len(encodings)), chip.mxu)
    counts = range(chip.cores, n // LANES + chip.cores + 1, chip.cores)
    widths = {min(round_up(pl.cdiv(n, count), chip.mxu), n) for count in counts} | {LANES}
    return sorted((width for width in widths if width <= widest), reverse=True)


def scales_after(encoding: Encoding, rows: int, chip: Chip) -> bool:
    """Whether to scale each group's product, and not the weights."""
    if encoding.groups == 1 or encoding.group % chip.mxu == 0:
        return True
    # A group of 128 half fills a wider matrix unit, which is free while loading weights is slower.
    costly_to_widen = encoding.element == "e4m3" and not chip.ocp_floats
    return encoding.group % LANES == 0 and rows <= (128 if costly_to_widen else 64)
