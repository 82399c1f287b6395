"""How weights are coded in a thread's registers, and how the thread decodes them.

A *block* is 64 columns of an expert by 128 of its inputs. Each of a warpgroup's 128 threads owns
two adjacent columns and a quarter of the inputs, which is 32 *pairs*: registers of two bfloat16
weights, ready to be the tensor cores' first operand. Pair `2 * j + c` is the thread's column `c`
at inputs `8 * j + 2 * (thread % 4)` and the one after.

The two 16-bit halves of a packed word are laid out alike, so every operation here decodes two
weights at once. The decoders use nothing but shifts, masks and `Arithmetic`: the very same code
emits GPU instructions, and runs on NumPy arrays for the interpreter and the tests.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import ml_dtypes
import numpy as np

BLOCK_COLUMNS = 64
BLOCK_DEPTH = 128
THREADS = 128
QUADS = 32  # The four threads of a quad own the same columns, so they share scales.
PAIRS = 32

BITS = {"bf16": 16, "f16": 16, "e4m3": 8, "e8m0": 8, "int8": 8, "e2m1": 4, "int4": 4, "int2": 2}

# Where each code of a half keeps its bits, lowest first. A small float decodes by moving its bits
# to the bottom of bfloat16's exponent and the top of its mantissa, which is exact, subnormals
# included, but for a power of two. The first code already lies there, and the others fill the gaps
# so as to need few shifts:
#
#   bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
#   bfloat16    s  e  e  e  e  e  e  e  e  m  m  m  m  m  m  m
#   e2m1        A  D  C  d  d  d  B  a  a  a  c  c  c  b  b  b     (capitals are signs)
#   e4m3        A  b  b  b  B  a  a  a  a  a  a  a  b  b  b  b
#   e8m0        b  a  a  a  a  a  a  a  a  b  b  b  b  b  b  b
_FLOAT_PLACES = {
    "e2m1": ((6, 7, 8, 15), (0, 1, 2, 9), (3, 4, 5, 13), (10, 11, 12, 14)),
    "e4m3": ((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)),
    "e8m0": ((7, 8, 9, 10, 11, 12, 13, 14), (0, 1, 2, 3, 4, 5, 6, 15)),
}
# log2 of the factor by which those moved bits are too small.
_FLOAT_DEFICIT = {"e2m1": 126, "e4m3": 120}
_INTEGER_DEFICIT = 7
# An e4m3 scale is lifted by this much, to make up for e2m1's deficit in the multiply that applies
# it. 448 * 2**118 is the most that bfloat16 holds.
_E4M3_SCALE_LIFT = 118

Word = Any  # 32 bits for each thread, with the operators &, |, << and >>.


class Arithmetic(Protocol):
    """Operations on both bfloat16 halves of a word. They keep subnormals, and round once."""

    def multiply(self, a: Word, b: Word | int) -> Word: ...

    def multiply_add(self, a: Word, b: Word | int, c: Word | int) -> Word: ...

    def repeat_half(self, a: Word, half: int) -> Word: ...

    def from_float16(self, a: Word) -> Word: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """What a block holds.

    Attributes:
        element: bf16, f16, e4m3, e2m1, or int8, int4 or int2 in offset binary.
        group: Inputs that share a scale and a zero point: 16, 32, 64 or 128.
        scale: bf16, f16, e8m0 or, for e2m1 elements, e4m3. None if the block holds no scales.
        zero_points: Whether the block holds a byte for each group and column.
    """

    element: str
    group: int = BLOCK_DEPTH
    scale: str | None = None
    zero_points: bool = False

    @property
    def sections(self) -> dict[str, tuple[str, int, int]]:
        """The parts of a block in order, each as (type, owners, words for each owner)."""
        groups = BLOCK_DEPTH // self.group
        parts = {
            "codes": (self.element, THREADS, PAIRS),
            "scales": (self.scale, QUADS, groups),
            "zero_points": ("int8" if self.zero_points else None, QUADS, groups),
        }
        return {
            name: (kind, owners, -(-pairs * BITS[kind] // 16))
            for name, (kind, owners, pairs) in parts.items()
            if kind
        }

    @property
    def block_words(self) -> int:
        return sum(owners * words for _, owners, words in self.sections.values())

    @property
    def thread_words(self) -> int:
        """How many of a block's words each thread reads."""
        return sum(words for _, _, words in self.sections.values())

    @property
    def gain(self) -> float:
        """What products of decoded weights must be multiplied by."""
        if self.element.startswith("int"):
            return 2.0**_INTEGER_DEFICIT
        return 2.0 ** (_FLOAT_DEFICIT["e2m1"] - _E4M3_SCALE_LIFT) if self.scale == "e4m3" else 1.0


