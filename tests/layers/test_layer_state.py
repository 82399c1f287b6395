from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import (
    EVERYTHING,
    SHARED,
    WIDTH,
    E,
    H,
    Mirror,
    arrays,
    assert_close,
    config,
    make_layer,
    normal,
)

import jmoe
from jmoe.formats.random import random_weights

pytestmark = pytest.mark.unoptimized

X = normal(1, 5, H)
MIRROR = Mirror(platforms=("*",))
SAMPLE = Path(__file__).parents[1] / "data" / "portable_layers.npz"
SAMPLE_FORMATS = {
    "floats": {"gate": "nvfp4", "up": "mxfp4", "down": "fp8-b8x24"},
    "integers": {"gate": "int2", "up": "int8-f32", "down": "int4-g8-asym-f16-perm"},
}


def leaves(tree):
    paths = jax.tree.leaves_with_path(nnx.state(tree))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in paths}


def assert_same_state(actual, expected):
    actual, expected = leaves(actual), leaves(expected)
    assert list(actual) == list(expected)
    for key, leaf in actual.items():
        assert (leaf.dtype, leaf.tobytes()) == (expected[key].dtype, expected[key].tobytes()), key


def sample_layer(formats):
    weights = arrays(0, *EVERYTHING)
    for index, name in enumerate((*formats, *SHARED)):
        shape = (1, *weights[name].shape)[-3:]
        format = formats[name.removeprefix("shared_")]
        weights[name] = jmoe.QuantizedWeights(random_weights(jax.random.key(index), format, shape))
    return jmoe.MoE.from_weights(config(), **weights).portable()


@pytest.fixture(scope="module")
def quantized():
    return make_layer(0, *SHARED).quantize("int8")


@pytest.mark.every_jax
@pytest.mark.parametrize("name", SAMPLE_FORMATS)
def test_the_portable_state_of_the_first_release_still_loads(name):
    """The sample stands for users' checkpoints: if this fails, mend the code and not the file."""
    abstract = jax.eval_shape(lambda: sample_layer(SAMPLE_FORMATS[name]))
    with np.load(SAMPLE) as file:
        saved = {key.removeprefix(f"{name}/"): file[key] for key in file if key.startswith(name)}
    x, y = saved.pop("x"), saved.pop("y")
    assert list(leaves(abstract)) == list(saved)
    values = []
    for key, leaf in leaves(abstract).items():
        value = saved[key].view(jnp.bfloat16) if saved[key].dtype == np.uint16 else saved[key]
        assert (value.shape, value.dtype) == (leaf.shape, leaf.dtype), key
        values.append(value)
    graph, state = nnx.split(abstract)
    assert_close(nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), values))(x), y)


def test_orbax_restores_a_matching_layer_and_raises_for_any_other(quantized, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(quantized.portable()))
        checkpointer.wait_until_finished()

        def restore(make):
            graph, state = nnx.split(jax.eval_shape(make))
            return nnx.merge(graph, checkpointer.restore(tmp_path / "layer", state))

        assert_same_state(restore(quantized.portable), quantized)
        # Both have arrays of the saved shapes and types, which mean something else.
        for other in (
            lambda: make_layer(0, *SHARED).quantize("fp8-channel-bf16").portable(),
            lambda: quantized.prepare(backend=MIRROR, interpret=True),
        ):
            assert [(a.shape, a.dtype) for a in leaves(jax.eval_shape(other)).values()] == [
                (a.shape, a.dtype) for a in leaves(quantized).values()
            ]
            with pytest.raises(ValueError, match=r"mismatch|do not match"):
                restore(other)


def test_a_prepared_layouts_keys_spell_its_target(quantized):
    prepared = quantized.prepare(backend=MIRROR, target="tpu-v7")
    assert "experts/up/value/int8_mirror-v1-for-tpu-v7_codes" in leaves(prepared)


def test_float_experts_are_params_until_they_are_prepared(quantized):
    def params(layer):
        return {key: leaf.shape for key, leaf in leaves(nnx.state(layer, nnx.Param)).items()}

    layer = make_layer(0, "selection_bias")
    assert params(layer) == {
        "experts/down/value": (E, WIDTH, H),
        "experts/gate/value": (E, H, WIDTH),
        "experts/up/value": (E, H, WIDTH),
        "router/value": (H, E),
    }
    assert params(jmoe.MoE.from_weights(config(), **arrays(), backend="xla")) == params(layer)
    prepared = layer.prepare(backend=MIRROR, interpret=True)
    assert params(prepared) == params(quantized) == {"router/value": (H, E)}
    assert_same_state(prepared.portable(), layer)
    assert params(prepared.portable()) == params(layer)


def test_portable_undoes_prepare_and_runs_on_xla(quantized, monkeypatch):
    prepared = quantized.prepare(backend=MIRROR, target="tpu-v7").prepare(target="cuda-sm90")
    assert prepared.selection.backend == "mirror"
    assert_same_state(prepared.portable(), quantized)
    assert_same_state(jmoe.MoE.from_weights(config(), **prepared.weights()), quantized)
    assert prepared.portable().prepare().selection.backend == "native-cpu"
    monkeypatch.setenv("JMOE_BACKEND", "pallas-tpu")
    np.testing.assert_array_equal(prepared.portable()(X), quantized.prepare(backend="xla")(X))


def test_quantize_keeps_the_preparation_and_the_notes():
    layer = jmoe.MoE.from_weights(config(), **arrays(), notes=["runs weight-only"])
    prepared = layer.prepare(backend=MIRROR, target="tpu-v7", interpret=True)
    selection = prepared.quantize("int8").selection
    assert selection == prepared.selection
    assert selection.notes == ("runs weight-only",)
    assert "runs weight-only" in str(prepared.portable().selection)


def test_requantizing_starts_from_the_quantized_values(quantized):
    assert_same_state(quantized.quantize("int8"), quantized)
    widened = quantized.quantize("f32").weights()
    np.testing.assert_array_equal(widened["up"], jmoe.dequantize(quantized.weights()["up"]))


def test_the_selection_says_when_the_shared_expert_runs_elsewhere(quantized):
    class Narrow(Mirror):
        def objections(self, problem, target):
            return ["needs a width of 16"] * (problem.projections[0].n != WIDTH)

    selection = quantized.prepare(backend=[Narrow(), "xla"], interpret=True).selection
    assert selection.backend == "mirror"
    assert selection.notes == ("the shared expert runs on xla: needs a width of 16",)


def test_a_new_layer_shares_no_variable_with_the_old():
    layer = make_layer(0, *SHARED)
    for variable in jax.tree.leaves(layer.prepare(), is_leaf=lambda v: isinstance(v, nnx.Param)):
        if isinstance(variable, nnx.Param):
            variable[...] = 0 * variable[...]
    assert_same_state(layer, make_layer(0, *SHARED))


@pytest.mark.every_jax
def test_a_layer_survives_what_flax_does_to_modules(quantized):
    y = quantized(X)
    np.testing.assert_array_equal(nnx.clone(quantized)(X), y)
    assert_close(nnx.jit(lambda layer: layer(X))(quantized), y)
    assert "int8" in repr(quantized)
    abstract = nnx.eval_shape(lambda: jmoe.MoE(config(), rngs=nnx.Rngs(0)).quantize("nvfp4"))
    assert abstract.experts.up.get_value().nbytes == E * (H * WIDTH * 4.5 / 8 + 4)
