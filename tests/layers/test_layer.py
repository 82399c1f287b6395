import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import (
    BIASES,
    EVERYTHING,
    FUNCTIONS,
    SHARED,
    WIDTH,
    E,
    H,
    Mirror,
    arrays,
    assert_close,
    config,
    dense_reference,
    make_layer,
    normal,
)

import jmoe
from jmoe import Activation, MoE, Routing
from jmoe.ops.runner import clean_routes

X = normal(1, 5, H)
MIRROR = Mirror(platforms=("*",))


@pytest.fixture(scope="module", params=["xla", "composed"])
def place(request):
    """Leaves a layer on `xla`, or moves it to a backend that only has a grouped matmul."""
    if request.param == "xla":
        return lambda layer: layer
    return lambda layer: layer.prepare(backend=MIRROR, interpret=True)


@pytest.mark.every_jax
def test_the_default_layer_is_a_softmax_over_the_chosen_swiglu_experts():
    layer = MoE(config(), rngs=nnx.Rngs(0))
    logits = X.astype(float) @ np.asarray(layer.router[...], float)
    ids = np.argsort(-logits)[:, :2]
    odds = np.exp(np.take_along_axis(logits, ids, axis=1))
    assert_close(layer(X), dense_reference(layer, X, ids, odds / odds.sum(1, keepdims=True)))
    assert 0.1 < np.std(layer(X)) < 1


@pytest.mark.parametrize(
    ("extras", "changes"),
    [
        pytest.param(
            ("router_bias", *BIASES),
            {"activation": Activation(alpha=1.702, beta=1, limit=1)},
            id="gpt-oss",
        ),
        pytest.param(
            (*SHARED, "up_bias"),
            {
                "routing": Routing(score="sigmoid", normalize=False, weight_on_input=True),
                "activation": Activation(function="gelu"),
            },
            id="weight-on-input",
        ),
        pytest.param(
            ("shared_up", "shared_down", "shared_output_gate"),
            {"gated": False, "activation": Activation(function="relu2")},
            id="no-gate",
        ),
    ],
)
def test_features_match_the_reference(place, extras, changes):
    weights = arrays(0, *extras) | ({} if changes.get("gated", True) else {"gate": None})
    layer = place(MoE.from_weights(config(**changes), **weights))
    assert_close(layer(X), dense_reference(layer, X, *layer.route(X)))


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_activation_functions(function):
    gate, up = 3 * normal(0, 2, 64)
    activation = Activation(function=function)
    assert_close(activation(gate, up), FUNCTIONS[function](gate.astype(float)) * up)
    assert_close(activation(None, up), FUNCTIONS[function](up.astype(float)))


