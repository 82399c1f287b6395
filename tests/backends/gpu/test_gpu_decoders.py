"""The decoders, the block layout and the tile lists, each against plain NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels.gpu import layout, schedule, tiling
from pallas_kernels.gpu.encoding import BITS, Encoding

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")

TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def values(kind, bits):
    if kind.startswith("int"):
        return bits.astype(np.float64)
    return bits.astype(f"u{max(BITS[kind] // 8, 1)}").view(TYPES[kind]).astype(np.float64)


def decoded(encoding, **fields):
    """Fields of `[128, N]` weights, through the packer and the threads' decoder."""
    from pallas_kernels.gpu.interpreted import decode_half

    fields = {name: field.astype(np.uint16) for name, field in fields.items()}
    [blocks] = np.asarray(jax.jit(layout.pack_blocks, static_argnums=0)(encoding, fields))
    halves = [[decode_half(encoding, half, block).T for block in blocks] for half in range(2)]
    return np.block(halves).astype(np.float64) * encoding.gain


def every_code(kind, columns):
    """Each code at each position of a word."""
    return (np.arange(128)[:, None] * 37 + np.arange(columns)) % 2 ** BITS[kind]


@pytest.mark.parametrize("kind", ["e2m1", "e4m3", "int2", "int4", "int8"])
def test_every_code_decodes_exactly(kind):
    codes = every_code(kind, 256)
    expected = values(kind, codes) - (2 ** (BITS[kind] - 1) if kind.startswith("int") else 0)
    finite = np.isfinite(expected)
    found = decoded(Encoding(element=kind), codes=codes)
    np.testing.assert_array_equal(found[finite], expected[finite])


@pytest.mark.parametrize("kind", ["int2", "int4", "int8"])
def test_every_code_less_every_zero_point_is_exact(kind):
    column = np.arange(512)
    codes = (np.arange(128)[:, None] + 128 * (column // 256)) % 2 ** BITS[kind]
    zero_points = column[None] % 2 ** BITS[kind]
    found = decoded(Encoding(element=kind, zero_points=True), codes=codes, zero_points=zero_points)
    np.testing.assert_array_equal(found, codes - zero_points)


@pytest.mark.parametrize(("scale", "group"), [("e4m3", 16), ("e8m0", 32)])
def test_every_fp4_code_times_every_scale_is_exact(scale, group):
    codes = every_code("e2m1", 256)
    scales = (np.arange(128 // group)[:, None] + np.arange(256)) % 256
    if scale == "e8m0":  # At either end, a product leaves bfloat16's normal range.
        scales = scales.clip(2, 252)
    expected = values("e2m1", codes) * values(scale, scales).repeat(group, axis=0)
    finite = np.isfinite(expected)
    found = decoded(Encoding(element="e2m1", group=group, scale=scale), codes=codes, scales=scales)
    np.testing.assert_array_equal(found[finite], expected[finite])


def test_every_float16_is_rounded_once():
    codes = np.arange(2**16).reshape(128, -1)
    expected = values("f16", codes).astype(ml_dtypes.bfloat16).astype(np.float64)
    np.testing.assert_array_equal(decoded(Encoding(element="f16"), codes=codes), expected)


def rows_of(tiles):
    tiles = np.asarray(tiles)
    return [
        (e, row)
        for e, start, count in tiles.T[: tiles[0, -1]]
        for row in range(start, start + count)
    ]


@given(st.lists(st.integers(0, 20), min_size=6, max_size=6), st.integers(0, 7))
def test_tiles_cover_each_group_once(sizes, skipped):
    bounds = np.cumsum([skipped, *sizes], dtype=np.int32)
    tiles = schedule.group_tiles(jnp.asarray(bounds), jnp.int32(3), rows=127, height=8)
    assert rows_of(tiles) == [(3 + g, row) for g in range(6) for row in range(*bounds[g : g + 2])]
    assert tiles[0, -1] == sum(-(-size // 8) for size in sizes)
    assert tiles[2, :-1].max() <= 8


def check_dispatch(ids, experts, tiles, sources, rows):
    rows, sources = np.asarray(rows), np.asarray(sources)
    np.testing.assert_array_equal(np.sort(rows, axis=None), np.arange(ids.size))
    np.testing.assert_array_equal(sources[rows], np.indices(ids.shape)[0])
    pairs = zip(ids.ravel(), rows.ravel(), strict=True)
    assert sorted(rows_of(tiles)) == sorted((3 + e, row) for e, row in pairs if e < experts)


@pytest.mark.parametrize(
    "dispatch", [schedule.dispatch_in_place, partial(schedule.dispatch, height=8)]
)
def test_each_pair_gets_a_row_in_a_tile_of_its_expert(dispatch):
    ids = np.random.default_rng(0).integers(0, 6, (30, 3), dtype=np.int32)
    check_dispatch(ids, 5, *dispatch(jnp.asarray(ids), jnp.int32(3), experts=5))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="inline code runs only on a GPU")
@pytest.mark.parametrize(("tokens", "experts"), [(2, 1), (30, 5), (64, 128), (9001, 1023)])
def test_the_dispatch_kernel_on_a_gpu(tokens, experts):
    from pallas_kernels.gpu.dispatch import dispatch
    from pallas_kernels.gpu.mma import Mma

    ids = np.random.default_rng(0).integers(0, experts + 1, (tokens, 3), dtype=np.int32)
    run = jax.jit(partial(dispatch, experts=experts, height=8, warpgroup=Mma()))
    check_dispatch(ids, experts, *run(ids, jnp.int32(3)))


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (13, 1)])
@pytest.mark.parametrize("width", [1, 3, 45])
@pytest.mark.parametrize("rows_per_group", [0.1, 10, 1000])
def test_the_largest_blocks_fit_every_chip(capability, width, rows_per_group):
    chip, encodings = tiling.chip_for(capability), (Encoding(element="bf16"),) * 2
    matmul = tiling.Matmul(encodings=encodings, depth=9, width=width, groups=8)
    for heights in tiling.height_candidates(chip, [matmul], rows_per_group, 128):
        for choice in tiling.tiling_candidates(chip, matmul, heights):
            stage = choice.blocks * 2 * 64 * 128 * 2 + choice.rows * 256
            resident = choice.thread_blocks // chip.multiprocessors
            assert resident * (choice.stages * stage + 2048) <= chip.shared_bytes
            assert choice.blocks <= width
