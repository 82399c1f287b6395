"""What a server needs of the layer: padding, batch independence, and no late compilation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import (
    EVERYTHING,
    TOP_K,
    E,
    H,
    Mirror,
    assert_close,
    dense_reference,
    make_layer,
    normal,
    quickly,
    random_layer,
)

pytestmark = pytest.mark.unoptimized

X = normal(1, 40, H)
REAL = np.arange(len(X)) % 4 == 1


def padded(filler):
    return np.where(REAL[:, None], X, np.float32(filler))


def test_padding_reaches_no_expert_and_no_real_token():
    rows = []

    class Counts(Mirror):
        def grouped_matmul(self, x, weights, groups, *rest):
            jax.debug.callback(lambda b: rows.append(int(b[-1] - b[0])), groups.bounds)
            return super().grouped_matmul(x, weights, groups, *rest)

    layer = make_layer(0, *EVERYTHING).quantize("int8")
    counted = layer.prepare(backend=Counts(), interpret=True)
    run = quickly(lambda layer, x, mask: layer(x, mask=mask))
    y = np.asarray(run(counted, padded(np.nan), REAL))
    jax.effects_barrier()
    assert sorted(rows) == 3 * [REAL.sum()] + 3 * [TOP_K * REAL.sum()]  # Shared, and routed.
    assert_close(y[REAL], dense_reference(layer, X[REAL], *layer.route(X[REAL])))
    assert not y[~REAL].any()
    for filler in (0, np.inf, 1e30):
        np.testing.assert_array_equal(run(counted, padded(filler), REAL), y)


def test_padding_reaches_no_gradient():
    def loss(layer, x):
        stats = layer.router_stats(x, mask=REAL)
        y = layer(x.reshape(4, -1, H), mask=REAL.reshape(4, -1).astype(np.int32))
        return jnp.sin(y).sum() + stats.load_balancing_loss + stats.z_loss

    layer, gradients = make_layer(0, "down_bias"), quickly(nnx.grad(loss, argnums=(0, 1)))
    dirty, clean = (jax.tree.leaves(gradients(layer, x)) for x in (padded(np.nan), X))
    assert all(np.isfinite(a).all() and np.any(a) for a in dirty)
    np.testing.assert_equal(*jax.device_get([dirty, clean]))
    assert not np.asarray(dirty[-1])[~REAL].any()


def test_given_routes_can_be_masked_too():
    layer, ids = make_layer(0, *EVERYTHING), np.tile([0, 3], (len(X), 1))
    weights = np.where(REAL[:, None], normal(2, *ids.shape), np.nan)
    y = quickly(lambda layer: layer.run_experts(padded(np.nan), ids, weights, mask=REAL))(layer)
    assert_close(y, np.where(REAL[:, None], dense_reference(layer, X, ids, weights), 0))


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4")


@pytest.fixture(scope="module")
def compiled(layer):
    """One bucket streams its experts' codes, and the other expands them."""
    return layer.compile([40, 2], stats=True)


@pytest.mark.every_jax
def test_no_batch_size_compiles_anything_and_none_changes_a_token(layer, compiled, caplog):
    ids, weights = layer.route(X)
    expected = dense_reference(layer, X, ids, weights)
    batches = [slice(start, start + size) for size in (0, 1, 2, 3, 17, 39) for start in (0, 1)]
    inputs = [jax.device_put(X[batch]) for batch in batches]
    masks = [jax.device_put(REAL), jax.device_put(REAL.astype(np.int32)), REAL.tolist()]
    with jax.log_compiles():
        results = [compiled(x) for x in inputs]
        masked = [compiled(padded(np.nan).astype(float), mask=mask) for mask in masks]
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x)(X)
        assert "Compiling" in caplog.text

    assert compiled.buckets == (2, 40)
    for batch, (y, stats) in zip(batches, results, strict=True):
        assert isinstance(y, jax.Array)
        assert_close(y, expected[batch])
        load = np.bincount(np.asarray(ids)[batch].ravel(), minlength=E)
        np.testing.assert_array_equal(stats.tokens_per_expert, load)
    for y, _ in masked:
        assert_close(y, expected * REAL[:, None])


def test_a_tokens_experts_do_not_depend_on_its_neighbours(compiled):
    crowds = X, X[::-1], np.broadcast_to(X[7], X.shape), np.full_like(X, np.nan)
    first, *others = (compiled(np.concatenate([X[7:8], crowd[1:]]))[0][0] for crowd in crowds)
    for y in others:
        assert_close(y, first, 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer, run: layer(X, mask=REAL[:5]), r"mask has shape \[5\]; it should be \[40\]"),
        (lambda layer, run: layer(X, mask=REAL * 1.0), "mask has dtype float32"),
        (lambda layer, run: run(X, mask=REAL[:5]), r"mask has shape \[5\]"),
        (lambda layer, run: run(normal(0, 41, H)), "41 tokens; the largest bucket is 40"),
        (lambda layer, run: run(X.astype(np.float16)), "float16; .* compiled for float32"),
        (lambda layer, run: run(X.T), r"x has shape \[32, 40\]"),
        (lambda layer, run: layer.compile([]), "buckets is empty"),
        (lambda layer, run: layer.compile([8, 0]), r"buckets\[1\] is 0"),
        (lambda layer, run: layer.compile([8], dtype=int), "x has dtype int32"),
    ],
)
def test_bad_arguments_are_named(layer, compiled, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(layer, compiled)
