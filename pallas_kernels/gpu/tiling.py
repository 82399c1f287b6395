"""How the grouped matmul's work is cut, and which cut suits a problem."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.gpu.encoding import BLOCK_DEPTH, Encoding

_MOST_STAGES = 8


@dataclasses.dataclass(frozen=True)
class Chip:
    """A GPU's multiprocessors, and the shared memory of each."""

    multiprocessors: int
    shared_bytes: int


# T4, A100, A10, L40, H100, B200 and RTX PRO 6000.
_CHIPS = {
    (7, 5): Chip(40, 64 * 1024),
    (8, 0): Chip(108, 164 * 1024),
    (8, 6): Chip(72, 100 * 1024),
    (8, 9): Chip(142, 100 * 1024),
    (9, 0): Chip(132, 228 * 1024),
    (10, 0): Chip(148, 228 * 1024),
    (12, 0): Chip(188, 100 * 1024),
}


def chip_for(compute_capability: tuple[int, int]) -> Chip:
    """The usual data-centre chip of an architecture; a modest one for any other."""
    return _CHIPS.get(compute_capability, _CHIPS[8, 6])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """One way to run the kernel.

    Attributes:
        heights: Rising multiples of 8. A tile is multiplied at the least that holds its rows.
        consumers: Warpgroups that multiply.
        fragments: Blocks of 64 columns that each consumer takes from each operand.
        stages: Slots in the ring; at least 2.
        thread_blocks: The most to launch.
    """

    heights: tuple[int, ...]
    consumers: int
    fragments: int
    stages: int
    thread_blocks: int

    @property
    def rows(self) -> int:
        """The most rows in a tile."""
        return self.heights[-1]

    @property
    def blocks(self) -> int:
        """Blocks of 64 columns in an item."""
        return self.consumers * self.fragments


@dataclasses.dataclass(frozen=True)
class Plan:
    """A `Tiling` for any chip: `resident` thread blocks share each multiprocessor."""

    heights: tuple[int, ...]
    consumers: int
    fragments: int
    resident: int

    def fit(self, chip: Chip, encodings: Sequence[Encoding], row_bytes: int = 256) -> Tiling:
        """This plan with the deepest ring that `chip` has room for."""
        blocks = self.consumers * self.fragments
        stage = 4 * blocks * sum(e.block_words for e in encodings)
        stage += self.heights[-1] * row_bytes
        # The driver keeps 1 KiB for each thread block, and every buffer is aligned to as much.
        room = chip.shared_bytes // self.resident - 1024 * (3 + len(encodings))
        return Tiling(
            heights=self.heights,
            consumers=self.consumers,
            fragments=self.fragments,
            stages=min(room // stage, _MOST_STAGES),
            thread_blocks=chip.multiprocessors * self.resident,
        )


def choose_heights(rows: int, groups: int) -> tuple[int, ...]:
    mean = rows / groups
    if mean <= 4:
        return (16,)
    if mean <= 16:
        return (16, 32)
    if mean <= 48:
        return (32, 64)
    return (32, 64, 96, 128)


def choose(chip, encodings, heights, width, row_bytes) -> Tiling:
    n = len(encodings)
    if heights[-1] >= 64:
        plans = [Plan(heights, 2, 2 // n, 1)]
    else:
        plans = [Plan(heights, 1, 2 // n, 2)]
    plans += [Plan(heights, 1, 1, 1)]
    for p in plans:
        t = p.fit(chip, encodings, row_bytes)
        if t.blocks <= width and t.stages >= 2:
            return t
