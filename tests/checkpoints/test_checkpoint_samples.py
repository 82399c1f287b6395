"""Checkpoints that the real tools wrote, against the outputs that transformers computes."""

import json

import jax
import jax.numpy as jnp
import pytest
from checkpoint_support import GRANITE, SAMPLES, SHARED, relative_error
from safetensors.numpy import load_file

import jmoe
from jmoe import aot
from jmoe.backends.targets import parse_target
from jmoe.checkpoints.checkpoint import Checkpoint

# Beside the checkout there may be more cases, and whole ones.
CASES = {
    path.parent.name: path.parent
    for root in (SAMPLES, SHARED / "checkpoints")
    for path in sorted(root.glob("*/case.json"))
}
ACTIVATION_ORDER = {"mixtral_gptq_int4_descact", "qwen3_moe_ct_int4_actorder"}
KERNELS = {"cuda-sm90": "pallas-hopper", "tpu-v6e": "pallas-tpu"}
HOPPER = pytest.param(
    "cuda-sm90",
    marks=pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2"),
)


def layer_of(case):
    return json.loads((CASES[case] / "case.json").read_text())["layer"]


def load(case, **options):
    expected = load_file(CASES[case] / "expected.safetensors")
    return jmoe.load_layer(CASES[case], layer_of(case), **options), expected["x"], expected["y"]


@pytest.mark.parametrize("case", CASES)
def test_xla_matches_transformers(case):
    layer, x, y = load(case, dtype=jnp.float32, backend="xla")
    assert relative_error(layer(x), y) < 1e-5
    assert isinstance(layer.weights()["up"], jmoe.QuantizedWeights) != case.endswith("bf16")


@pytest.mark.parametrize("target", [HOPPER, "tpu-v6e"])
def test_a_kernel_is_selected_unless_inputs_are_reordered(target):
    for case, folder in CASES.items():
        checkpoint = Checkpoint(folder)
        experts = checkpoint.block(layer_of(case)).experts
        formats = {part: str(experts[part][0].format) for part in ("gate", "up", "down")}
        selection = jmoe.select(checkpoint.config, formats, target=target)
        assert selection.backend == ("xla" if case in ACTIVATION_ORDER else KERNELS[target]), case


@pytest.mark.slow
@pytest.mark.parametrize("target", [HOPPER, "tpu-v6e"])
@pytest.mark.parametrize("case", ["gpt_oss_mxfp4", "qwen3_moe_ct_mixed"])
def test_interpreted_kernels_match_transformers(case, target):
    layer, x, y = load(case)
    layer = layer.prepare(target=target, backend=KERNELS[target], interpret=True)
    assert relative_error(layer(x[:2]), y[:2]) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        pytest.param("cuda-sm90", marks=pytest.mark.toolchain("cuda")),
        pytest.param("tpu-v6e", marks=pytest.mark.toolchain("tpu")),
    ],
)
@pytest.mark.parametrize("case", ["gpt_oss_mxfp4", "olmoe_gptq_int2_asym"])
def test_a_loaded_layer_compiles_with_its_kernel(case, target):
    layer, x, _ = load(case)
    layer = layer.prepare(target=target)
    program = aot.compile_for(parse_target(target), lambda layer, x: layer(x), layer, x)
    assert layer.selection.backend == KERNELS[target]
    assert {"cuda-sm90": "mosaic_gpu", "tpu-v6e": "tpu_custom_call"}[target] in program.as_text()


@pytest.mark.slow
@pytest.mark.on_request("models")
@pytest.mark.skipif(not (SHARED / "granite").is_dir(), reason="has no reference outputs")
@pytest.mark.parametrize("index", [0, 11])
def test_granite_matches_transformers(index):
    expected = load_file(SHARED / "granite" / "expected.safetensors")
    layer = jmoe.load_layer(GRANITE, index, dtype=jnp.float32)
    assert relative_error(layer(expected[f"x_{index}"]), expected[f"y_{index}"]) < 1e-5
