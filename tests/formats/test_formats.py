"""The format record, the portable layout, and decoding."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jmoe.checkpoints.matrix import pack_rows, unpack_rows
from jmoe.formats.arrays import from_arrays
from jmoe.formats.dequantize import dequantize
from jmoe.formats.elements import MINIFLOATS, decode_scales, encode_scales
from jmoe.formats.packed import pack_fields, portable_nbytes, portable_shapes, unpack_fields
from jmoe.formats.random import random_weights
from jmoe.formats.spec import parse_format

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
FINITE_E4M3 = np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8)


def full(value, dtype=None, shape=(1, 1, 1)):
    return np.full(shape, value, dtype)


def same_bits(actual, expected):
    actual = np.asarray(actual)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        ("INT4-g32-bf16", "int4"),
        ("int8-channel", "int8"),
        ("fp8-b128x128-f32", "fp8"),
        ("int4-perm-f16-asym-g64", "int4-g64-asym-f16-perm"),
        ("fp8-e8m0-b32x1", "fp8-g32-e8m0"),
    ],
)
def test_a_canonical_name_spells_what_is_not_the_default(name, canonical):
    assert str(parse_format(name)) == canonical
    assert parse_format(canonical) == parse_format(name)


@pytest.mark.parametrize(
    "name",
    ["int3", "int4-g0", "nvfp4-g32", "fp8-asym", "int4-e8m0", "bf16-perm", "int4-g8-g16", ""],
)
def test_bad_names_are_refused(name):
    with pytest.raises(ValueError, match=f"format is '{name}'"):
        parse_format(name)


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", 4.5), ("mxfp4", 4.25), ("int2", 2.5)])
def test_weights_stay_packed(format, bits):
    expert_scale = 4 * (format == "nvfp4")
    expected = 128 * (2048 * 768 * bits / 8 + expert_scale)
    assert portable_nbytes(parse_format(format), (128, 2048, 768)) == expected


@pytest.mark.every_jax
@settings(max_examples=15)
@given(
    bits=st.sampled_from([2, 4, 8]), k=st.integers(1, 40), n=st.integers(1, 3), seed=st.integers(0)
)
def test_packing_follows_the_documented_layout_and_is_undone(bits, k, n, seed):
    fields = np.random.default_rng(seed).integers(0, 2**bits, (k, n), np.uint8)
    expected = np.zeros((-(-k * bits // 32), n), np.uint32)
    for row in range(k):
        expected[row * bits // 32] |= fields[row].astype(np.uint32) << (row * bits % 32)

    @jax.jit
    def there_and_back(fields):
        words = pack_fields(fields, bits)
        return words, unpack_fields(words, bits, k)

    words, back = there_and_back(fields)
    same_bits(words, expected)
    same_bits(back, fields)
    np.testing.assert_array_equal(pack_rows(fields.T, bits), expected.T)
    np.testing.assert_array_equal(unpack_rows(expected.T, bits, k), fields.T)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("element", "values", "dtype"),
    [("e2m1", E2M1, ml_dtypes.float4_e2m1fn), ("e4m3", E4M3, ml_dtypes.float8_e4m3fn)],
)
def test_every_float_code_decodes_and_every_value_rounds_to_the_nearest(element, values, dtype):
    codes = np.flatnonzero(np.isfinite(values)).astype(np.uint8)
    same_bits(jax.jit(MINIFLOATS[element].decode)(codes), values[codes])

    grid = np.unique(values[codes])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([values[codes], ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    too_large = np.float32([465, -465, 1e30])  # A plain cast to e4m3 makes these NaN.
    x = np.concatenate([x, too_large])
    expected = np.clip(x, grid[0], grid[-1]).astype(dtype).view(np.uint8)
    same_bits(jax.jit(MINIFLOATS[element].encode)(x), expected)


def test_every_power_of_two_scale():
    format, codes = parse_format("mxfp4"), np.arange(255, dtype=np.uint8)
    values = np.ldexp(np.float32(1), codes.astype(np.int32) - 127)
    same_bits(decode_scales(jnp.asarray(codes), format), values)
    same_bits(encode_scales(jnp.asarray(values[1:]), format), codes[1:])
    same_bits(encode_scales(jnp.asarray(np.nextafter(values[1:-1], np.inf)), format), codes[2:])

    # The smallest scale is a float32 subnormal, but twice it is not.
    codes = codes[:-1]
    weights = from_arrays(full(2.0, shape=(1, 1, 254)), codes[None, None], "mxfp4")
    same_bits(dequantize(weights)[0, 0], values[1:])


@pytest.mark.every_jax
def test_every_e4m3_scale_with_every_e2m1_code():
    codes = np.broadcast_to(np.arange(16, dtype=np.uint8)[:, None], (2, 16, 254))
    scales = np.broadcast_to(FINITE_E4M3, (2, 1, 254))
    weights = from_arrays(codes, scales, "nvfp4", expert_scales=[1.0, 2.0])
    expected = np.outer(E2M1, E4M3[FINITE_E4M3])
    same_bits(dequantize(weights), np.stack([expected, 2 * expected]))


def test_scales_are_applied_before_narrowing():
    weights = from_arrays(full(6.0), full(448.0), "nvfp4", expert_scales=[1e-3])
    assert dequantize(weights, jnp.float16) == np.float16(2.688)
    weights = from_arrays(full(448.0), full(2.0**-24, np.float16), "fp8")
    assert dequantize(weights, jnp.float16) == np.float16(448 * 2.0**-24)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("block", ["g1", "channel", "tensor"])
def test_zero_points_are_subtracted_after_widening(block, dtype):
    for family, code, zero, kind in [("int4", 0, 8, np.uint8), ("int8", -128, 127, np.int8)]:
        format = f"{family}-{block}-asym"
        weights = from_arrays(full(code, kind), full(1.0), format, zero_points=full(zero, kind))
        assert float(dequantize(weights, dtype)[0, 0, 0]) == code - zero


@pytest.mark.every_jax
@settings(max_examples=20)
@given(
    family=st.sampled_from(["int2", "int4", "int8", "fp8"]),
    block=st.sampled_from(["g4", "g32", "b8x3", "channel", "tensor"]),
    zero_points=st.sampled_from([None, "signed", "unsigned"]),
    permuted=st.booleans(),
    scale_type=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
    dtype=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 7)),
)
def test_any_arrays_come_back_exactly(
    family, block, zero_points, permuted, scale_type, dtype, shape
):
    rng = np.random.default_rng(shape)
    zero_points = zero_points if family != "fp8" else None
    name = "-".join([family, block, *["asym"] * bool(zero_points), *["perm"] * permuted])
    format, (experts, k, n) = parse_format(name), shape
    blocks = (experts, *format.scale_shape(k, n))
    low = 0 if zero_points == "unsigned" else -(2 ** (format.bits - 1))
    codes, zeros = (rng.integers(low, low + 2**format.bits, size) for size in (shape, blocks))
    if family == "fp8":
        codes = E4M3[rng.choice(FINITE_E4M3, shape)]
    scales = rng.normal(size=blocks).astype(scale_type)  # Negative ones too.
    order = np.stack([rng.permutation(k) if permuted else np.arange(k) for _ in range(experts)])

    def spread(array):
        block_k, block_n = format.block_shape(k, n)
        return array.repeat(block_k, 1).repeat(block_n, 2)[:, :k, :n].astype(np.float32)

    stored = codes.astype(np.float32) - (spread(zeros) if zero_points else 0)
    expected = np.empty(shape, dtype)
    expected[np.arange(experts)[:, None], order] = stored * spread(scales)
    weights = from_arrays(
        codes,
        scales,
        name,
        zero_points=zeros if zero_points else None,
        permutation=order if permuted else None,
    )
    assert weights.arrays["scales"].dtype == scale_type
    assert jax.eval_shape(lambda: weights.arrays) == portable_shapes(weights.format, shape)
    same_bits(dequantize(weights, dtype), expected)


@pytest.mark.parametrize(
    ("given", "dtype", "result"),
    [
        ("int4", np.float32, "int4-f32"),
        ("int4", np.float64, "int4-f32"),
        ("int4-g64", np.float16, "int4-g64-f16"),
        ("int4-bf16", np.float32, "int4"),
        ("fp8", ml_dtypes.float8_e8m0fnu, "fp8-e8m0"),
        ("fp8-e8m0", np.float32, "fp8-e8m0"),
        ("mxfp4", ml_dtypes.bfloat16, "mxfp4"),
    ],
)
def test_scales_keep_their_type_unless_the_format_fixes_one(given, dtype, result):
    weights = from_arrays(full(3 if "int" in given else 3.0), full(0.25).astype(dtype), given)
    assert str(weights.format) == result
    assert dequantize(weights) == 0.75


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn])
def test_float_codes_may_be_values_of_any_type(dtype):
    weights = from_arrays(E2M1.astype(dtype).reshape(1, 16, 1), full(127, np.uint8), "mxfp4")
    assert weights.arrays["codes"].ravel().tolist() == [0x76543210, 0xFEDCBA98]


@pytest.mark.parametrize("codes", [[0, 15], [-8, 7]])
def test_traced_arrays_pack_as_concrete_ones_do(codes):
    def pack(codes, scales, zeros):
        return from_arrays(codes, scales, "int4-asym", zero_points=zeros).arrays

    arrays = np.int8(codes).reshape(1, 2, 1), full(0.5, np.float32), full(3, np.int8)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(pack)(*arrays), pack(*arrays))
    constants = jax.device_put(arrays)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(lambda: pack(*constants))(), pack(*arrays))


@pytest.mark.parametrize(
    ("codes", "scales", "format", "more", "message"),
    [
        (8, 1.0, "int4", {}, "codes of expert 1 should hold integers from -8 to 7"),
        (2**32, 1.0, "int8", {}, "from -128 to 127"),
        (15, 1.0, "int4-asym", {"zero_points": full(-1, shape=(2, 1, 1))}, "both signed or both"),
        (
            1,
            1.0,
            "int4-asym",
            {"zero_points": full(16, shape=(2, 1, 1))},
            "zero_points of expert 0",
        ),
        (1.0, 1.0, "int4", {}, "codes has dtype float64"),
        (1, 1.0, "fp8", {}, "codes has dtype int64"),
        (5.0, 1.0, "mxfp4", {}, r"expert 1 .* float4_e2m1fn holds exactly.*found 5"),
        (np.uint8(16), 1.0, "mxfp4", {}, "bit patterns"),
        (465.0, 1.0, "fp8", {}, "holds exactly"),
        (np.nan, 1.0, "fp8", {}, "NaN"),
        (np.uint8(0xFF), 1.0, "fp8", {}, "NaN"),
        (1, np.nan, "int4", {}, "scales of expert 1 should hold no NaN"),
        (1, 1e300, "int4", {}, "scales of expert 1"),
        (1, 0.1, "int4-f16", {}, "float16 holds exactly"),
        (1.0, 3.0, "mxfp4", {}, "e8m0fnu holds exactly"),
        (1.0, np.uint8(255), "mxfp4", {}, "NaN"),
        (1.0, 1.0, "nvfp4", {"expert_scales": [1, np.inf]}, "expert_scales of expert 1"),
        (1.0, 1.0, "nvfp4", {}, "expert_scales is missing"),
        (1, 1.0, "int4-asym", {}, "zero_points is missing"),
        (1, 1.0, "int4", {"zero_points": full(0, shape=(2, 1, 1))}, "int4-f32 does not use it"),
        (1.0, 1.0, "fp8", {"expert_scales": [1.0, 1.0]}, "fp8 does not use it"),
        (1, 1.0, "int4", {"permutation": [[0], [0]]}, "does not use it"),
        (1.0, 1.0, "bf16", {}, "scales was given"),
        (1, 1.0, "int4-perm", {"permutation": [[0], [1]]}, "permutation of expert 1"),
        (1, 1.0, "int4-perm", {"permutation": [0, 0]}, r"has shape \(2,\).*should be \(2, 1\)"),
    ],
)
def test_bad_arrays_are_refused(codes, scales, format, more, message):
    def second_expert(value):
        return np.array([1, value], np.asarray(value).dtype).reshape(2, 1, 1)

    with pytest.raises(ValueError, match=message):
        from_arrays(second_expert(codes), second_expert(scales), format, **more)


def test_only_three_types_can_be_asked_for():
    with pytest.raises(ValueError, match="dtype is int8"):
        dequantize(from_arrays(full(1), full(1.0), "int4"), jnp.int8)


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4", "int2-asym-f16-perm"])
def test_random_weights_are_valid_and_of_unit_gain(format):
    shape, format = (3, 203, 260), parse_format(format)
    weights = random_weights(jax.random.key(0), format, shape)
    assert jax.eval_shape(lambda: weights.arrays) == portable_shapes(format, shape)
    values = np.asarray(dequantize(weights))
    assert 0.7 < values.std() * 203**0.5 < 1.4
    assert abs(np.corrcoef(values[0].ravel(), values[1].ravel())[0, 1]) < 0.05
    if format.is_quantized:
        words = np.asarray(weights.arrays["codes"][0]).T
        fields = unpack_rows(words, format.bits, 1000)
        valid = FINITE_E4M3 if format.element == "e4m3" else np.arange(2**format.bits)
        np.testing.assert_array_equal(np.unique(fields), valid)
        assert not fields[:, 203:].any()
