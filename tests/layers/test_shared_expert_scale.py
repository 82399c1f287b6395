"""In NVFP4, gate and up have one scale for each expert, however a layer is quantized."""

import jax
import numpy as np
import pytest
from checkpoint_support import build, save

import jmoe

pytestmark = pytest.mark.unoptimized


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config, tensors, _ = build(model_type="qwen2_moe")
    tensors = {name: a * 4 if "up_proj" in name else a for name, a in tensors.items()}
    return save(tmp_path_factory.mktemp("scales") / "model", config, tensors)


def mesh():
    return jax.sharding.Mesh(jax.devices("cpu")[:2], ("tensor",))


WAYS = {
    "loaded": lambda model: jmoe.load_layer(model, quantize="nvfp4"),
    "in memory": lambda model: jmoe.load_layer(model).quantize("nvfp4"),
    "traced": lambda model: jax.jit(lambda one: one.quantize("nvfp4"))(jmoe.load_layer(model)),
    "on a mesh": lambda model: jmoe.load_layer(model, mesh=mesh()).quantize("nvfp4"),
}


@pytest.mark.parametrize("way", WAYS)
def test_gate_and_up_are_quantized_as_one_matrix(model, way):
    floats, weights = jmoe.load_layer(model).weights(), WAYS[way](model).weights()
    for names in (("gate", "up"), ("shared_gate", "shared_up")):
        joined = np.concatenate([floats[name] for name in names], axis=-1)
        expected = jmoe.quantize(joined.reshape(-1, *joined.shape[-2:]), "nvfp4")
        values = np.concatenate([jmoe.dequantize(weights[name]) for name in names], axis=-1)
        np.testing.assert_array_equal(values, jmoe.dequantize(expected))


def test_requantizing_shares_the_scale_too(model):
    weights = jmoe.load_layer(model, quantize="int8").quantize("nvfp4").weights()
    gate, up = (weights[name].packed.arrays["expert_scales"] for name in ("gate", "up"))
    np.testing.assert_array_equal(gate, up)


@pytest.mark.parametrize("spread", [False, True])
def test_training_rounds_to_the_same_values(model, spread):
    layer = jmoe.load_layer(model, dtype="float32", mesh=mesh() if spread else None)
    x = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    call = jax.jit(lambda layer: layer(x))
    expected = call(jmoe.load_layer(model, dtype="float32", quantize="nvfp4"))
    error = np.asarray(call(layer.quantize("nvfp4", trainable=True))) - expected
    assert np.linalg.norm(error) < 1e-5 * np.linalg.norm(expected)


def test_nan_in_up_is_not_blamed_on_gate(model):
    layer = jmoe.load_layer(model)
    weights = layer.weights() | {"up": layer.weights()["up"].at[1, 0, 0].set(np.nan)}
    with pytest.raises(ValueError, match="cannot quantize up: the weights of expert 1 hold NaN"):
        jmoe.MoE.from_weights(layer.config, **weights).quantize("nvfp4")
