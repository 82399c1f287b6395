"""tpu-inference's own weight processing and `fused_moe_func`, with the plugin.

vllm, torch and torchax are stubs: the layer imports them, and uses them only to log.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import logging
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from serving_support import need, relative_error

from jmoe.backends.targets import parse_target
from jmoe.export.preparing import lowering_for
from jmoe.serving import tpu_inference as plugin

need("tpu-inference", "tpu-inference")
pytestmark = pytest.mark.slow


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("vllm", "torch", "torchax"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, Tensor=type("Tensor", (), {}), __path__=[])

    def exec_module(self, module):
        pass


sys.meta_path.append(Stubs())

from tpu_inference.layers.common import fused_moe_gmm  # noqa: E402
from tpu_inference.layers.common.moe import MoEBackend  # noqa: E402
from tpu_inference.layers.common.process_weights import moe_weights  # noqa: E402

from jmoe.aot import tpu as aot_tpu  # noqa: E402
from jmoe.backends import tpu  # noqa: E402

ORIGINAL = fused_moe_gmm.gmm_wrapper
(ENTRY_POINT,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="jmoe")
EXPERTS, HIDDEN, WIDTH, TOKENS, TOP_K = 4, 256, 192, 24, 2  # The stack pads a share of the width.


@pytest.fixture(autouse=True)
def unplugged(monkeypatch):
    monkeypatch.setattr(fused_moe_gmm, "gmm_wrapper", ORIGINAL)
    fused_moe_gmm.fused_moe_func.clear_cache()
    plugin.log_once.cache_clear()


def as_the_stack_holds(weights, use_ep, shards):
    backend = MoEBackend.GMM_EP if use_ep else MoEBackend.GMM_TP
    return moe_weights.process_moe_weights(weights, backend, w13_reorder_size=shards)


def layer(mesh, use_ep, top_k, activation="silu"):
    def run(x, w, logits):
        arrays = w.w13_weight, w.w2_weight, w.w13_weight_scale, w.w2_weight_scale
        options = top_k, True, mesh, use_ep, activation, "softmax"
        return fused_moe_gmm.fused_moe_func(x, *arrays, w.w13_bias, w.w2_bias, logits, *options)

    return run


def projection(rng, n, k, dtype, group, biased):
    """`[E, n, k]` codes, their scales and biases as in a checkpoint; then the float64 weights."""
    limit = {"int4": 7, "int8": 127, "float4_e2m1fn": 6}.get(jnp.dtype(dtype).name, 16)
    codes = rng.uniform(-limit, limit, (EXPERTS, n, k)).astype(np.float32).astype(dtype)
    scales = rng.uniform(1, 3, (EXPERTS, n, k // min(group, k))) / limit / k**0.5
    scales = scales.astype(np.float32)
    values = codes.astype(np.float64) * scales.repeat(min(group, k), axis=2)
    if dtype == jnp.bfloat16:
        codes, scales = values.astype(dtype), None
        values = codes.astype(np.float64)
    bias = rng.standard_normal((EXPERTS, n), np.float32) if biased else None
    return jax.tree.map(jnp.asarray, (codes, scales, bias)), (values, bias)


ACTIVATIONS = {
    "silu": lambda g, u: g / (1 + np.exp(-g)) * u,
    "gelu": lambda g, u: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    "swigluoai": lambda g, u: (g := g.clip(max=7)) / (1 + np.exp(-1.702 * g)) * (u.clip(-7, 7) + 1),
    "silu_and_mul_with_clamp": lambda g, u: ACTIVATIONS["silu"](g.clip(max=10), u.clip(-10, 10)),
}


def reference(x, logits, first, second, activation):
    def project(rows, expert, values, bias):
        return rows @ values[expert].T + (0 if bias is None else bias[expert])

    chosen = logits >= np.sort(logits, axis=1)[:, -TOP_K, None]
    shares = np.exp(logits) * chosen / (np.exp(logits) * chosen).sum(axis=1, keepdims=True)
    y = 0
    for expert in range(EXPERTS):
        gate, up = np.split(project(x.astype(np.float64), expert, *first), 2, axis=1)
        y += shares[:, expert, None] * project(ACTIVATIONS[activation](gate, up), expert, *second)
    return y


@pytest.mark.parametrize("use_ep", [False, True], ids=["tensor", "expert"])
@pytest.mark.parametrize(
    ("dtype", "group", "biased", "activation"),
    [
        (jnp.int4, 32, False, "silu"),
        (jnp.float8_e4m3fn, HIDDEN, False, "silu_and_mul_with_clamp"),
        (jnp.float4_e2m1fn, 16, True, "swigluoai"),
        (jnp.bfloat16, HIDDEN, True, "gelu"),
    ],
)
def test_its_layer_matches_numpy(caplog, use_ep, dtype, group, biased, activation):
    rng = np.random.default_rng(0)
    held_first, first = projection(rng, 2 * WIDTH, HIDDEN, dtype, group, biased)
    held_second, second = projection(rng, HIDDEN, WIDTH, dtype, group, biased)
    weights = as_the_stack_holds(moe_weights.FusedMoEWeights(*held_first, *held_second), use_ep, 2)
    x = (5 * rng.standard_normal((TOKENS, HIDDEN))).astype(jnp.bfloat16)  # It reaches the clamps.
    logits = rng.standard_normal((TOKENS, EXPERTS), np.float32)
    logits[:, 1] = -30  # An expert with no rows.

    plugin.install(interpret="tpu-v6e")
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("data", "model"))
    # With no SparseCore, the stack gathers rows in XLA.
    chip = mock.patch.object(pltpu, "get_tpu_info", return_value=mock.Mock(sparse_core=None))
    with chip, tpu.BACKEND.interpreter_faults(), caplog.at_level(logging.INFO, "vllm.jmoe"):
        y = np.asarray(layer(mesh, use_ep, TOP_K, activation)(x, weights, logits))
    assert relative_error(y, reference(x, logits, first, second, activation)) < 1e-2
    assert [message.count("selected, interpreted") for message in caplog.messages] == [1, 1]


def lower_qwen3(dtype, group, use_ep, tokens, generation="v6e", activation="silu", devices=None):
    """Qwen3-30B-A3B's layer on four chips, with its weights where the stack would put them.

    Without `devices`, it needs no libtpu, and cannot be compiled.
    """
    if devices:
        mesh = jax.sharding.Mesh(np.reshape(devices, (1, 4)), ("data", "model"))
        abstract = mesh.abstract_mesh
    else:
        with lowering_for(parse_target(f"tpu-{generation}")):
            chip = jax.sharding.get_abstract_mesh().abstract_device
        axes = (1, 4), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2
        mesh = abstract = jax.sharding.AbstractMesh(*axes, abstract_device=chip)

    def shapes(n, k):
        scales = jax.ShapeDtypeStruct((128, n, k // min(group, k)), jnp.float32)
        return jax.ShapeDtypeStruct((128, n, k), dtype), scales, None

    def placed(array, sharding=None):
        sharding = sharding or jax.NamedSharding(mesh, jax.P())
        return array and jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    weights = moe_weights.FusedMoEWeights(*shapes(2 * 768, 2048), *shapes(2048, 768))
    weights = jax.eval_shape(lambda w: as_the_stack_holds(w, use_ep, 4), weights)
    backend = MoEBackend.GMM_EP if use_ep else MoEBackend.GMM_TP
    splits = moe_weights._get_moe_weight_shardings(weights, backend, mesh)
    weights = type(weights)(*map(placed, vars(weights).values(), vars(splits).values()))
    x, logits = (placed(jax.ShapeDtypeStruct((tokens, n), jnp.bfloat16)) for n in (2048, 128))
    counted = mock.patch.object(type(abstract), "devices", np.empty((1, 4)))  # The stack asks.
    with jax.sharding.use_abstract_mesh(abstract), counted:
        traced = jax.jit(layer(mesh, use_ep, 8, activation)).trace(x, weights, logits)
        return traced.lower(lowering_platforms=("tpu",))


def kernels(lowered):
    names = re.findall(r'@tpu_custom_call.*kernel_name = "([^"]+)"', lowered.as_text())
    return sorted(name for name in names if re.match("gmm|grouped", name))


@pytest.fixture
def turned_on(monkeypatch):
    monkeypatch.setenv("JMOE_TPU_INFERENCE", "1")
    for _ in range(2):  # vLLM may load its plugins more than once.
        ENTRY_POINT.load()()


real_layers = pytest.mark.parametrize(
    ("generation", "dtype", "element", "group", "use_ep", "tokens"),
    [
        ("v6e", jnp.int4, "int4", 32, False, 16),
        ("v6e", jnp.int4, "int4", 128, True, 1024),
        ("v6e", jnp.float8_e4m3fn, "e4m3", 2048, False, 1024),
        ("v6e", jnp.float8_e4m3fn, "e4m3", 128, True, 16),
        ("v6e", jnp.float4_e2m1fn, "e2m1", 16, True, 16),
        ("v7", jnp.float4_e2m1fn, "e2m1", 32, False, 16),
    ],
)


@real_layers
def test_it_lowers_with_our_kernel_on_the_weights_as_they_are(
    turned_on, generation, dtype, element, group, use_ep, tokens
):
    lowered = lower_qwen3(dtype, group, use_ep, tokens, generation)
    assert kernels(lowered) == [f"grouped_matmul_{element}", f"grouped_matmul_{element}_{element}"]
    stack = r"tensor<(?:32|128)x\d+x(?:1x)?\d{3,}x[a-z]"
    assert len(re.findall(stack, re.search(r"@main\(.*", lowered.as_text())[0])) == 4
    assert re.findall(rf"= (\S+) .*-> {stack}", lowered.as_text()) == []  # No operation makes one.


@pytest.mark.toolchain("tpu")
@real_layers
def test_it_compiles_with_our_kernel_and_moves_no_weights(
    turned_on, generation, dtype, element, group, use_ep, tokens
):
    devices = aot_tpu.absent_devices(parse_target(f"tpu-{generation}"), 4)
    lowered = lower_qwen3(dtype, group, use_ep, tokens, devices=devices)
    assert kernels(lowered) == [f"grouped_matmul_{element}", f"grouped_matmul_{element}_{element}"]
    compiled = lowered.compile()
    stacks = rf"= \w+\[{32 if use_ep else 128},\d+,(?:1,)?\d{{3,}}\]\S* (\S+?)\("
    assert re.findall(stacks, compiled.as_text()) == ["parameter"] * 4
    rows = tokens * 8 * 2 * (3 * 2048 + 768)
    assert compiled.memory_analysis().temp_size_in_bytes < rows + 2**21


def test_unless_it_is_turned_on_the_stack_keeps_its_own_kernel(monkeypatch):
    monkeypatch.delenv("JMOE_TPU_INFERENCE", raising=False)
    ENTRY_POINT.load()()
    assert fused_moe_gmm.gmm_wrapper is ORIGINAL
    assert [name[:6] for name in kernels(lower_qwen3(jnp.int4, 128, True, 16))] == ["gmm_v2"] * 2


def test_what_the_kernel_cannot_do_stays_with_the_stack_and_is_logged(turned_on, caplog):
    lowered = lower_qwen3(jnp.int4, 128, True, 16, activation="situ:4:none")
    assert [name[:6] for name in kernels(lowered)] == ["gmm_v2", "groupe"]
    assert "to tpu-inference: it has no activation 'situ:4:none'" in caplog.text
