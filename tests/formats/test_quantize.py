"""Quantizing: its error, the edges of float32, tracing and memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.formats.dequantize import dequantize
from jmoe.formats.packed import portable_shapes
from jmoe.formats.quantize import quantize

# No block size divides either side. Every test uses this matrix shape, to share programs.
WEIGHTS = np.random.default_rng(0).standard_normal((2, 254, 136), np.float32)


def error(weights, format, method="search"):
    values = np.asarray(dequantize(quantize(weights, format, method=method)), np.float64)
    return np.linalg.norm(values - weights) / np.linalg.norm(weights.astype(np.float64))


@pytest.mark.parametrize(
    ("format", "nearest", "search"),
    [
        pytest.param("nvfp4", 0.096, 0.082, marks=pytest.mark.every_jax),
        pytest.param("int4", 0.092, 0.0825, marks=pytest.mark.every_jax),
        ("mxfp4", 0.117, 0.113),
        ("int4-asym-f16-perm", 0.081, 0.079),
        ("int2-channel", 0.78, 0.39),
    ],
)
def test_the_search_beats_the_nearest_scale(format, nearest, search):
    assert error(WEIGHTS, format) < search < error(WEIGHTS, format, "nearest") < nearest


@pytest.mark.parametrize(
    ("format", "most"),
    [("fp8", 0.027), ("fp8-tensor-e8m0", 0.027), ("int8", 0.007), ("f16", 2.5e-4)],
)
def test_the_error_of_wide_formats(format, most):
    assert 0.7 * most < error(WEIGHTS, format) < most


def test_only_the_search_for_int4_without_zero_points_gives_negative_scales():
    def signs(format, method="search"):
        return set(
            np.sign(np.float32(quantize(WEIGHTS, format, method=method).arrays["scales"])).flat
        )

    assert signs("int4") == {-1, 1}
    assert signs("int4", "nearest") == signs("int4-asym-f16-perm") == signs("int8") == {1}


def test_the_search_makes_no_block_worse():
    def block_errors(method):
        miss = np.asarray(dequantize(quantize(WEIGHTS, "int4", method=method))) - WEIGHTS
        return np.square(miss[:, :224]).reshape(2, -1, 32, 136).sum(2)

    assert (block_errors("search") <= block_errors("nearest") * 1.0001).all()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_the_error_is_the_same_at_any_magnitude(format):
    usual = error(WEIGHTS, format)
    for factor in (2.0**-76, 2.0**120):  # Squares of either are no float32.
        assert error(WEIGHTS * factor, format) == pytest.approx(usual, rel=1e-4)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8", "int4-asym-f16-perm"])
def test_zero_blocks_and_experts_stay_zero(format):
    weights = np.concatenate([WEIGHTS, WEIGHTS[:1] * np.float32(1e-42)])
    weights[0], weights[1, :128] = 0, 0
    values = np.asarray(dequantize(quantize(weights, format)))
    assert np.isfinite(values).all()
    assert not values[0].any() and not values[1, :128].any() and values[1, 128:].any()
    assert np.abs(values[2]).max() < 1e-37


def test_nvfp4_is_recovered_from_its_own_values():
    values = dequantize(quantize(WEIGHTS, "nvfp4", method="nearest"))
    np.testing.assert_allclose(dequantize(quantize(values, "nvfp4")), values, rtol=1e-6)


def test_an_expert_scale_survives_being_stored_as_its_reciprocal():
    weights = WEIGHTS[:1] * np.linspace(1, 2, 40, dtype=np.float32)[:, None, None]
    scales = np.asarray(quantize(weights, "nvfp4").arrays["expert_scales"])
    np.testing.assert_array_equal(1 / (1 / scales), scales)


@pytest.mark.parametrize(
    ("format", "value", "cause"),
    [
        ("int4", np.nan, "NaN or infinity"),
        ("nvfp4", -np.inf, "NaN or infinity"),
        ("f16", np.nan, "NaN or infinity"),
        ("f16", 1e5, "too large for f16"),
        ("int4-asym-f16-perm", 1e7, "too large"),
    ],
)
@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_bad_values_are_refused_naming_the_expert(kind, format, value, cause):
    weights = WEIGHTS.copy()
    weights[1, 200, 7] = value
    with pytest.raises(ValueError, match=f"expert 1 .*{cause}"):
        quantize(kind(weights), format)


@pytest.mark.parametrize(
    ("weights", "method", "message"),
    [
        (WEIGHTS[0], "search", r"weights has shape \(254, 136\)"),
        (WEIGHTS[:0], "search", "no empty axis"),
        (WEIGHTS.astype(np.int8), "search", "weights has dtype int8"),
        (WEIGHTS, "best", "method is 'best'"),
    ],
)
def test_bad_arguments_are_refused(weights, method, message):
    with pytest.raises(ValueError, match=message):
        quantize(weights, "int4", method=method)


@pytest.mark.every_jax
def test_tracing_and_64_bit_mode_change_nothing():
    format = "int4-asym-f16-perm"
    expected = quantize(WEIGHTS, format)
    assert jax.eval_shape(lambda: expected.arrays) == portable_shapes(
        expected.format, WEIGHTS.shape
    )
    with jax.enable_x64():
        traced = jax.jit(lambda w: quantize(w, format))(WEIGHTS.astype(np.float64))
        assert dequantize(traced).dtype == np.float32
    for name, array in expected.arrays.items():
        np.testing.assert_array_equal(traced.arrays[name], array, strict=True)


def test_scratch_is_that_of_one_expert():
    stack = jax.ShapeDtypeStruct((128, 2048, 768), jnp.bfloat16)
    program = jax.jit(lambda w: quantize(w, "nvfp4")).lower(stack).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * 2048 * 768 * 4
