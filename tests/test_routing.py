import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_support import arrays, config, normal, sigmoid

import jmoe
from jmoe import GroupLimit, Routing, SparseMixer
from jmoe.routing import route

route = jax.jit(route, static_argnums=(1, 2))


def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def by_the_book(logits, routing, k, bias):
    """One token's `{expert: weight}`."""
    scores = softmax(logits) if routing.score == "softmax" else sigmoid(logits)
    choice = scores + bias
    if limit := routing.group_limit:
        groups = choice.reshape(limit.groups, -1)
        rank = np.sort(groups)[:, -limit.rank_by :].sum(axis=1)
        groups[np.argsort(-rank)[limit.keep :]] = -np.inf
    ids = np.argsort(-choice)[:k]
    total = scores[ids].sum() if routing.normalize else 1
    return dict(zip(ids, routing.scale * scores[ids] / total, strict=True))


@pytest.mark.every_jax
@pytest.mark.parametrize(
    ("routing", "biased"),
    [
        pytest.param(Routing(), False, id="mixtral"),
        pytest.param(Routing(normalize=False), False, id="olmoe"),
        pytest.param(Routing(), True, id="softmax-with-bias"),
        pytest.param(Routing(score="sigmoid", normalize=False), False, id="llama4"),
        pytest.param(
            Routing(normalize=False, scale=16, group_limit=GroupLimit(groups=4, keep=2)),
            False,
            id="deepseek-v2",
        ),
        pytest.param(
            Routing(
                score="sigmoid", scale=2.5, group_limit=GroupLimit(groups=4, keep=2, rank_by=2)
            ),
            True,
            id="deepseek-v3",
        ),
        pytest.param(
            Routing(score="sigmoid", group_limit=GroupLimit(groups=1, keep=1, rank_by=2)),
            True,
            id="glm",
        ),
    ],
)
def test_scores_choose_and_weigh_as_the_model_families_do(routing, biased):
    logits, bias = 2 * normal(0, 64, 16), normal(1, 16) / 4 if biased else None
    ids, weights = map(np.asarray, route(logits, routing, 3, bias))
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    for t, row in enumerate(logits.astype(float)):
        expected = by_the_book(row, routing, 3, bias if biased else 0)
        assert dict(zip(ids[t], weights[t], strict=True)) == pytest.approx(expected, rel=1e-5)


def test_the_sparse_mixer_takes_its_rounds():
    logits = normal(0, 64, 8) / 4 + np.linspace(-2, 2, 64, dtype=np.float32)[:, None]
    logits[0] = 0
    ids, weights = map(np.asarray, route(logits, Routing(function=SparseMixer(jitter=0.1)), 2))
    assert 0.2 < (weights < 0.99).mean() < 0.95
    for t, row in enumerate(logits.astype(float)):
        left = list(range(8))
        for turn in range(2):
            best = max(left, key=lambda j: row[j])
            near = [j for j in left if row[best] - row[j] <= 0.2 * max(abs(row[j]), row[best])]
            assert ids[t, turn] == best
            assert weights[t, turn] == pytest.approx(softmax(row[near])[near.index(best)], rel=1e-5)
            left.remove(best)


@pytest.mark.parametrize("bias", [None, np.zeros(4, np.float32)])
def test_sigmoids_that_all_underflow_still_normalize(bias):
    _, weights = route(np.full((1, 4), -110, np.float32), Routing(score="sigmoid"), 2, bias)
    np.testing.assert_allclose(weights, [[0.5, 0.5]])


def test_saturated_sigmoids_are_still_told_apart():
    ids, _ = route(np.float32([[20, 30, 25]]), Routing(score="sigmoid", normalize=False), 1)
    assert ids.tolist() == [[1]]


def test_the_selection_bias_stays_float32_in_a_bfloat16_layer():
    weights = {name: a.astype(jnp.bfloat16) for name, a in arrays().items()}
    layer = jmoe.MoE.from_weights(
        config(top_k=1, routing=Routing(score="sigmoid"), dtype=jnp.bfloat16),
        **weights,
        selection_bias=np.float32([7.0, 7.01, 0, 0]),
    )
    assert layer.route(jnp.zeros((1, 32), jnp.bfloat16))[0].tolist() == [[1]]


def test_a_masked_group_loses_even_to_negative_scores():
    routing = Routing(score="sigmoid", group_limit=GroupLimit(groups=2, keep=1))
    ids, _ = route(np.float32([[0, 0, 1, 2]]), routing, 2, np.full(4, -2, np.float32))
    assert ids.tolist() == [[3, 2]]


@pytest.mark.parametrize(
    "routing",
    [Routing(), Routing(group_limit=GroupLimit(groups=2, keep=1)), Routing(function=SparseMixer())],
)
def test_ids_stay_in_range_for_a_nan_token(routing):
    ids, _ = route(np.float32([[np.nan] * 4, [np.inf, -np.inf, np.nan, 0]]), routing, 2)
    assert set(np.asarray(ids).ravel()) <= {0, 1, 2, 3}


def test_the_router_sees_x_before_any_cast():
    router = np.zeros((32, 4), np.float32)
    router[0, 0] = router[1, 1] = 1
    x = np.zeros((1, 32), np.float32)
    x[0, :2] = 1, 1 + 2**-12
    weights = arrays() | {"router": router.astype(jnp.bfloat16)}
    layer = jmoe.MoE.from_weights(config(top_k=1, dtype=jnp.bfloat16), **weights)
    assert layer.route(x)[0].tolist() == [[1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Routing(score="tanh"), "score is 'tanh'"),
        (lambda: Routing(scale=np.nan), "scale is nan"),
        (lambda: Routing(group_limit=4), "group_limit is 4; its type should be GroupLimit"),
        (lambda: Routing(function="top"), "function is 'top'"),
        (lambda: Routing(function=SparseMixer(), score="sigmoid"), "function takes its place"),
        (lambda: SparseMixer(jitter=-1), "jitter is -1"),
        (lambda: GroupLimit(groups=2, keep=3), "keep is 3"),
        (lambda: GroupLimit(groups=0, keep=1), "groups is 0"),
        (lambda: GroupLimit(groups=3, keep=1).check(8, 2), "should divide num_experts, 8"),
        (lambda: GroupLimit(groups=4, keep=1).check(8, 3), "top_k is 3; .* at most the 2 experts"),
        (lambda: GroupLimit(groups=8, keep=4, rank_by=2).check(8, 2), "rank_by is 2"),
        (
            lambda: route(normal(0, 3, 4), Routing(function=lambda x, k: jax.lax.top_k(x, k)), 2),
            "routing function's ids has dtype float32",
        ),
        (
            lambda: route(normal(0, 3, 4), Routing(function=lambda x, k: (x.astype(int), x)), 2),
            r"has shape \[3, 4\]; it should be \[tokens=3, top_k=2\]",
        ),
    ],
)
def test_bad_routing_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
