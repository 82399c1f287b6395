"""Both GPU backends in the interpreter, which checks every access for races."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.backends import tuning
from jmoe.backends.registry import get_backend
from jmoe.conformance import FORMATS, GROUPS, check_backend
from jmoe.formats.random import random_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.unoptimized,
    pytest.mark.timeout(600),
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
]

TARGETS = {"pallas-hopper": "cuda-sm90", "pallas-mma": "cuda-sm86"}
SUPPORTED = [f for f in FORMATS if not f.endswith("perm")]


def conform(backend, formats, cases):
    results = check_backend(
        backend,
        target=TARGETS[backend],
        interpret=True,
        formats=formats,
        dtypes=["bfloat16"],
        cases=cases,
    )
    assert {result.status for result in results} == {"passed"}


@pytest.mark.on_request("interpreters")
@pytest.mark.parametrize("format", SUPPORTED)
def test_hopper_formats(format):
    quick = ["formats/every_code", "formats/extreme_zero_points", "formats/pack_and_unpack"]
    conform("pallas-hopper", [format], "formats" if format == "nvfp4" else quick)


@pytest.mark.on_request("interpreters")
@pytest.mark.parametrize("group", [g for g in GROUPS if g not in ("formats", "large")])
def test_hopper_cases(group):
    conform("pallas-hopper", ["fp8" if group == "features" else "int4"], group)


# The backends share their layout, decoders and schedule, so mma takes fewer cases.
@pytest.mark.on_request("interpreters")
@pytest.mark.parametrize("format", SUPPORTED)
def test_mma_formats(format):
    conform("pallas-mma", [format], ["formats/every_code", "formats/extreme_zero_points"])


@pytest.mark.on_request("interpreters")
def test_mma_cases():
    routing = [  # These share one program, as do the two with biases.
        "routing/every_expert",
        "routing/one_expert_twice_for_every_token",
        "routing/ids_that_name_no_expert",
        "routing/only_padding",
        "routing/nan_tokens_and_experts_touch_no_others",
        "routing/no_tokens",
    ]
    biases = [
        "features/biases_alpha_beta_and_limit",
        "features/down_bias_is_inside_the_routing_weight",
    ]
    conform("pallas-mma", ["nvfp4"], ["groups", "formats/layer", *routing, *biases])


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", SUPPORTED)
@pytest.mark.parametrize("backend", TARGETS)
def test_every_case_of_every_format(backend, format):
    conform(backend, [format], "formats")


@pytest.mark.every_jax
@pytest.mark.parametrize("backend", TARGETS)
def test_a_format_outside_the_suite(backend):
    conform(backend, ["int4-g48-asym"], "formats/every_code")


def multiply(sizes, k=384):
    """A grouped matmul that has not been traced before, and its error."""
    jax.clear_caches()
    weights = jmoe.QuantizedWeights(random_weights(jax.random.key(0), "int4", (len(sizes), k, 448)))
    x = np.random.default_rng(0).standard_normal((sum(sizes), k)).astype(jnp.bfloat16)
    prepared = weights.prepare(target="cuda-sm90", backend="pallas-hopper", interpret=True)
    with get_backend("pallas-hopper").interpreter_faults():
        y = np.asarray(jmoe.grouped_matmul(x, prepared, np.array(sizes)), np.float32)
    matrices = np.asarray(jmoe.dequantize(weights)).repeat(sizes, axis=0)
    expected = np.einsum("mk,mkn->mn", x.astype(np.float32), matrices)
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("shape", "sizes", "k"),
    [("1x1", [3, 19], 384), ("3x2", [3, 19], 384), ("4x1 along K", [2], 1100)],
)
def test_tilings_that_small_problems_do_not_pick(monkeypatch, shape, sizes, k):
    def choose(key, candidates, context):
        if key.endswith("heights"):
            return min(candidates)
        return next(tiling for tiling in candidates if str(tiling).startswith(f"{shape},"))

    monkeypatch.setattr(tuning, "choose", choose)
    assert multiply(sizes, k) < 4e-3


@pytest.mark.every_jax
def test_a_missing_fence_is_reported(monkeypatch):
    # From JAX 0.12, the interpreter raises by itself.
    reported = pytest.raises((AssertionError, RuntimeError), match=r"found a race|RACE DETECTED")
    with monkeypatch.context() as patch, reported:
        patch.setattr("pallas_kernels.gpu.interpreted.Interpreted.fence", lambda self: None)
        multiply([2, 2, 2])
    assert multiply([2, 2, 2]) < 4e-3  # The race leaves nothing behind.
