"""Whole layers through the real TPU compiler, from their shapes alone."""

import dataclasses
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from jmoe.aot import compile_for
from jmoe.backends.targets import parse_target
from jmoe.bench.shapes import shape_config
from jmoe.conformance import FORMATS
from jmoe.ops.batching import SCRATCH_LIMIT
from pallas_kernels.tpu.chips import CHIPS

pytestmark = [pytest.mark.slow, pytest.mark.toolchain("tpu")]

QWEN, GPT_OSS = shape_config("qwen3-30b-a3b"), shape_config("gpt-oss-20b")
SMALL = jmoe.MoEConfig(hidden_size=288, intermediate_size=160, num_experts=8, top_k=2)


def compile_layer(config, format, generation, tokens, *, backend="pallas-tpu", layers=None):
    """The program of one layer, or of a scan over a stack of `layers`."""
    target = parse_target(f"tpu-{generation}")

    def build():
        layer = jmoe.MoE(config, rngs=nnx.Rngs(0)).quantize(format, method="nearest")
        layer = layer.prepare(target=target, backend=backend)
        return jmoe.stack([layer] * layers) if layers else layer

    def run(module, x):
        if layers is None:
            return module(x)
        return jax.lax.scan(lambda x, i: (x + module(x, i), None), x, jnp.arange(layers))[0]

    x = jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.bfloat16)
    compiled = compile_for(target, run, jax.eval_shape(build), x)
    kernels = compiled.as_text().count('custom_call_target="tpu_custom_call"')
    assert kernels == (2 if backend == "pallas-tpu" else 0)
    return compiled


def scratch(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def check_no_copy(compiled, config, tokens, layers=1):
    """Scratch is what the rows need, and no instruction but a parameter has a weight's shape."""
    # Each choice has four bfloat16 rows: input, hidden, and output sorted and unsorted.
    rows = tokens * config.top_k * 2 * (3 * config.hidden_size + config.intermediate_size)
    assert scratch(compiled) <= 1.07 * rows + 8 * 2**20  # Tiles pad 2880 to 3072.
    stack = rf"= s32\[({layers * config.num_experts},\d+,\d+)\]\S* (\S+?)\("
    made = set(re.findall(stack, compiled.as_text()))
    weights = {",".join(map(str, leaf.shape)) for leaf in jax.tree.leaves(compiled.args_info)}
    assert {op for shape, op in made if shape in weights} - {"get-tuple-element"} == {"parameter"}


def real_layers():
    """Each generation meets each format and token count, and the two shapes take turns.

    With JMOE_FULL_MATRIX=1 it is every combination, which takes six times as long.
    """
    axes = [QWEN, GPT_OSS], ["fp8", "nvfp4", "int4"], list(CHIPS), [1, 64, 4096]
    for indices in itertools.product(*(range(len(axis)) for axis in axes)):
        shape, format, generation, tokens = indices
        in_turn = format == (generation + tokens) % 3 and shape == (generation + tokens) % 2
        if in_turn or os.environ.get("JMOE_FULL_MATRIX"):
            case = [axis[index] for axis, index in zip(axes, indices, strict=True)]
            yield pytest.param(
                *case, id="-".join([("qwen3", "gpt-oss")[shape], *map(str, case[1:])])
            )


@pytest.mark.parametrize(("config", "format", "generation", "tokens"), list(real_layers()))
def test_a_real_layer_compiles_and_copies_no_weights(config, format, generation, tokens):
    check_no_copy(compile_layer(config, format, generation, tokens), config, tokens)


@pytest.mark.parametrize("generation", ["v4", "v5e", "v6e", "v7"])
@pytest.mark.parametrize("first", range(5))
def test_every_format_and_activation_compiles(first, generation):
    """Three formats to a layer. v5p has the instructions of v5e."""
    formats = [*(format for format in FORMATS if "perm" not in format)][first::5]
    function = ["silu", "gelu", "gelu_tanh", "relu", "relu2"][first]
    config = dataclasses.replace(SMALL, activation=jmoe.Activation(function=function))
    compile_layer(config, dict(zip(["gate", "up", "down"], formats, strict=True)), generation, 16)


@pytest.mark.every_jax
def test_a_scan_over_48_layers_copies_no_weights():
    check_no_copy(compile_layer(QWEN, "nvfp4", "v6e", 16, layers=48), QWEN, 16, layers=48)


def test_scratch_is_bounded_at_131072_tokens():
    assert scratch(compile_layer(QWEN, "int4", "v6e", 131072)) <= SCRATCH_LIMIT


@pytest.mark.parametrize(("format", "hidden_size"), [("bf16", 12928), ("nvfp4", 15232)])
def test_the_deepest_tiles_that_v4_accepts_fit_its_vmem(format, hidden_size):
    config = dataclasses.replace(SMALL, hidden_size=hidden_size, intermediate_size=128)
    compile_layer(config, format, "v4", 512)


def test_it_compiles_with_64_bit_types_and_the_highest_precision_as_defaults():
    with jax.enable_x64(), jax.default_matmul_precision("highest"):
        compile_layer(dataclasses.replace(SMALL, expert_bias=True), "nvfp4", "v6e", 512)


@pytest.mark.parametrize(("format", "tokens"), [("int4", 1), ("nvfp4", 64)])
def test_xla_copies_no_weights_either(format, tokens):
    compiled = compile_layer(QWEN, format, "v6e", tokens, backend="xla")
    one_projection = compiled.memory_analysis().argument_size_in_bytes / 3
    assert scratch(compiled) < one_projection / 2


def test_scheduled_cycles_stay_within_their_goals():
    """Unlike a timing, the compiler's schedule is the same on every run."""
    goals = {
        "fp8": {"v5e": 660, "v6e": 800, "v7": 750},
        "int4": {"v5e": 1450, "v6e": 975, "v7": 1000},
        "nvfp4": {"v5e": 1450, "v6e": 1400, "v7": 1000},
    }
    script = Path(__file__).parents[3] / "benchmarks" / "tpu_cycles.py"
    table = subprocess.check_output([sys.executable, script, "--rows", "16"], text=True)
    found = re.findall(r"(v\w+)\W+(\w+)\W+16\W+(\d+)", table)
    assert len(found) == 9
    for generation, format, cycles in found:
        assert 256 < int(cycles) <= goals[format][generation], table  # Loading weights takes 256.
