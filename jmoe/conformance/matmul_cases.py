"""Cases for `grouped_matmul`.

Most use one shape with different data, so that a format costs one compilation. K and N are
multiples of no usual tile, and end in a partial block of the formats with blocks of 64 or 128.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.conformance import reference
from jmoe.conformance.case import Scope, case, compare, require
from jmoe.conformance.samples import Sample, finite_codes
from jmoe.conformance.trial import Trial

SHAPE = E, K, N = 4, 288, 136
ROWS = 24  # Few for each expert, as in decoding.
PREFILL_ROWS = 272
ONE, MAIN, ALL = Scope


def check(
    trial: Trial,
    sizes: list[int],
    *,
    sample: Sample | None = None,
    x: np.ndarray | None = None,
    offset: int = 0,
) -> float:
    """Compares one grouped matmul with the reference; what is not given is random."""
    weights = (sample or trial.sample(SHAPE)).packed()
    x = trial.tokens(ROWS, weights.k) if x is None else x
    y = trial.matmul(x, weights, sizes, offset=offset)
    return trial.compare(y, reference.grouped_matmul(x, weights, sizes, offset))


@case("formats", small=ALL)
def pack_and_unpack(trial: Trial) -> None:
    packed = _every_code(trial).packed()
    restored = trial.prepare(packed).portable().packed.arrays
    require(restored.keys() == packed.arrays.keys(), f"unpack returned {sorted(restored)}")
    for name, array in packed.arrays.items():
        got = np.asarray(restored[name])
        same = (got.shape, got.dtype, got.tobytes()) == (array.shape, array.dtype, array.tobytes())
        require(same, f"{name} did not come back bit for bit")


def _every_code(trial: Trial) -> Sample:
    """Random codes, with every scale code, or float scales of many sizes and both signs."""
    sample, rng = trial.sample(SHAPE), trial.rng
    kind, shape = trial.format.scale, sample.scales.shape
    if kind is None:
        sample.codes = sample.codes * 2.0 ** rng.integers(-20, 14, SHAPE)
    elif kind == "e4m3":
        sample.scales = np.resize(reference.VALUES[kind][finite_codes(kind)], shape)
    elif kind == "e8m0":  # All but those whose products would leave the range of float32.
        sample.scales = np.resize(2.0 ** rng.permutation(np.arange(-100, 101)), shape)
    else:
        sample.scales *= rng.choice([-1, 1], shape) * 2.0 ** rng.integers(-8, 8, shape)
    return sample


def _check_each_weight(trial: Trial, sample: Sample, rows: int) -> float:
    """Reads single weights with one-hot rows, since a sum would hide a small wrong one."""
    weights = sample.packed()
    inputs = np.linspace(0, K - 1, rows).astype(int)
    got = trial.matmul(np.eye(K, dtype=trial.dtype)[inputs], weights, [0, rows, 0, 0])
    expected = reference.matrix(weights, 1)[inputs]
    size = np.abs(expected)
    if trial.format.is_integer:  # An integer may be off by a small part of a step, even zero.
        size = np.maximum(size, np.abs(reference.scales(weights, 1))[inputs])
    errors = np.abs(got - expected) / np.maximum(size, np.finfo(np.float32).tiny)
    row, n = np.unravel_index(np.argmax(errors), errors.shape)  # NaN counts as the largest.
    require(
        errors[row, n] <= trial.tolerance,
        f"weight [1, {inputs[row]}, {n}] is {got[row, n]:.7g}, not {expected[row, n]:.7g}",
    )
    return float(errors[row, n])


@case("formats", small=ALL)
def every_code(trial: Trial) -> float:
    return _check_each_weight(trial, _every_code(trial), ROWS)


@case("formats", medium=MAIN)
def every_code_in_prefill(trial: Trial) -> float:
    return _check_each_weight(trial, _every_code(trial), PREFILL_ROWS)


@case("formats", small=ALL, applies=lambda trial: trial.format.zero_points)
def extreme_zero_points(trial: Trial) -> float:
    """The lowest code less the highest zero point, and the reverse, need a wider type."""
    sample = trial.sample(SHAPE)
    ends = finite_codes(trial.format.element)[[0, -1]]
    sample.codes = trial.rng.choice(ends, SHAPE)
    sample.extras["zero_points"] = trial.rng.choice(ends, sample.scales.shape)
    return _check_each_weight(trial, sample, ROWS)


@case("formats", small=ALL)
def negative_tiny_huge_and_zero_scales(trial: Trial) -> float:
    """One expert for each, judged apart."""
    sample = trial.sample(SHAPE)
    tiny, huge = {"f16": (2e-7, 6e4), "e4m3": (2**-9, 448)}.get(
        trial.format.scale or trial.format.element, (1e-23, 1e20)
    )
    sample.scales[0] *= -1
    sample.scales[1] *= tiny / sample.scales[1].max()
    sample.scales[2] *= huge / sample.scales[2].max()
    sample.scales[3] = 0
    if trial.format.expert_scale:
        sample.extras["expert_scales"][1] = 1e-23
    if not trial.format.is_quantized:
        sample.codes = np.clip(sample.codes, -1, 1)
    if trial.format.scale == "e8m0":  # It has no zero, and these codes are +0.
        sample.codes[3] = 0
    weights, x, sizes = sample.packed(), trial.tokens(ROWS, K), [ROWS // E] * E
    got = np.split(trial.matmul(x, weights, sizes), E)
    expected = np.split(reference.grouped_matmul(x, weights, sizes), E)
    errors = []
    for name, *pair in zip(["negative", "tiny", "huge", "zero"], got, expected, strict=True):
        try:
            errors.append(trial.compare(*pair))
        except AssertionError as fault:
            raise AssertionError(f"with {name} scales, {fault}") from None
    return max(errors)


@case("formats", small=MAIN, medium=ALL)
def prefill(trial: Trial) -> float:
    return check(trial, [139, 0, 1, 129], x=trial.tokens(PREFILL_ROWS, K))


@case("formats", small=ALL, applies=lambda trial: trial.format.scale == "e4m3")
def scales_are_applied_before_narrowing(trial: Trial) -> float:
    """32 x 6 x 448 overflows float16; times the expert's scale it is 86.016."""
    sample = trial.sample((1, 32, N))
    sample.codes[:], sample.scales[:], sample.extras["expert_scales"][:] = 7, 448, 1e-3
    y = trial.matmul(np.ones((1, 32), np.float16), sample.packed(), [1], out_dtype=jnp.float16)
    return compare(y, np.full((1, N), 86.016), max(trial.tolerance, 1e-3))


