"""Checkpoints that the first release wrote. If one fails to open, mend the code, not the file."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from layer_support import H, assert_close, config, normal, quickly

import jmoe
from jmoe import linen

DATA = Path(__file__).parents[1] / "data" / "saved_models"
X = normal(1, 3, H)
SHARED = config(expert_bias=True, shared_expert=jmoe.SharedExpert(intermediate_size=8))
LINEN = linen.MoE(SHARED, format="int4")


def build():
    def layer(settings, seed):
        return jmoe.MoE(settings, rngs=nnx.Rngs(seed))

    model = nnx.Dict(
        layer=layer(SHARED, 0).quantize("int4"),
        stack=jmoe.stack([layer(config(), seed).quantize("int4") for seed in (1, 2)]),
        tuning=layer(config(), 3).quantize("bf16", trainable=True),
    )
    return jmoe.update_layers(model, lambda layer: layer.portable())


def expected(name):
    """What the float64 reference gave for the saved weights."""
    return np.load(DATA / "expected.npz")[name]


@pytest.mark.every_jax
def test_a_model_that_orbax_saved_restores_onto_another_device():
    device = jax.devices("cpu")[1]
    graph, shapes = nnx.split(jax.eval_shape(build))
    here = jax.sharding.make_single_device_sharding(device)
    with ocp.StandardCheckpointer() as checkpointer:
        shapes = jax.tree.map(lambda array: array.update(sharding=here), shapes)
        model = nnx.merge(graph, checkpointer.restore(DATA / "orbax", shapes))
    assert all(array.devices() == {device} for array in jax.tree.leaves(model))
    run = quickly(lambda m: {"layer": m.layer(X), "stack": m.stack(X, 1), "tuning": m.tuning(X)})
    for name, y in run(model).items():
        assert_close(y, expected(name))


def test_linen_variables_that_flax_serialized_still_load():
    shapes = jax.eval_shape(LINEN.init, jax.random.key(0), X)
    variables = serialization.from_bytes(shapes, (DATA / "linen.msgpack").read_bytes())
    assert_close(quickly(LINEN.apply)(variables, X), expected("layer"))
