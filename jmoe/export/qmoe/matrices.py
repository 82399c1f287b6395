"""Integer weights as the operator lays them out, to and from the portable layout.

Both hold offset-binary codes along K, lowest bits first. So a row of the operator's bytes is a
column of portable words, and no code is unpacked on the way.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jmoe.formats.packed import PackedWeights
from jmoe.formats.spec import FLOAT_DTYPES, Format


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matrices:
    """A stack of matrices of `k` inputs, with a row for each output.

    Attributes:
        block: Inputs that share a scale; None for all of them.
        codes: uint8 `[E, N, k * bits / 8]`.
        scales: `[E, N, blocks]`.
        zero_points: uint8 `[E, N, blocks]`, one in each byte.
        bias: `[E, N]`.
    """

    bits: int
    k: int
    block: int | None
    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    bias: np.ndarray | None = None

    @classmethod
    def of(cls, weights: PackedWeights, block: int | None) -> "Matrices":
        """Portable weights, with their scales repeated for blocks of `block` inputs."""
        format, k, n = weights.format, weights.k, weights.n
        block_k, block_n = format.block_shape(k, n)
        arrays = {name: np.asarray(array).swapaxes(1, 2) for name, array in weights.arrays.items()}

        def spread(blocks: np.ndarray) -> np.ndarray:
            return blocks[:, np.arange(n) // block_n][..., np.arange(0, k, block or k) // block_k]

        words = np.ascontiguousarray(arrays["codes"], "<u4")
        return cls(
            bits=format.bits,
            k=k,
            block=block,
            codes=words.view(np.uint8)[..., : k * format.bits // 8],
            scales=spread(arrays["scales"]),
            zero_points=spread(arrays["zero_points"]) if format.zero_points else None,
        )

    def portable(self, format: Format | None = None) -> PackedWeights:
        """In `format`, if it holds these very values; else with the blocks and types they have."""
        if format is not None and format.is_integer and format.bits == self.bits:
            weights = self._in_format(format)
            again = Matrices.of(weights, self.block)
            aligned = format.block_shape(self.k, 1)[0] % (self.block or self.k) == 0
            if (
                aligned
                and np.array_equal(again.scales.astype(np.float32), self.scales.astype(np.float32))
                and np.array_equal(again.all_zero_points(), self.all_zero_points())
            ):
                return weights
        (scale,) = (name for name, dtype in FLOAT_DTYPES.items() if dtype == self.scales.dtype)
        own = Format(
            element=f"int{self.bits}",
            block_k=self.block,
            block_n=1,
            scale=scale,
            zero_points=self.zero_points is not None,
        )
        return self._in_format(own)

    def _in_format(self, format: Format) -> PackedWeights:
        """Each block of `format` takes the scale and zero point of its first weight."""
        n = self.codes.shape[1]
        block_k, block_n = format.block_shape(self.k, n)
        firsts = np.s_[:, ::block_n, np.arange(0, self.k, block_k) // (self.block or self.k)]
        padded = np.pad(self.codes, [(0, 0), (0, 0), (0, -self.codes.shape[2] % 4)])
        arrays = {
            "codes": np.ascontiguousarray(padded).view("<u4"),
            "scales": self.scales[firsts].astype(FLOAT_DTYPES[str(format.scale)]),
        }
        if format.zero_points:
            arrays["zero_points"] = self.all_zero_points()[firsts]
        portable = {name: jnp.asarray(array.swapaxes(1, 2)) for name, array in arrays.items()}
        return PackedWeights(portable, format, self.k, n)

    def all_zero_points(self) -> np.ndarray:
        """The zero points, or the operator's default for each block."""
        if self.zero_points is None:
            return np.full(self.scales.shape, 2 ** (self.bits - 1), np.uint8)
        return self.zero_points

    def rows(self, which: slice) -> "Matrices":
        return _map(lambda array: array[:, which], self)

    def interleaved(self, other: "Matrices") -> "Matrices":
        """Rows of this stack and of the other in turn."""
        pair = [self, other]
        if any(one.zero_points is not None for one in pair):
            pair = [dataclasses.replace(one, zero_points=one.all_zero_points()) for one in pair]
        return _map(
            lambda *two: np.stack(two, 2).reshape(len(two[0]), -1, *two[0].shape[2:]), *pair
        )


def _map(function: Callable[..., np.ndarray], *stacks: Matrices) -> Matrices:
    """`function` of the stacks' codes, of their scales, and of whichever other arrays they have."""
    first = stacks[0]

    def mapped(name: str) -> np.ndarray:
        return function(*(getattr(stack, name) for stack in stacks))

    return dataclasses.replace(
        first,
        codes=mapped("codes"),
        scales=mapped("scales"),
        zero_points=None if first.zero_points is None else mapped("zero_points"),
        bias=None if first.bias is None else mapped("bias"),
    )


def pack_bytes(fields: np.ndarray, bits: int) -> np.ndarray:
    """uint8 fields to bytes along the last axis, lowest bits first, padded with zeros."""
    per_byte = 8 // bits
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % per_byte)])
    shifted = (fields[..., j::per_byte] << j * bits for j in range(per_byte))
    return functools.reduce(np.bitwise_or, shifted)


def unpack_bytes(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields that `pack_bytes` was given."""
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return fields.reshape(*packed.shape[:-1], -1)[..., :count]
