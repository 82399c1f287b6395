"""The names of weight formats and of activation formats."""

import jax
import numpy as np
import pytest
from layer_support import XLA, Mirror, assert_close, normal

import jmoe
from jmoe.formats import activation_formats, spec
from jmoe.formats.spec import parse_format


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        ("bfloat16", "bf16"),
        ("Float16", "f16"),
        ("fp16", "f16"),
        ("float32", "f32"),
        ("fp32", "f32"),
        ("int4-g64-float16", "int4-g64-f16"),
        ("mxfp8-perm", "fp8-g32-e8m0-perm"),
    ],
)
def test_other_spellings_give_the_canonical_name(name, canonical):
    assert str(parse_format(name)) == canonical


def test_a_scale_type_that_is_spelled_out_still_fixes_the_type():
    codes, scales = np.zeros((1, 32, 1), np.int8), np.ones((1, 1, 1), np.float32)
    assert jmoe.QuantizedWeights.from_arrays(codes, scales, "int4-bfloat16").format == "int4"
    assert jmoe.QuantizedWeights.from_arrays(codes, scales, "int4").format == "int4-f32"


def test_a_new_family_renames_no_format(monkeypatch):
    families = spec.FAMILIES
    monkeypatch.setattr(spec, "FAMILIES", {"first": spec.MXFP8, **families, "last": spec.MXFP8})
    assert [str(format) for format in families.values()] == list(families)


@pytest.mark.unoptimized
def test_a_new_activation_format_is_one_row(monkeypatch):
    row = activation_formats.ActivationFormat(element="e2m1", block=2, tolerance=0.5)
    monkeypatch.setitem(activation_formats.ACTIVATION_FORMATS, "tiny", row)
    backend = Mirror(features=XLA.features | {"tiny activations"}, layout="portable-v1")
    backend.pack = backend.unpack = XLA.pack
    x, rounded = np.float32([[6, 2.2, -0.7, 12]]), np.float32([[6, 2, -1, 12]])
    w = normal(0, 1, 4, 3)

    def multiply(x):
        return jmoe.grouped_matmul(x, w, [1], backend=backend, activation_format="tiny")

    assert_close(jax.jit(multiply)(x), rounded @ w[0])
