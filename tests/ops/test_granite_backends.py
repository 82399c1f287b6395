"""A real layer gives one answer on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.backends.registry import get_backend
from jmoe.conformance.case import compare

pytestmark = [pytest.mark.slow, pytest.mark.on_request("models")]
needs_new_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need JAX 0.11.2"
)


@functools.cache
def granite():
    return jmoe.load_layer("ibm-granite/granite-3.1-1b-a400m-instruct", layer=0)


@functools.cache
def tokens():
    """Three that differ only where the router is blind: interpreting each expert takes seconds."""
    x = np.random.default_rng(0).standard_normal((3, 1024))
    seen, _ = np.linalg.qr(np.asarray(granite().weights()["router"]).astype(np.float64))
    return jnp.asarray(x + (x[0] - x) @ seen @ seen.T, jnp.bfloat16)


@pytest.fixture(scope="module", params=["fp8", "nvfp4", "int4"])
def layer(request):
    return granite().quantize(request.param, method="nearest", backend="xla")


def first_choice(layer, x):
    ids, weights = layer.route(x)
    return layer.run_experts(x, ids[:, :1], weights[:, :1])


@pytest.mark.parametrize(
    ("backend", "target", "call"),
    [
        ("pallas-tpu", "tpu-v6e", jmoe.MoE.__call__),
        pytest.param("pallas-hopper", "cuda-sm90", first_choice, marks=needs_new_jax),
        pytest.param(
            "pallas-hopper",
            "cuda-sm90",
            jmoe.MoE.__call__,
            marks=[needs_new_jax, pytest.mark.exhaustive],
        ),
    ],
)
def test_an_interpreted_kernel_agrees_with_xla(layer, backend, target, call):
    expected = np.asarray(call(layer, tokens())).astype(np.float64)
    prepared = layer.prepare(target=target, backend=backend, interpret=True)
    with get_backend(backend).interpreter_faults():
        y = np.asarray(call(prepared, tokens()))
    assert np.linalg.norm(expected) > 0
    assert compare(y, expected, 1e-2) <= 1e-2
