"""Gradients and quantizing: straight through `fake_quantize`, and an error through `quantize`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.lax import stop_gradient
from layer_support import H, Mirror, assert_close, make_layer, normal

import jmoe

pytestmark = pytest.mark.unoptimized

X, W, DY, SIZES = normal(0, 5, 32), normal(1, 2, 32, 8), normal(2, 5, 8), np.int32([2, 3])
STRAIGHT = np.stack([X[:2].T @ DY[:2], X[2:].T @ DY[2:]])
MIRROR = Mirror()


def loss(w, x=X):
    return (jmoe.grouped_matmul(x, w, SIZES) * DY).sum()


def refused():
    return pytest.raises(TypeError, match=r"jmoe\.fake_quantize")


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_it_has_the_quantized_values_and_the_gradient_of_the_floats(format):
    expected = jmoe.dequantize(jmoe.quantize(W, format))
    np.testing.assert_array_equal(jmoe.fake_quantize(W, format), expected)
    value, dw = jax.jit(jax.value_and_grad(lambda w: loss(jmoe.fake_quantize(w, format))))(W)
    assert_close(value, loss(expected))
    assert_close(dw, STRAIGHT)


def test_it_keeps_the_type_takes_the_method_and_checks_the_weights():
    w = W.astype(jnp.bfloat16)
    rounded = jmoe.fake_quantize(w, "int4", method="nearest")
    assert rounded.dtype == w.dtype
    expected = jmoe.dequantize(jmoe.quantize(w, "int4", method="nearest"), w.dtype)
    np.testing.assert_array_equal(rounded, expected)
    with pytest.raises(ValueError, match="expert 0 hold NaN"):
        jmoe.fake_quantize(W * np.nan, "int4")


USES = {
    "multiplied": loss,
    "prepared": lambda q: loss(q.prepare(backend=MIRROR, interpret=True)),
    "dequantized": lambda q: jmoe.dequantize(q).sum(),
}


@pytest.mark.every_jax
@pytest.mark.parametrize(  # mxfp4 has no float array.
    ("format", "use"), [("int8", "multiplied"), *(("mxfp4", use) for use in USES)]
)
def test_a_gradient_through_quantize_raises(format, use):
    def function(w):
        return USES[use](jmoe.quantize(w, format, method="nearest"))

    for transformed in (function, jax.jit(function), jax.checkpoint(function)):
        with refused():
            jax.eval_shape(jax.grad(transformed), W)
    with refused():
        jax.eval_shape(jax.grad(lambda ws: jax.vmap(function)(ws).sum()), W[None])


def test_it_raises_eagerly_across_jit_and_through_a_layer():
    with refused():
        jax.grad(lambda w: jmoe.dequantize(jmoe.quantize(w, "int8")).sum())(W)
    with refused():
        jax.eval_shape(jax.grad(lambda w: jax.jit(loss)(jmoe.quantize(w, "int8"))), W)
    through = nnx.grad(lambda layer: layer.quantize("int8", backend="xla")(normal(0, 3, H)).sum())
    with refused():
        jax.eval_shape(through, make_layer())


def test_a_layer_raises_for_weights_that_have_no_float_array():
    def through(layer, x):
        return layer.quantize("mxfp4", method="nearest", backend="xla")(x).sum()

    layer, x = make_layer(), normal(0, 3, H)
    with refused():
        jax.eval_shape(nnx.grad(through), layer, x)
    assert jax.eval_shape(nnx.grad(through, argnums=1), layer, x).shape == x.shape


@pytest.mark.every_jax
@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_what_needs_no_gradient_through_quantize_works(format):
    def quantize(w):
        return jmoe.quantize(w, format, method="nearest")

    def idiom(w):
        return w + stop_gradient(jmoe.dequantize(quantize(w)) - w)

    def stopped(w, x):
        unused = jmoe.dequantize(quantize(w)).sum()
        return loss(quantize(stop_gradient(w)), x) + loss(stop_gradient(quantize(w)), x), unused

    @jax.jit
    def derivatives(w, x):
        return (
            jax.grad(lambda w: loss(idiom(w)))(w),
            jax.jvp(idiom, (w,), (w,))[1],
            jax.grad(lambda x: loss(quantize(w), x))(x),
            jax.grad(stopped, (0, 1), has_aux=True)(w, x)[0],
            jmoe.dequantize(quantize(w)),
        )

    straight, tangent, dx, (frozen, twice), rounded = derivatives(W, X)
    assert_close(straight, STRAIGHT)
    assert_close(tangent, W)
    assert_close(dx, np.einsum("mn,mkn->mk", DY, np.repeat(rounded, SIZES, axis=0)))
    assert_close(twice, 2 * dx)
    assert not np.any(frozen)


def test_floats_in_a_kernels_layout_raise_too():
    def prepared(w):
        return jmoe.quantize(w, "bf16").prepare(backend=MIRROR, interpret=True)

    for function in (loss, jax.jit(loss)):
        with refused():
            jax.eval_shape(jax.grad(lambda w, f=function: f(prepared(w))), W)
    assert jax.eval_shape(jax.grad(lambda x, w: loss(prepared(w), x)), X, W).shape == X.shape


def test_a_float_format_keeps_its_gradient():
    assert_close(jax.jit(jax.grad(lambda w: loss(jmoe.quantize(w, "f32"))))(W), STRAIGHT)
