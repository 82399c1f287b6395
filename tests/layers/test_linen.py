import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization
from layer_support import (
    EVERYTHING,
    WIDTH,
    E,
    H,
    Mirror,
    assert_close,
    config,
    dense_jax,
    dense_reference,
    make_layer,
    normal,
    quickly,
)

from jmoe import linen

pytestmark = pytest.mark.unoptimized

X, KEY = normal(1, 6, H), jax.random.key(0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        moe = linen.MoE(config(), name="moe")
        return x + moe(x), moe.router_stats(x).tokens_per_expert


@pytest.mark.every_jax
def test_a_scanned_linen_model_is_initialized_and_differentiated():
    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    variables = quickly(model.init)(KEY, X, None)
    assert list(variables) == ["params"]
    up = variables["params"]["moe"]["up"]
    assert up.shape == (2, E, H, WIDTH) and not np.array_equal(up[0], up[1])

    def loss(variables):
        y, load = model.apply(variables, X, None)
        return jnp.sin(y).sum(), load

    def dense(w):
        step = lambda x, w: (x + dense_jax(config(), w, x), None)  # noqa: E731
        return jnp.sin(jax.lax.scan(step, X, w)[0]).sum()

    gradients, load = quickly(jax.grad(loss, has_aux=True))(variables)
    assert load.sum(axis=1).tolist() == [12, 12]
    for name, expected in quickly(jax.grad(dense))(variables["params"]["moe"]).items():
        assert_close(gradients["params"]["moe"][name], expected)


@pytest.fixture(scope="module")
def quantized():
    return make_layer(0, *EVERYTHING).quantize("int8")


def test_a_prepared_layer_goes_into_linen_and_comes_back_with_no_copy(quantized):
    layer = quantized.prepare(backend=Mirror(), interpret=True)
    module, variables = linen.MoE(layer.config, format="int8"), linen.variables(layer)
    assert {"router", "up_bias"} <= variables["params"].keys()
    assert {"up", "shared_up", "selection_bias"} <= variables["frozen"].keys()
    assert_close(quickly(module.apply)(variables, X), dense_reference(layer, X, *layer.route(X)))
    back = module.bind(variables).layer()
    assert back.selection.backend == "mirror"
    assert list(map(id, jax.tree.leaves(back))) == list(map(id, jax.tree.leaves(layer)))


@pytest.mark.parametrize(("trainable", "frozen"), [(False, {"gate", "up", "down"}), (True, set())])
def test_init_quantizes_unless_the_experts_are_trainable(trainable, frozen):
    module = linen.MoE(config(), format="int4", trainable=trainable)
    variables = jax.eval_shape(module.init, KEY, X)
    assert set(variables.get("frozen", ())) == frozen
    layer = jax.eval_shape(lambda v: module.bind(v).layer().prepare(), variables)
    assert layer.experts.up.get_value().format == "int4"


def test_a_module_with_a_format_for_each_projection_is_hashable():
    formats = {"gate": "int8", "up": "int8", "down": "bf16"}
    module = linen.MoE(config(), format=formats)
    assert hash(module) == hash(linen.MoE(config(), format=dict(formats)))
    frozen = jax.eval_shape(module.init, KEY, X)["frozen"]
    assert {name: weights.format for name, weights in frozen.items()} == formats


def test_flax_serializes_packed_experts_and_refuses_another_format(quantized):
    variables = linen.variables(quantized.portable())
    data = serialization.to_bytes(variables)
    restored = serialization.from_bytes(jax.tree.map(np.zeros_like, variables), data)
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(v) for v in (restored, variables)]))
    other = jax.eval_shape(lambda: make_layer(0, *EVERYTHING).quantize("fp8-channel-bf16"))
    with pytest.raises(ValueError, match=r"saved weights have the keys .*int8_portable"):
        serialization.from_bytes(linen.variables(other), data)


def test_variables_that_do_not_fit_are_refused(quantized):
    settings, variables = quantized.config, linen.variables(quantized)
    with pytest.raises(ValueError, match="pass the collection 'frozen'"):
        linen.MoE(settings).apply({"params": variables["params"]}, X)
    with pytest.raises(ValueError, match="gate is int8; this module's is int4"):
        linen.MoE(settings, format="int4").apply(variables, X)
    with pytest.raises(ValueError, match="router has shape"):
        linen.MoE(config(num_experts=8)).apply(variables, X)
