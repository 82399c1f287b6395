"""Calls outside `jit` with ever new token counts, each of which would otherwise keep a program."""

import collections
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_support import SHARED, E, H, assert_close, dense_reference, make_layer, normal

import jmoe
from jmoe.ops import eager

pytestmark = pytest.mark.unoptimized

X, W = normal(0, 4096, H), normal(1, 2, H, 8)
IDS = np.random.default_rng(0).integers(-1, E, (len(X), 2))
SHARES = np.abs(normal(2, len(X), 2))
# Each gives a row for each token, or a sum over them.
CALLS = {
    "layer": lambda layer, stack, n: layer(X[:n]),
    "route": lambda layer, stack, n: layer.route(X[:n])[1],
    "run_experts": lambda layer, stack, n: layer.run_experts(X[:n], IDS[:n], SHARES[:n]),
    "stack": lambda layer, stack, n: stack(X[:n], 1),
    "grouped_matmul": lambda layer, stack, n: jmoe.grouped_matmul(X[:n], W, np.int32([9, 10**6])),
    "router_stats": lambda layer, stack, n: layer.router_stats(X[:n]).tokens_per_expert,
    "tokens_per_expert": lambda layer, stack, n: jmoe.tokens_per_expert(IDS[:n, 0], E),
}


@pytest.fixture(autouse=True)
def _one_exact_shape(monkeypatch):
    monkeypatch.setattr(eager, "EXACT_SHAPES", 1)
    for name in ("_exact", "_kept"):
        monkeypatch.setattr(eager, name, collections.defaultdict(set))


@pytest.fixture(scope="module")
def layer():
    return make_layer(0, *SHARED)


def programs():
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.parametrize("name", CALLS)
def test_two_thousand_token_counts_share_a_program(layer, name):
    stack = jmoe.stack([layer, layer])
    whole = np.asarray(CALLS[name](layer, stack, len(X)))
    CALLS[name](layer, stack, len(X) - 1)
    before = programs()
    # Counts from one bucket; all of them where a call costs least.
    for n in range(2096, 4096, 1 if name == "tokens_per_expert" else 499):
        y = np.asarray(CALLS[name](layer, stack, n))
        if name == "tokens_per_expert":
            assert y.tolist() == np.bincount(IDS[:n, 0] + 1)[1:].tolist()
        elif name == "router_stats":
            assert y.sum() == 2 * n
        else:
            assert y.shape == whole[:n].shape and np.abs(y - whole[:n]).max() < 1e-4
    assert programs() <= before


def test_buckets_are_few_and_a_shape_keeps_its_answer():
    def rows(*shape):
        padding = eager.padding_for(jax.jit, "owner", shape, ())
        return padding and padding.rows

    assert [rows(7), rows(7), rows(1), rows(0), rows(2, 3), rows(7)] == [None] * 4 + [8, None]
    buckets = {n: rows(n) for n in range(8, 20_000)}
    assert all(n <= bucket < min(2 * n, n + 4096) for n, bucket in buckets.items())
    assert len(set(buckets.values())) == 14


@pytest.mark.every_jax
def test_a_padded_batch_keeps_its_shape_type_mask_and_device(layer):
    layer.router_stats(X[:2]), layer(X[:2])
    device = jax.devices("cpu")[1]
    x = jax.device_put(X[:6].astype(jnp.bfloat16).reshape(2, 3, H), device)
    mask = np.int32([[1, 0, 2], [1, 1, 0]])
    y = layer(x, mask=mask)
    assert (y.shape, y.dtype, y.devices()) == (x.shape, x.dtype, {device})
    rows = np.asarray(x).reshape(6, H)
    expected = dense_reference(layer, rows, *layer.route(rows)) * (mask != 0).reshape(6, 1)
    assert_close(np.asarray(y).reshape(6, H), expected, 1e-2)
    exact = jax.jit(lambda: layer.router_stats(x, mask=mask))()  # Constants, and yet traced.
    jax.tree.map(assert_close, layer.router_stats(x, mask=mask), exact)


@pytest.mark.every_jax
@pytest.mark.parametrize("where", ["mesh", "grad"])
def test_programs_that_cannot_be_shared_are_dropped(layer, where, monkeypatch):
    monkeypatch.setattr(eager, "KEPT_SHAPES", 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("expert",))
    spread = jmoe.MoE.from_weights(layer.config, **layer.weights(), mesh=mesh)

    def programs_after(n):
        if where == "mesh":
            spread.route(X[:n])
        else:
            y, pull = jax.vjp(lambda x: jmoe.grouped_matmul(x, W, np.int32([1, 2])), X[:n])
            pull(y)
        gc.collect()
        return programs()

    counts = [programs_after(n) for n in range(3, 8)]
    assert counts[4] <= counts[2] < counts[3]
