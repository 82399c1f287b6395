"""The layer under JAX's transformations, and what its programs contain."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from layer_support import EVERYTHING, H, Mirror, assert_close, make_layer, normal

import jmoe
from jmoe.ops import batching

pytestmark = [pytest.mark.every_jax, pytest.mark.unoptimized]

QWEN = jmoe.MoEConfig(hidden_size=2048, intermediate_size=768, num_experts=128, top_k=8)
X = normal(1, 12, H)


class Recorder(Mirror):
    """Notes how many rows each traced grouped matmul has."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def grouped_matmul(self, x, *arguments):
        self.rows.append(len(x))
        return super().grouped_matmul(x, *arguments)


@pytest.fixture(scope="module")
def layers():
    return [make_layer(seed, *EVERYTHING) for seed in range(2)]


@pytest.fixture(scope="module")
def answers(layers):
    return np.stack([layer(X) for layer in layers])


def dots(layer, x):
    return re.findall(
        r"stablehlo\.dot_general.*", jax.jit(type(layer).__call__).lower(layer, x).as_text()
    )


@pytest.mark.parametrize("target", ["cpu", "rocm-gfx942"])
def test_every_dot_of_a_float32_layer_asks_for_the_highest_precision(layers, target):
    found = dots(layers[0].prepare(target=target, backend="xla"), normal(0, 300, H))
    assert len(found) > 2 and all("[HIGHEST, HIGHEST]" in dot for dot in found)


@pytest.mark.parametrize(("dtype", "name"), [(jnp.float32, "f32"), (jnp.bfloat16, "bf16")])
def test_the_router_keeps_its_type_and_the_highest_precision(dtype, name):
    layer = jax.tree.map(lambda a: a.astype(dtype), make_layer(dtype=jnp.bfloat16))
    (dot,) = (dot for dot in dots(layer, X.astype(dtype)) if "-> tensor<12x4xf32>" in dot)
    assert f"[HIGHEST, HIGHEST] : (tensor<12x32x{name}>, tensor<32x4x{name}>)" in dot


def test_nothing_compiles_again_when_routing_or_weights_change(layers, answers, caplog):
    with jax.log_compiles():
        assert not np.array_equal(layers[0].route(X)[0], layers[1].route(X)[0])
        assert "Compiling" in caplog.text
        caplog.clear()
        for layer in (*layers, make_layer(2, *EVERYTHING)):
            layer(-X)
    assert "Compiling" not in caplog.text


def test_vmap_over_tokens_becomes_one_batch(layers, answers):
    layer = layers[0].prepare(backend=(recorder := Recorder()), interpret=True)
    y = jax.vmap(jax.vmap(layer))(X.reshape(2, 3, 2, H))
    assert_close(y.reshape(X.shape), answers[0])
    assert recorder.rows[-1] == len(X) * layer.config.top_k


def test_vmap_over_routing_alone_and_over_nothing():
    layer, ids = make_layer(), np.random.default_rng(0).integers(4, size=(3, 12, 2))
    run = lambda ids: layer.run_experts(X, ids, jnp.ones((12, 2)))  # noqa: E731
    assert_close(jax.vmap(run)(ids), np.stack([run(one) for one in ids]))
    assert jax.vmap(run)(ids[:0]).shape == (0, 12, H)


def test_stacked_weights_can_be_scanned_and_vmapped(layers, answers):
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    assert_close(jax.lax.map(lambda layer: layer(X), stacked), answers)
    assert_close(jax.vmap(lambda layer: layer(X))(stacked), answers)


def test_a_stack_runs_the_layer_of_a_traced_index_and_clamps_it(layers, answers):
    stack = jmoe.stack(layers)
    assert_close(jax.lax.map(lambda i: stack(X, i), jnp.int8([1, 0, 7, -1])), answers[[1, 0, 1, 0]])
    with pytest.raises(IndexError, match="layer_index is 2; it should be from 0 to 1"):
        stack(X, 2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make_layer(top_k=1), r"top_k of layers\[1\] is 1; .* layers\[0\], 2"),
        (lambda: make_layer().quantize("f16"), r"gate format of layers\[1\] is f16"),
        (lambda: make_layer().prepare(target="tpu-v9"), "frozen on xla for tpu-v9"),
        (lambda: None, r"layers\[1\] is a NoneType"),
    ],
)
def test_only_like_layers_stack(other, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jmoe.stack([make_layer(), other()])


@pytest.mark.parametrize("check_vma", [True, False])
def test_long_batches_run_in_chunks_also_under_shard_map(layers, answers, monkeypatch, check_vma):
    monkeypatch.setattr(batching, "SCRATCH_LIMIT", 7_700)
    layer = layers[0].prepare(backend=(recorder := Recorder()), interpret=True)
    mesh, split = Mesh(np.array(jax.devices("cpu")[:2]), ("data",)), PartitionSpec("data")
    run = jax.shard_map(
        lambda x: layer(x), mesh=mesh, in_specs=split, out_specs=split, check_vma=check_vma
    )
    assert_close(jax.jit(run)(X[:10]), answers[0, :10])
    assert set(recorder.rows) == {3 * layer.config.top_k}


def test_x64_changes_nothing_but_the_type_of_a_float64_result(answers):
    with jax.enable_x64(True):
        layer = make_layer(0, *EVERYTHING).prepare(backend=Mirror(), interpret=True)
        assert jax.eval_shape(layer, X).dtype == jnp.float32
        y = jmoe.stack([layer])(X.astype(np.float64), 0)
        assert y.dtype == jnp.float64
    assert_close(y, answers[0])


def qwen():
    return jmoe.MoE(QWEN, rngs=nnx.Rngs(0)).quantize("int4")


def scratch(function, module, tokens):
    # JAX 0.10's CPU compiler widens a whole bfloat16 batch in order to slice it.
    dtype = jnp.bfloat16 if jax.__version_info__ >= (0, 11) else jnp.float32
    x = jax.ShapeDtypeStruct((tokens, QWEN.hidden_size), dtype)
    return jax.jit(function).lower(module, x).compile().memory_analysis().temp_size_in_bytes


def test_a_scan_over_48_stacked_qwen3_layers_copies_no_weights():
    def model(stack, x):
        return jax.lax.fori_loop(0, 48, lambda index, x: x + stack(x, index), x)

    layer = jax.eval_shape(qwen)
    stack = jax.eval_shape(lambda layer: jmoe.stack([layer] * 48), layer)
    assert scratch(model, stack, 1) < layer.experts.up.get_value().nbytes / 4


@pytest.mark.parametrize("backend", ["xla", Mirror(layout="portable-v1")], ids=["xla", "composed"])
def test_scratch_stays_under_its_limit_at_131072_tokens(backend):
    layer = jax.eval_shape(lambda: qwen().prepare(backend=backend, interpret=True))
    assert scratch(jmoe.MoE.__call__, layer, 131072) <= batching.SCRATCH_LIMIT
