"""The xla backend's bit tricks, over every code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmoe.backends.xla import portable
from jmoe.conformance.reference import VALUES
from jmoe.formats.spec import parse_format

pytestmark = pytest.mark.every_jax


@pytest.mark.parametrize(
    "name", ["fp8", "nvfp4", "int2", "int4", "int8", "int2-asym", "int4-asym", "int8-asym"]
)
def test_every_code_decodes_exactly_at_every_position_and_zero_point(name):
    format = parse_format(name)
    table, per_word = VALUES[format.element], 32 // format.bits
    # Position j of column c holds code c + j, so that each code has different neighbours.
    codes = (np.arange(per_word)[:, None] + np.arange(len(table))) % len(table)
    words = (codes << format.bits * np.arange(per_word)[:, None]).sum(axis=0).astype(np.uint32)
    expected, zero = table[codes][:, None], None
    if format.zero_points:
        expected = expected - table[:, None]
        zero = np.arange(len(table), dtype=np.float32)[None, :, None]

    @jax.jit
    def decode_each_way(words, zero):
        positions = jnp.arange(per_word, dtype=jnp.uint32)[:, None, None]
        gain = portable.GAINS.get(format.element, 1)
        one_by_one = [portable.decode_for_cpu(words, j, format, zero) for j in range(per_word)]
        return (
            portable.decode(words, positions, format, zero),
            portable.decode_for_cpu(words, positions, format, zero) * gain,
            jnp.concatenate(one_by_one) * gain,
        )

    valid = ~np.isnan(expected)
    for values in decode_each_way(words[None, None], zero):
        np.testing.assert_array_equal(np.asarray(values)[valid], expected[valid])


@jax.jit
def narrow(x):
    return portable.truncate_to_bfloat16(x * portable.HALF_A_PLACE_UP).astype(jnp.float32)


def test_raising_and_truncating_keeps_every_bfloat16():
    bits = np.arange(2**16, dtype=np.uint32)
    subnormal = (bits & 0x7F80 == 0) & (bits & 0x7F != 0)
    values = (bits[~subnormal] << 16).view(np.float32)
    np.testing.assert_array_equal(narrow(values), values)


def test_raising_and_truncating_keeps_a_nan_of_all_ones():
    assert np.isnan(narrow(np.uint32([0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32))).all()


def test_raising_and_truncating_rounds_without_bias():
    values = np.linspace(1, 2, 2**16, endpoint=False, dtype=np.float32)
    places = (np.asarray(narrow(values)) - values) * 2**7
    assert np.abs(places).max() < 0.71
    assert abs(places.mean()) < 0.04
