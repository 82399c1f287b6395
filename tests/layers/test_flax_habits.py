"""Initializers and their partitions, `return_stats`, a stack's methods, and the `fsdp` role."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from layer_support import (
    BIASES,
    EVERYTHING,
    WIDTH,
    E,
    H,
    arrays,
    assert_close,
    by_keyword,
    config,
    dense_jax,
    dense_reference,
    float_weights,
    make_layer,
    normal,
    random_layer,
)

import jmoe
from jmoe import linen
from jmoe.ops import eager

pytestmark = pytest.mark.unoptimized

X, KEY = normal(1, 6, H), jax.random.key(0)
FULL = config(
    selection_bias=True,
    expert_bias=True,
    shared_expert=jmoe.SharedExpert(intermediate_size=8, output_gate=True),
)


def mesh_of(axis):
    return Mesh(np.array(jax.devices("cpu")[:2]), (axis,))


def on_mesh(layer, axis, **options):
    return jmoe.MoE.from_weights(layer.config, **layer.weights(), mesh=mesh_of(axis), **options)


def inputs_as_values(key, shape, dtype):
    inputs, _ = shape
    return jnp.full(shape, inputs, dtype)


def specs_of(module):
    state = nnx.to_flat_state(nnx.get_partition_spec(nnx.state(module)))
    return {"_".join(path).removeprefix("experts_"): spec.get_value() for path, spec in state}


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_kernel_init_draws_each_matrix_in_param_dtype(api):
    options = {"param_dtype": jnp.bfloat16, "kernel_init": inputs_as_values}
    if api == "nnx":
        layer = jmoe.MoE(FULL, rngs=nnx.Rngs(0), **options)
    else:
        module = linen.MoE(FULL, **options)
        layer = module.bind(module.init(KEY, method="layer")).layer()
    for name, array in layer.weights().items():
        inputs = 0 if name.endswith("bias") else {"down": WIDTH, "shared_down": 8}.get(name, H)
        assert (np.asarray(array, float) == inputs).all(), name
        assert array.dtype == (jnp.float32 if name == "selection_bias" else jnp.bfloat16), name


def test_a_flax_initializer_sees_one_experts_fan_in_and_a_key_of_its_own():
    init = nnx.initializers.lecun_normal()
    down = np.asarray(jmoe.RoutedExperts(config(), rngs=nnx.Rngs(0), kernel_init=init).down[...])
    assert down.var() * WIDTH == pytest.approx(1, abs=0.1) and (down[0] != down[1]).all()


@pytest.mark.every_jax
def test_an_initializers_partition_follows_each_matrixs_axes():
    init = nnx.with_partitioning(inputs_as_values, (None, "model"))
    with jax.set_mesh(mesh_of("model")):
        layer = jmoe.MoE(FULL, rngs=nnx.Rngs(0), kernel_init=init)
    specs = specs_of(layer)
    assert specs["up"] == specs["shared_gate"] == P(None, None, "model")
    assert specs["down"] == specs["shared_down"] == P(None, "model", None)
    assert (specs["router"], specs["up_bias"]) == (P(None, None), P())
    assert layer.experts.down[...].addressable_shards[0].data.shape == (E, WIDTH // 2, H)
    assert specs_of(layer.portable()) == specs


def test_a_linen_initializers_partition_boxes_the_matrices():
    init = nn.with_partitioning(inputs_as_values, ("expert", "embed", "mlp"))
    module = linen.MoE(config(router_bias=True), kernel_init=init)
    y, variables = jax.eval_shape(module.init_with_output, KEY, X)
    assert y.shape == X.shape
    assert nn.get_partition_spec(variables)["params"] == {
        "router": P("embed", None),
        "router_bias": P(),
        "gate": P("expert", "embed", "mlp"),
        "up": P("expert", "embed", "mlp"),
        "down": P("expert", "mlp", "embed"),
    }


@pytest.mark.every_jax
@pytest.mark.parametrize("axis", ["tensor", "fsdp"])
def test_on_a_mesh_the_partition_is_how_each_array_lies(axis):
    floats, packed = on_mesh(make_layer(0, *EVERYTHING), axis), on_mesh(random_layer("int8"), axis)
    assert specs_of(floats)["up"] == (
        P(axis, None, None) if axis == "fsdp" else P(None, None, axis)
    )
    assert specs_of(packed)["up"] == P(axis)
    for module in (floats, packed, jmoe.stack([floats])):
        specs = specs_of(module)
        for path, variable in nnx.to_flat_state(nnx.state(module)):
            sharding = jax.NamedSharding(
                module.mesh, specs["_".join(path).removeprefix("experts_")]
            )
            for array in jax.tree.leaves(variable):
                assert array.sharding.is_equivalent_to(sharding, array.ndim), path


@pytest.mark.every_jax
def test_an_initializers_partition_may_differ_from_that_of_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("fsdp",), devices=jax.devices("cpu")[:2])
    init = nnx.with_partitioning(inputs_as_values, ("fsdp", None))

    def build():
        return jmoe.MoE(config(), rngs=nnx.Rngs(0), kernel_init=init, mesh=mesh)

    with jax.set_mesh(mesh):
        floats, packed = nnx.eval_shape(lambda: (build(), build().quantize("int8")))
        assert specs_of(floats)["up"] == P(None, "fsdp", None) and specs_of(packed)["up"] == P(
            "fsdp"
        )
        y, ids = jax.eval_shape(lambda layer: (layer(X), layer.route(X)[0]), floats)
    assert (y.shape, ids.shape) == (X.shape, (6, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"param_dtype": jnp.int8}, "param_dtype is int8"),
        ({"kernel_init": "lecun"}, "kernel_init is 'lecun'"),
        ({"kernel_init": lambda *_: jnp.ones(3)}, r"kernel_init's result has shape \[3\]"),
        ({"kernel_init": nnx.with_partitioning(inputs_as_values, ("x",))}, "or the last two"),
    ],
)
def test_bad_initializers_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: jmoe.MoE(config(), rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize("form", ["layer", "padded", "mesh", "stack", "linen"])
def test_return_stats_gives_both_results_from_one_run_of_the_router(form, monkeypatch):
    runs = []

    def top(logits, k):
        runs.append(logits.shape)
        chosen, ids = jax.lax.top_k(logits, k)
        return ids, jax.nn.softmax(chosen)

    layer, plain = make_layer(routing=jmoe.Routing(function=top)), make_layer()
    x, real = X[:5].reshape(1, 5, H), np.array([[1, 0, 1, 1, 1]])
    monkeypatch.setattr(eager, "EXACT_SHAPES", 0 if form == "padded" else 16)
    if form == "stack":
        other = make_layer(1, routing=layer.config.routing)
        y, stats = jmoe.stack([other, layer])(x, 1, mask=real, return_stats=True)
    elif form == "linen":
        module = linen.MoE(layer.config)
        y, stats = module.apply(linen.variables(layer), x, mask=real, return_stats=True)
    else:
        layer = on_mesh(layer, "expert") if form == "mesh" else layer
        y, stats = layer(x, mask=real, return_stats=True)
    assert len(runs) == 1
    assert_close(y, dense_reference(plain, X[:5], *plain.route(X[:5]))[None] * real[..., None])
    jax.tree.map(assert_close, stats, plain.router_stats(x, mask=real))


def test_the_losses_of_return_stats_have_their_gradients():
    def together(layer):
        y, stats = layer(X, return_stats=True)
        return y.sum() + stats.load_balancing_loss + stats.z_loss

    def apart(w):
        stats = jmoe.MoE(config(), weights=w).router_stats(X)
        return dense_jax(config(), w, X).sum() + stats.load_balancing_loss + stats.z_loss

    expected = jax.jit(jax.grad(apart))(arrays())
    for name, gradient in by_keyword(jax.jit(nnx.grad(together))(make_layer())).items():
        assert_close(gradient, expected[name])


@pytest.mark.parametrize("axis", [None, "tensor", "fsdp"])
def test_a_stack_routes_runs_compiles_and_gives_back_each_layer(axis, caplog):
    alone = [make_layer(seed, *EVERYTHING) for seed in (0, 1)]
    stack, x = (
        jmoe.stack([on_mesh(one, axis) if axis else one for one in alone]),
        X.reshape(2, 3, H),
    )
    ids, weights = stack.route(x, 1)
    np.testing.assert_array_equal(ids, alone[1].route(x)[0])
    routes = (np.reshape(np.asarray(array), (6, -1)) for array in (ids, weights))
    expected = dense_reference(alone[1], X, *routes).reshape(x.shape)
    assert_close(stack.run_experts(x, ids, weights, 1), expected)
    np.testing.assert_equal(jax.device_get(stack.weights(1)), jax.device_get(alone[1].weights()))

    compiled = stack.compile([8])
    with jax.log_compiles():
        y = compiled(x, 1)
    assert "Compiling" not in caplog.text
    assert_close(y, expected)
    with pytest.raises(IndexError, match="layer_index is 2"):
        compiled(x, 2)
    with pytest.raises(TypeError, match="layer_index is None"):
        compiled(x)


@pytest.mark.every_jax
@pytest.mark.parametrize("distributed", [False, True])
def test_fsdp_stores_weights_split_and_returns_their_gradients_split(distributed, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: distributed)
    alone, x = make_layer(0, *BIASES), X[: 5 + distributed]  # Each has its shape, so its trace.
    layer = on_mesh(alone, "fsdp")
    program = jax.jit(nnx.grad(lambda layer: jnp.sin(layer(x)).sum())).lower(layer).compile()
    assert ("reduce-scatter" in program.as_text()) != distributed
    gradients = program(layer)
    for state in (nnx.state(layer), gradients):
        assert state["experts"]["up"][...].addressable_shards[0].data.shape == (E // 2, H, WIDTH)
    dense = jax.jit(jax.grad(lambda w: jnp.sin(dense_jax(alone.config, w, x)).sum()))
    expected = dense(float_weights(alone))
    for name, gradient in by_keyword(gradients).items():
        assert_close(gradient, expected[name])


def test_fsdp_gathers_weights_while_they_are_packed():
    alone = random_layer("int4-g16", config(num_experts=3))
    layer = on_mesh(alone, "fsdp")
    program = jax.jit(jmoe.MoE.__call__).lower(layer, X)
    gathered = re.findall(r"all_gather.*-> tensor<(\w+)>", program.as_text())
    held = jax.tree.leaves(layer.experts)
    assert sorted(shape.rpartition("x")[0] for shape in gathered) == sorted(
        "x".join(map(str, array.shape)) for array in held
    )
    assert {array.addressable_shards[0].data.shape[0] for array in held} == {2}
    assert_close(program.compile()(layer, X), dense_reference(alone, X, *alone.route(X)))


def test_an_axis_named_fsdp_can_still_play_another_role():
    layer = on_mesh(make_layer(), "fsdp", mesh_axes={"data": "fsdp"})
    assert layer.experts.up[...].sharding.is_fully_replicated
