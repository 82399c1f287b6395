"""Portable weights for the cases, made in NumPy so that making them compiles nothing."""

import dataclasses
from typing import Any

import numpy as np

from jmoe._math import ceil_div
from jmoe.conformance.reference import VALUES
from jmoe.formats.packed import PackedWeights
from jmoe.formats.spec import FLOAT_DTYPES, Format


def finite_codes(kind: str) -> np.ndarray:
    return np.flatnonzero(np.isfinite(VALUES[kind])).astype(np.uint8)


def _encode_scales(values: np.ndarray, kind: str) -> np.ndarray:
    """Floats to nearby stored scales. e8m0 has neither a sign nor a zero."""
    if kind in FLOAT_DTYPES:
        return values.astype(FLOAT_DTYPES[kind])
    magnitudes = VALUES[kind][:127] if kind == "e4m3" else VALUES[kind][:255]
    codes = np.minimum(np.searchsorted(magnitudes, np.abs(values)), len(magnitudes) - 1)
    if kind == "e4m3":
        codes += 128 * np.signbit(values)
    return np.where(np.isnan(values), 255, codes).astype(np.uint8)


@dataclasses.dataclass
class Sample:
    """Weights that a case can edit before they are packed.

    Attributes:
        codes: `[E, K, N]` unsigned fields, or the weights themselves if not quantized.
        scales: One float a block. If not quantized, `[E, 1, 1]`, and multiplied in when packing.
        extras: The zero points, expert scales and permutation, as stored.
    """

    format: Format
    codes: np.ndarray
    scales: np.ndarray
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def poison(self, expert: int) -> None:
        """Makes every weight of one expert NaN."""
        self.scales[expert] = np.nan
        if self.format.expert_scale:
            self.extras["expert_scales"][expert] = np.nan

    def packed(self) -> PackedWeights:
        experts, k, n = self.codes.shape
        arrays: dict[str, Any] = dict(self.extras)
        if self.format.is_quantized:
            per_word = 32 // self.format.bits
            words = np.zeros((experts, ceil_div(k, per_word), n), np.uint32)
            for field in range(per_word):
                rows = self.codes[:, field::per_word].astype(np.uint32)
                words[:, : rows.shape[1]] |= rows << (field * self.format.bits)
            arrays.update(codes=words, scales=_encode_scales(self.scales, str(self.format.scale)))
        else:
            arrays["codes"] = (self.codes * self.scales).astype(FLOAT_DTYPES[self.format.element])
        return PackedWeights(arrays, self.format, k, n)


def random_sample(rng: np.random.Generator, format: Format, shape: tuple[int, int, int]) -> Sample:
    """Weights of rms about `K ** -0.5`, with a different scale for each block and expert."""
    experts, k, n = shape
    if not format.is_quantized:
        weights = rng.standard_normal(shape, np.float32)
        return Sample(format, weights, np.full((experts, 1, 1), k**-0.5, np.float32))
    finite = finite_codes(format.element)
    codes = finite[rng.integers(len(finite), size=shape, dtype=np.uint8)]
    unit = (k * np.mean(VALUES[format.element][finite] ** 2)) ** -0.5
    blocks = (experts, *format.scale_shape(k, n))
    sample = Sample(format, codes, rng.uniform(0.4, 1.4, blocks))
    if format.expert_scale:
        sample.extras["expert_scales"] = (unit * rng.uniform(0.5, 1.5, experts)).astype(np.float32)
    else:
        sample.scales *= unit
    if format.zero_points:
        sample.extras["zero_points"] = rng.choice(finite, blocks)
    if format.permuted:
        orders = [rng.permutation(k) for _ in range(experts)]
        sample.extras["permutation"] = np.stack(orders).astype(np.int32)
    return sample
