"""Quantization-aware training, and the router's losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import (
    SHARED,
    TOP_K,
    E,
    H,
    assert_close,
    by_keyword,
    dense_jax,
    float_weights,
    make_layer,
    normal,
    quickly,
    sigmoid,
)

import jmoe

pytestmark = pytest.mark.unoptimized

X, DY = normal(1, 24, H), normal(2, 24, H)


@pytest.mark.every_jax
def test_training_sees_the_served_weights_and_passes_gradients_straight_through():
    formats = {"gate": "int2", "up": "int2", "down": "nvfp4"}
    floats = make_layer()
    layer, served = floats.quantize(formats, trainable=True), floats.quantize(formats)
    np.testing.assert_equal(by_keyword(nnx.state(layer, nnx.Param)), float_weights(floats))
    assert "rounds the float experts to int2/nvfp4 by search" in str(layer.selection)

    def loss(y):
        return (y * DY).sum(), y

    dw, y = quickly(nnx.grad(lambda layer: loss(layer(X)), has_aux=True))(layer)
    dense = jax.grad(lambda w: loss(dense_jax(layer.config, w, X)), has_aux=True)
    expected_dw, expected_y = quickly(dense)(float_weights(served))
    assert_close(y, expected_y)
    for name, gradient in by_keyword(dw).items():
        assert_close(gradient, expected_dw[name])
    for frozen in (layer.prepare(), layer.portable().prepare(), layer.quantize(formats)):
        assert frozen.rounding is None
        np.testing.assert_equal(*jax.device_get([jax.tree.leaves(m) for m in (frozen, served)]))


def test_a_quantized_stack_with_a_shared_expert_becomes_trainable():
    layers = [make_layer(seed, *SHARED).quantize("int8") for seed in (0, 1)]
    trainable = [layer.quantize("bf16", trainable=True) for layer in layers]
    np.testing.assert_equal(
        by_keyword(nnx.state(trainable[1], nnx.Param)), float_weights(layers[1])
    )
    rounded = jax.tree.map(
        lambda a: a.astype(jnp.bfloat16).astype(a.dtype), float_weights(layers[1])
    )
    rounded["router"] = layers[1].router[...]
    y = quickly(lambda stack: stack(X, 1))(jmoe.stack(trainable))
    assert_close(y, quickly(lambda w: dense_jax(layers[1].config, w, X))(rounded))
    with pytest.raises(ValueError, match=r"training format of layers\[1\] is None"):
        jmoe.stack([trainable[0], make_layer(1, *SHARED)])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "best"}, "method is 'best'"), ({"backend": "xla"}, "pass it to prepare")],
)
def test_bad_training_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        make_layer().quantize("int4", trainable=True, **options)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_router_stats_follow_their_definitions_and_leave_out_padding(score):
    layer = make_layer(0, "router_bias", "selection_bias", routing=jmoe.Routing(score=score))
    w, real = float_weights(layer), np.arange(len(X)) % 3 > 0
    logits = X[real].astype(float) @ w["router"] + w["router_bias"]
    odds = np.exp(logits) if score == "softmax" else sigmoid(logits)
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    scores = (probabilities if score == "softmax" else odds) + w["selection_bias"]
    counts = np.bincount(np.argsort(-scores)[:, :TOP_K].ravel(), minlength=E)

    x = np.where(real[:, None], X, np.nan).reshape(2, -1, H)
    stats = quickly(lambda layer, mask: layer.router_stats(x, mask=mask))
    found = stats(layer, real.reshape(2, -1))
    assert found.tokens_per_expert.dtype == np.int32
    np.testing.assert_array_equal(found.tokens_per_expert, counts)
    assert_close(found.load_balancing_loss, E * counts / counts.sum() @ probabilities.mean(axis=0))
    assert_close(found.z_loss, np.mean(np.log(np.exp(logits).sum(axis=1)) ** 2))
    assert not any(map(np.any, jax.tree.leaves(stats(layer, np.zeros((2, 12), bool)))))


def test_the_losses_balance_a_skewed_router_and_shrink_its_logits():
    layer = make_layer(0, "router_bias")
    layer.router_bias[...] = jnp.array([8.0, 7, 4, 4])
    stack = jmoe.stack([make_layer(1, "router_bias"), layer])

    def loss(stack):
        stats = stack.router_stats(X, 1)
        return stats.load_balancing_loss + 0.01 * stats.z_loss, stats

    def step(stack, _):
        gradient, stats = jax.grad(loss, has_aux=True)(stack)
        return jax.tree.map(lambda a, g: a - 0.5 * g, stack, gradient), stats

    stats = quickly(lambda stack: jax.lax.scan(step, stack, length=100)[1])(stack)
    assert stats.tokens_per_expert[0].max() >= 22 and stats.tokens_per_expert[-1].max() <= 15
    assert stats.load_balancing_loss[0] > 1.5 and stats.load_balancing_loss[-1] < 1.1
    assert stats.z_loss[-1] < stats.z_loss[0] / 2


def test_ids_that_name_no_expert_are_not_counted():
    ids = np.int8([[0, 2, -1], [2, 2, 100], [127, 0, 4]])
    assert jmoe.tokens_per_expert(ids, 4).tolist() == [2, 0, 3, 0]
    assert np.flatnonzero(jmoe.tokens_per_expert(ids, 300)).tolist() == [0, 2, 4, 100, 127]
    with pytest.raises(ValueError, match="num_experts is 0"):
        jmoe.tokens_per_expert(ids, 0)