def _groups_case(name: str, sizes: list[int], offset: int = 0) -> None:
    def run(trial: Trial) -> float:
        return check(trial, sizes, offset=offset)

    run.__name__ = name
    case("groups", small=ONE, medium=ALL if len(sizes) == E else None)(run)


_groups_case("ragged", [1, 9, 3, 11])
_groups_case("empty_groups", [8, 0, 16, 0])
_groups_case("all_rows_in_the_last_group", [0, 0, 0, ROWS])
_groups_case("no_rows_in_any_group", [0, 0, 0, 0])
_groups_case("sizes_beyond_the_rows", [9, 2**31 - 1, 2**31 - 1, 5])
_groups_case("negative_sizes", [-5, 7, -(2**31), 9])
_groups_case("first_groups_of_more", [2, 0, 5, 3, 6, 1, 7])
_groups_case("middle_groups_of_more", [2, 3, 5, 0, 6, 1, 7], offset=2)
_groups_case("last_groups_of_more", [9, 3, 5, 0, 0, 6, 1], offset=3)
_groups_case("offset_beyond_the_groups", [9, 3, 5, 0, 0, 6, 1], offset=5)


@case("groups", small=ONE, medium=ALL)
def nan_in_rows_and_experts_that_are_not_used(trial: Trial) -> float:
    """Rows past the last group come out zero, whatever they held."""
    sample, x = trial.sample(SHAPE), trial.tokens(ROWS, K)
    sample.poison(0)
    sample.poison(2)
    x[15:] = np.nan
    return check(trial, [0, 9, 0, 6], sample=sample, x=x)