@pytest.mark.every_jax
def test_a_quantized_layer_with_every_feature_matches_the_reference():
    formats = {"gate": "int2", "up": "nvfp4", "down": "bf16"}
    layer = make_layer(0, *EVERYTHING).quantize(formats, method="nearest")
    weights = layer.weights()
    assert {name: weights[name].format for name in formats} == formats
    assert weights["shared_up"].format == "nvfp4"
    assert_close(layer(X), dense_reference(layer, X, *layer.route(X)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_float_shared_expert_is_right_as_a_dense_matmul(dtype):
    layers = [make_layer(seed, *EVERYTHING, dtype=dtype) for seed in range(2)]
    stack = jmoe.stack(layer.prepare(target="rocm-gfx942") for layer in layers)
    expected = dense_reference(layers[1], X, *layers[1].route(X))
    assert_close(stack(X, 1), expected, 1e-5 if dtype == jnp.float32 else 1e-2)


def test_the_router_bias_moves_both_the_choice_and_the_weights():
    bias = np.log(np.float32([1, 3, 0.5, 0.25]))
    ids, weights = MoE.from_weights(config(), **arrays(), router_bias=bias).route(np.zeros((1, H)))
    assert ids.tolist() == [[1, 0]]
    np.testing.assert_allclose(weights, [[0.75, 0.25]], rtol=1e-6)


def test_the_routed_scale_is_applied_once_and_not_to_the_shared_expert():
    plain = make_layer(0, *SHARED)
    ids, weights = plain.route(X)
    scaled = make_layer(0, *SHARED, routing=Routing(scale=2.5))
    assert_close(scaled(X), dense_reference(plain, X, ids, 2.5 * weights))


def test_a_routing_function_may_leave_slots_empty():
    def first_only(logits, top_k):
        best = logits.argmax(axis=1)
        return jnp.stack([best, jnp.full_like(best, -1)], axis=1), jnp.ones((len(logits), top_k))

    layer = make_layer(routing=Routing(function=first_only, scale=2))
    best = (X @ arrays()["router"]).argmax(axis=1)[:, None]
    assert_close(layer(X), dense_reference(layer, X, best, np.full((5, 1), 2)))


def test_the_limit_clamps_and_the_down_bias_is_inside_the_weight(place):
    layer = make_layer(0, *BIASES, activation=Activation(limit=1))
    zeros = {name: np.zeros_like(array) for name, array in layer.weights().items()}
    biased = zeros | {"down_bias": np.ones((E, H))}
    np.testing.assert_allclose(place(MoE.from_weights(layer.config, **biased))(X), 1, rtol=1e-6)
    fives = np.full((E, WIDTH), 5.0)
    clamped = zeros | {"gate_bias": fives, "up_bias": fives, "down": np.ones((E, WIDTH, H))}
    y = place(MoE.from_weights(layer.config, **clamped))(X)
    np.testing.assert_allclose(y, WIDTH / (1 + np.exp(-1)), rtol=1e-6)


def test_gate_and_up_keep_their_own_expert_scales():
    def ones(k, n, scale):
        codes, scales = np.ones((E, k, n), np.float32), np.ones((E, k // 16, n), np.float32)
        factors = np.full(E, scale, np.float32)
        return jmoe.QuantizedWeights.from_arrays(codes, scales, "nvfp4", expert_scales=factors)

    projections = {"gate": ones(H, WIDTH, 1), "up": ones(H, WIDTH, 2), "down": ones(WIDTH, H, 1)}
    y = MoE.from_weights(config(), **arrays() | projections)(np.full((1, H), 1 / H, np.float32))
    np.testing.assert_allclose(y, WIDTH * 2 / (1 + np.exp(-1)), rtol=1e-6)


def test_ids_out_of_range_contribute_nothing_and_duplicates_add(place):
    layer = place(make_layer(0, *BIASES))
    ids = np.int32([[-1, 0], [E, 1], [2, 2], [-1, -(2**31)], [2**31 - 1, 3]])
    weights = np.where((ids >= 0) & (ids < E), normal(2, 5, 2), np.nan)
    y = layer.run_experts(X, ids, weights)
    assert_close(y, dense_reference(layer, X, ids, weights))
    assert not y[3].any()


def test_ids_of_any_integer_type_are_compared_before_they_are_narrowed():
    ones = jnp.ones((1, 2))
    assert clean_routes(jnp.uint8([[255, 0]]), ones, 256)[0].tolist() == [[255, 0]]
    assert clean_routes(jnp.int8([[-1, 127]]), ones, 256)[0].tolist() == [[256, 127]]
    with jax.enable_x64(True):
        assert clean_routes(jnp.int64([[2**32, 1]]), ones, 4)[0].tolist() == [[4, 1]]


def test_nan_in_a_token_or_an_unused_expert_stays_there(place):
    weights = arrays(0, "router_bias", *BIASES) | {"router_bias": np.float32([0, 0, 0, -1e4])}
    clean = place(MoE.from_weights(config(), **weights))(X)
    for name in ("gate", "up", "down", *BIASES):
        weights[name][3] = np.nan
    layer = place(MoE.from_weights(config(), **weights))
    np.testing.assert_array_equal(layer(X), clean)
    y = np.asarray(layer(np.where(np.arange(5)[:, None] == 2, np.nan, X)))
    assert np.isnan(y[2]).all()
    assert_close(np.delete(y, 2, axis=0), np.delete(clean, 2, axis=0))


def test_zero_tokens_and_tokens_of_zeros(place):
    layer = place(make_layer())
    assert layer(np.zeros((2, 0, H), np.float32)).shape == (2, 0, H)
    assert not layer(np.zeros_like(X)).any()
    assert not layer.run_experts(X, np.zeros((5, 0), int), np.zeros((5, 0))).any()


@pytest.mark.parametrize(("shape", "dtype"), [((H,), jnp.bfloat16), ((1, 5, H), jnp.float16)])
def test_the_result_has_the_shape_and_type_of_x(shape, dtype):
    layer, x = make_layer(dtype=jnp.bfloat16), normal(1, *shape).astype(dtype)
    y, rows = layer(x), x.reshape(-1, H)
    assert (y.shape, y.dtype) == (shape, dtype)
    assert_close(y.reshape(-1, H), dense_reference(layer, rows, *layer.route(rows)), 1e-2)


def test_given_arrays_switch_their_features_on():
    shared = jmoe.SharedExpert(intermediate_size=24, output_gate=True)
    full = config(router_bias=True, selection_bias=True, expert_bias=True, shared_expert=shared)
    assert make_layer(0, *EVERYTHING).config == full
    assert not MoE.from_weights(config(), **arrays() | {"gate": None}).config.gated
    drawn = jax.eval_shape(lambda: MoE(full, rngs=nnx.Rngs(0)))
    assert jax.tree.structure(drawn) == jax.tree.structure(make_layer(0, *EVERYTHING))


def from_weights(layer_config=None, **changes):
    return MoE.from_weights(layer_config or config(), **arrays() | changes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: config(top_k=5), "top_k is 5; it should be at most num_experts, 4"),
        (lambda: config(hidden_size=0), "hidden_size is 0; it should be a positive integer"),
        (lambda: config(num_experts=4.0), "num_experts is 4.0"),
        (lambda: config(dtype=jnp.float16), "dtype is float16; it should be bfloat16 or float32"),
        (lambda: config(dtype=None), "dtype is None"),
        (lambda: config(activation="silu"), "activation is 'silu'; its type should be Activation"),
        (lambda: config(gated=False, activation=Activation(limit=7)), "only gated experts"),
        (
            lambda: config(selection_bias=True, routing=Routing(function=jmoe.SparseMixer())),
            "a routing function would not see it",
        ),
        (lambda: MoE(config()), "rngs is None"),
        (lambda: MoE(config(), rngs=nnx.Rngs(0), mesh="tensor"), "mesh is 'tensor'; its type"),
        (lambda: from_weights(mesh="tensor"), "mesh is 'tensor'; its type"),
        (
            lambda: from_weights(router=normal(0, E, H)),
            r"router has shape \[4, 32\]; it should be \[hidden_size=32, num_experts=4\]",
        ),
        (lambda: from_weights(down=arrays()["up"]), r"down has shape \[4, 32, 16\]"),
        (lambda: from_weights(up=np.ones((E, H, WIDTH), np.int8)), "up has dtype int8"),
        (lambda: from_weights(up="up.npy"), "up is a str; it should be an array"),
        (lambda: from_weights(config(router_bias=True)), "router_bias is None; this layer needs"),
        (lambda: from_weights(config(gated=False)), "gate is given, but"),
        (lambda: from_weights(shared_down=normal(0, 8, H)), "has no shared_up"),
        (lambda: from_weights(shared_up=normal(0, H, 8)), "shared_gate is None"),
        (lambda: make_layer()(X.T), r"x has shape \[32, 5\]; it should be \[..., hidden_size=32\]"),
        (lambda: make_layer()(X.astype(int)), "x has dtype int32"),
        (lambda: make_layer().run_experts(X, X, X), "expert_ids has dtype float32"),
        (lambda: make_layer().run_experts(X, [[0]] * 4, X), r"expert_ids has shape \[4, 1\]"),
        (lambda: make_layer().run_experts(X, [[0]] * 5, X), r"expert_weights has shape \[5, 32\]"),
        (lambda: jmoe.quantize(jmoe.quantize(X[None], "f16"), "int8"), "weights is already f16"),
        (lambda: make_layer().prepare(backend="pallas-tpu", interpret=True), "name its target"),
        (lambda: make_layer().quantize("int5"), "format is 'int5'"),
        (
            lambda: from_weights(gate=np.full((E, H, WIDTH), np.nan)).quantize("int8"),
            "cannot quantize gate: .*expert 0",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
