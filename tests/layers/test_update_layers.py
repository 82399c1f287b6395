"""`quantize_model` and `update_layers` on models that hold layers in every way that NNX allows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import H, assert_close, config, make_layer, normal, quickly

import jmoe

pytestmark = pytest.mark.unoptimized

X = normal(1, 5, H)


class Scaled(jmoe.MoE):
    def __init__(self, scale):
        super().__init__(config(), rngs=nnx.Rngs(0))
        self.scale = nnx.Param(jnp.float32(scale))


class Model(nnx.Module):
    def __init__(self):
        self.first = self.tied = make_layer(0)
        self.blocks = nnx.List([nnx.Dict(mlp=make_layer(1)), nnx.Dict(mlp=Scaled(3))])
        self.stack = jmoe.stack([make_layer(0), make_layer(1)])
        self.mapped = jax.tree.map(lambda *a: jnp.stack(a), make_layer(0), make_layer(1))
        self.head = nnx.Param(jnp.ones(H))

    def layers(self):
        return [self.first, *(block.mlp for block in self.blocks), self.stack, self.mapped]


def formats(model):
    held = (layer.experts.up.get_value() for layer in model.layers())
    return [w.format if isinstance(w, jmoe.QuantizedWeights) else "float" for w in held]


def experts(layer):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(layer.experts)]


@pytest.mark.every_jax
def test_every_layer_is_quantized_in_place_as_it_would_be_alone():
    model = Model()
    original, router = nnx.clone(model), model.first.router
    assert jmoe.quantize_model(model, "int8") is model
    assert formats(model) == ["int8"] * 5 and formats(original) == ["float"] * 5
    assert model.tied is model.first and model.first.router is router
    assert type(model.blocks[1].mlp) is Scaled and model.blocks[1].mlp.scale[...] == 3

    alone = [make_layer(seed).quantize("int8") for seed in (0, 1)]
    np.testing.assert_equal(experts(model.first), experts(alone[0]))
    np.testing.assert_equal(experts(model.stack), experts(jmoe.stack(alone)))
    pairs = zip(*map(experts, alone), strict=True)
    np.testing.assert_equal(experts(model.mapped), [np.stack(pair) for pair in pairs])
    assert_close(*quickly(lambda m: (m.stack(X, 1), m.blocks[0].mlp(X)))(model))


@pytest.mark.parametrize(
    ("filter", "chosen"),
    [
        (nnx.PathContains("blocks"), [1, 2]),
        (lambda path, layer: path == ("blocks", 0, "mlp"), [1]),
        (nnx.Not(jmoe.MoE), [3]),
        (Scaled, [2]),
    ],
)
def test_a_filter_chooses_the_layers(filter, chosen):
    model = jmoe.quantize_model(Model(), "int8", filter=filter)
    assert [index for index, name in enumerate(formats(model)) if name == "int8"] == chosen


def test_a_failure_names_the_layer_and_changes_nothing():
    model = Model()
    model.stack.experts.down[...] *= np.nan
    with pytest.raises(ValueError, match=r"NaN(?s:.*)in the layer at \('stack',\)"):
        jmoe.quantize_model(model, "int8")
    assert formats(model) == ["float"] * 5


def test_a_model_is_saved_portable_and_restored_with_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")

    def portable(format):
        model = jmoe.quantize_model(nnx.Dict(a=make_layer(0), b=make_layer(1)), format)
        return jmoe.update_layers(model, lambda layer: layer.portable())

    def restore(format):
        graph, shapes = nnx.split(nnx.eval_shape(lambda: portable(format)))
        return nnx.merge(graph, checkpointer.restore(tmp_path / "model", shapes))

    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(saved := portable("int8")))
        checkpointer.wait_until_finished()
        model = jmoe.update_layers(restore("int8"), lambda layer: layer.prepare(target="tpu-v9"))
        with pytest.raises(ValueError, match=r"mismatch|do not match"):
            restore("fp8-channel-bf16")
    assert str(model.b.selection.target) == "tpu-v9"
    np.testing.assert_equal(experts(model.b), experts(saved.b))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jmoe.quantize_model(nnx.Dict(), "int8"), "is a Dict that holds no jmoe.MoE"),
        (lambda: jmoe.quantize_model(Model(), "int8", filter="blocks"), "none of the 5 layers"),
        (lambda: jmoe.update_layers([make_layer()], print), "change returned a NoneType"),
        (
            lambda: jmoe.update_layers(make_layer(), lambda _: make_layer(0, "router_bias")),
            "routes by .*router_bias",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
