"""`jmoe.ragged_dot` beside `jax.lax.ragged_dot`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from layer_support import Mirror, assert_close, normal

import jmoe

pytestmark = pytest.mark.unoptimized

X, W, SIZES = normal(0, 9, 32), normal(1, 3, 32, 8), np.int32([2, 0, 5])


@pytest.fixture(scope="module")
def quantized():
    return jmoe.quantize(W, "int8", method="nearest")


def assert_same(actual, expected, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (np.asarray(a).astype(np.complex128) for a in (actual, expected))
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.every_jax
def test_it_has_the_parameters_of_lax():
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(f).parameters.values()]
        for f in (jmoe.ragged_dot, lax.ragged_dot)
    )
    assert ours[: len(theirs)] == theirs


def test_a_reduction_order_reaches_lax_and_is_refused_for_quantized_weights(monkeypatch):
    x, w, seen = np.ones((2, 32), np.float32), np.ones((1, 32, 4), np.float32), {}
    monkeypatch.setattr(lax, "ragged_dot", lambda x, w, *_, **rest: seen.update(rest) or x @ w[0])
    jmoe.ragged_dot(x, w, [2], reduction_order=["order"])
    assert seen == {"reduction_order": ["order"]}
    with pytest.raises(ValueError, match="for quantized weights it should be None"):
        jmoe.ragged_dot(x, jmoe.quantize(w, "bf16"), [2], reduction_order=["order"])


@pytest.mark.parametrize(
    ("left", "right", "preferred"),
    [
        ("float32", "float32", None),
        ("float16", "float16", "float32"),
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("int8", "int8", "int32"),
        ("int32", "int32", None),
        ("complex64", "complex64", None),
    ],
)
def test_arrays_of_any_type_give_what_lax_gives(left, right, preferred):
    arguments = (9 * X).astype(left), (9 * W).astype(right), SIZES, None, preferred
    assert_same(jmoe.ragged_dot(*arguments), lax.ragged_dot(*arguments))


def test_float64_is_kept():
    with jax.enable_x64():
        x, w = np.float64(X) / 3, np.float64(W) / 3
        assert_same(jmoe.ragged_dot(x, w, SIZES), lax.ragged_dot(x, w, SIZES), 1e-14)


@pytest.mark.parametrize(
    ("x", "w"), [(X[:0], W), (X[:, :0], W[:, :0]), (X, W[..., :0]), (X[..., None], W[..., None])]
)
def test_empty_and_further_axes(x, w):
    assert_same(jmoe.ragged_dot(x, w, SIZES), lax.ragged_dot(x, w, SIZES))


def test_floats_on_a_cpu_are_not_multiplied_by_every_matrix():
    assert "ragged_dot" not in str(jax.make_jaxpr(jmoe.ragged_dot)(X, W, SIZES))


@pytest.mark.every_jax
def test_arrays_have_the_derivatives_and_the_vmap_of_lax():
    def results(dot):
        def loss(x, w):
            return jnp.sin(dot(x, w, SIZES)).sum()

        return (
            jax.grad(loss, (0, 1))(X, W),
            jax.jvp(lambda x: dot(x, W, SIZES), (X,), (X[::-1],)),
            jax.grad(lambda w: jax.grad(loss)(X, w).sum())(W),
            jax.vmap(dot)(
                jnp.stack([X, -X]), jnp.stack([W, W[::-1]]), np.stack([SIZES, SIZES[::-1]])
            ),
        )

    ours, theirs = jax.jit(lambda: (results(jmoe.ragged_dot), results(lax.ragged_dot)))()
    jax.tree.map(lambda a, b: assert_same(a, b, 1e-4), ours, theirs)


@pytest.mark.parametrize("kind", ["float32", "int32", "quantized"])
def test_a_group_offset_skips_groups_and_leaves_their_rows_zero(kind, quantized):
    x, w = (9 * X, jmoe.dequantize(quantized))
    x, w = (x, w) if kind == "quantized" else (x.astype(kind), (9 * w).astype(kind))
    rhs, sizes = quantized if kind == "quantized" else w, np.int32([2, 1, 0, 3, 2])
    padded = jnp.pad(w, [(1, 1), (0, 0), (0, 0)])
    expected = lax.ragged_dot(x, padded, sizes)
    assert_same(jax.jit(jmoe.ragged_dot)(x, rhs, sizes, group_offset=np.int32([1])), expected)
    if kind != "int32":
        dx = jax.jit(jax.grad(lambda x: jmoe.ragged_dot(x, rhs, sizes, group_offset=1).sum()))(x)
        assert_same(dx, jax.grad(lambda x: lax.ragged_dot(x, padded, sizes).sum())(x))


def test_quantized_weights_take_integer_rows(quantized):
    x = (9 * X).astype(np.int8)
    expected = lax.ragged_dot(x.astype(np.float32), jmoe.dequantize(quantized), SIZES)
    assert_same(jmoe.ragged_dot(x, quantized, SIZES), expected)
    with pytest.raises(ValueError, match="preferred_element_type is int32; for quantized"):
        jmoe.ragged_dot(x, quantized, SIZES, preferred_element_type=jnp.int32)


class Listener(Mirror):
    def grouped_matmul(self, x, weights, groups, out_dtype, context):
        self.dtype = context.dtype
        return super().grouped_matmul(x, weights, groups, out_dtype, context)


@pytest.mark.parametrize(
    ("target", "rows", "precision", "arithmetic"),
    [
        ("cpu", "float32", None, "float32"),
        ("cpu", "bfloat16", None, "bfloat16"),
        ("cpu", "bfloat16", lax.Precision.HIGHEST, "float32"),
        ("h100", "float32", None, "bfloat16"),
        ("h100", "float32", ("default", "high"), "float32"),
        ("h100", "float32", lax.DotAlgorithmPreset.F32_F32_F32, "float32"),
    ],
)
def test_precision_means_what_it_does_on_the_device(quantized, target, rows, precision, arithmetic):
    backend = Listener(platforms=("*",))
    w = jax.eval_shape(lambda: quantized.prepare(backend=backend, target=target, interpret=True))
    y = jax.eval_shape(lambda x, w: jmoe.ragged_dot(x, w, SIZES, precision), X.astype(rows), w)
    assert (backend.dtype, y.dtype) == (arithmetic, rows)


@pytest.mark.parametrize("kind", ["array", "quantized"])
def test_out_sharding(kind, quantized):
    w = jmoe.dequantize(quantized)
    expected = lax.ragged_dot(X[:8], w, SIZES)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X[:8], jax.P() if kind == "array" else jax.P("rows"))  # As lax needs.
        y = jmoe.ragged_dot(
            x, w if kind == "array" else quantized, SIZES, out_sharding=jax.P("rows")
        )
    assert y.sharding.spec[0] == "rows"
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"group_sizes": [1, 2, 3, 1]}, r"group_sizes has shape \[4\].*groups=3"),
        ({"group_sizes": [1.0, 2, 3]}, "group_sizes has dtype float32"),
        ({"lhs": X[:, :5]}, r"lhs has shape \[9, 5\].*inputs=32"),
        ({"rhs": W[0]}, r"rhs has shape \[32, 8\]"),
        ({"group_offset": np.int32([1])}, "group_offset is 1; .* from 0 to 0"),
        ({"group_offset": np.int32([0, 0])}, r"group_offset has shape \[2\]"),
        ({"precision": "best"}, "(?i)precision"),
    ],
)
def test_bad_arguments_are_named(changes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jmoe.ragged_dot(**{"lhs": X, "rhs": W, "group_sizes": SIZES} | changes)