def vector_width(words: int) -> int:
    """An owner's words lie in runs of this many, so that one wide load fetches a run."""
    return min(words, 4)


def places(kind: str) -> Sequence[Sequence[int]]:
    """For each code in the half of a word, the positions of its bits."""
    bits = BITS[kind]
    return _FLOAT_PLACES.get(kind) or [range(low, low + bits) for low in range(0, 16, bits)]


def move_bits(word: Word, sources: Sequence[int], targets: Sequence[int]) -> Word:
    """In both halves, bit `sources[i]` at `targets[i]`, and zeros elsewhere."""
    masks: dict[int, int] = {}
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] = masks.get(target - source, 0) | 0x10001 << target
    moved = (
        (word << by if by >= 0 else word >> -by) & np.uint32(mask) for by, mask in masks.items()
    )
    return functools.reduce(operator.or_, moved)


def _both(value: float) -> int:
    return int(np.array(value, ml_dtypes.bfloat16).view(np.uint16)) * 0x10001


def _field(words: Sequence[Word], kind: str, index: int) -> tuple[Word, int]:
    """Pair `index` as bfloat16 bits, and log2 of the factor by which they are too small.

    An integer is read as a subnormal. Its value is linear in all eight low bits, since the lowest
    exponent continues where subnormals end, so only the high byte needs a shift:

        0 0000000 q qqqqqqq  =  q * 2**-133
    """
    word_index, slot = divmod(index, 16 // BITS[kind])
    word, sources = words[word_index], places(kind)[slot]
    if BITS[kind] == 16:
        return word, 0
    if kind in _FLOAT_PLACES:
        return move_bits(word, sources, places(kind)[0]), _FLOAT_DEFICIT.get(kind, 0)
    return move_bits(word, sources, [bit % 8 for bit in sources]), 133 - sources[0] % 8


def decode(
    encoding: Encoding, words: Sequence[Word], pairs: range, arithmetic: Arithmetic
) -> list[Word]:
    """These pairs of a block from a thread's words: the weights, divided by `encoding.gain`.

    Codes and zero points are exact. The product with a scale is rounded to bfloat16, which is
    exact too for NVFP4 and MXFP4.
    """
    unread = iter(words)
    section = {
        name: [next(unread) for _ in range(count)]
        for name, (_, _, count) in encoding.sections.items()
    }

    @functools.cache
    def scales(group: int) -> Word:
        scale, deficit = _field(section["scales"], str(encoding.scale), group)
        if encoding.scale == "e4m3":
            half_way = _both(2.0 ** ((deficit + _E4M3_SCALE_LIFT) // 2))
            return arithmetic.multiply(arithmetic.multiply(scale, half_way), half_way)
        return arithmetic.from_float16(scale) if encoding.scale == "f16" else scale

    @functools.cache
    def negated_zero_points(group: int) -> Word:
        zero_point, deficit = _field(section["zero_points"], "int8", group)
        return arithmetic.multiply(zero_point, _both(-(2.0 ** (deficit - _INTEGER_DEFICIT))))

    def weights(pair: int) -> Word:
        group, column = pair // 2 * 8 // encoding.group, pair % 2
        value, deficit = _field(section["codes"], encoding.element, pair)
        if encoding.element.startswith("int"):
            offset = (
                arithmetic.repeat_half(negated_zero_points(group), column)
                if encoding.zero_points
                else _both(-(2.0 ** (BITS[encoding.element] - 1 - _INTEGER_DEFICIT)))
            )
            lift = _both(2.0 ** (deficit - _INTEGER_DEFICIT))
            value = arithmetic.multiply_add(value, lift, offset)
        elif encoding.element == "f16":
            value = arithmetic.from_float16(value)
        elif deficit and encoding.scale != "e4m3":
            value = arithmetic.multiply(value, _both(2.0**deficit))
        if encoding.scale is None:
            return value
        return arithmetic.multiply(value, arithmetic.repeat_half(scales(group), column))

    return [weights(pair) for pair in pairs]