@case("groups", small=ONE, medium=ALL)
def nan_in_one_row(trial: Trial) -> float:
    x = trial.tokens(ROWS, K)
    x[10, 0], x[11, -1], x[3] = np.nan, np.nan, 0
    return check(trial, [11, 13, 0, 0], x=x)


@case("groups", small=ONE, medium=MAIN)
def ragged_prefill(trial: Trial) -> float:
    """Groups start and end inside row tiles, next to NaN."""
    sample, x = trial.sample(SHAPE), trial.tokens(PREFILL_ROWS, K)
    sample.poison(2)
    x[[6, 263]] = np.nan
    return check(trial, [7, 250, 0, 6], sample=sample, x=x)


def _shape_case(name: str, shape: tuple[int, int, int], sizes: list[int], **scopes: Any) -> None:
    def run(trial: Trial) -> float:
        return check(trial, sizes, sample=trial.sample(shape), x=trial.tokens(sum(sizes), shape[1]))

    run.__name__ = name
    case("shapes", **scopes)(run)


_shape_case("no_rows", SHAPE, [0, 0, 0, 0], small=ONE)
_shape_case("one_row_and_one_block", (1, 32, 128), [1], small=ONE)
_shape_case("odd_sizes", (3, 37, 51), [3, 0, 4], small=ONE, medium=MAIN)
_shape_case("k_of_96", (2, 96, 64), [5, 12], small=ONE)
_shape_case("k_of_544", (2, 544, 64), [5, 12], small=ONE)
_shape_case("whole_tiles", (2, 256, 256), [128, 128], small=ONE)
_shape_case("many_small_groups", (67, 64, 128), [0, 1, 0, 0, 2, 17] * 11 + [1], medium=ONE)


@case("shapes", small=ONE)
def float32_in_and_bfloat16_out(trial: Trial) -> float:
    weights, x = trial.sample(SHAPE).packed(), trial.tokens(ROWS, K, np.float32)
    y = trial.matmul(x, weights, [0, 17, 7, 0], out_dtype=jnp.bfloat16)
    return compare(y, reference.grouped_matmul(x, weights, [0, 17, 7, 0]), 1e-2)


@case("large", large=MAIN)
def deep_decode(trial: Trial) -> float:
    sample = trial.sample((8, 4224, 640))
    return check(trial, [1, 0, 3, 0, 0, 9, 2, 1], sample=sample, x=trial.tokens(16, 4224))


@case("large", large=MAIN)
def deep_prefill(trial: Trial) -> float:
    sample, sizes = trial.sample((8, 2880, 1088)), [700, 0, 1, 513, 256, 127, 1900, 300]
    return check(trial, sizes, sample=sample, x=trial.tokens(4000, 2880))


@case("large", large=ONE)
def experts_beyond_two_gigabytes(trial: Trial) -> float:
    """The experts in use lie where a 32-bit offset cannot reach, behind others that are zero."""
    packed = trial.sample((2, 4096, 4096)).packed()
    ahead = 2**32 // packed.arrays["codes"].nbytes + 1
    weights = jax.tree.map(
        lambda array: jnp.pad(array, [(ahead, 0)] + [(0, 0)] * (array.ndim - 1)),
        trial.prepare(packed),
    )
    x = trial.tokens(16, packed.k)
    y = trial.multiply(x, weights, [0] * ahead + [7, 9])
    return trial.compare(y, reference.grouped_matmul(x, packed, [7, 9]))
