"""Real layers lowered to Mosaic, which needs no libtpu. The TPU compiler may still refuse them."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jmoe
from jmoe.backends.targets import parse_target
from jmoe.bench.shapes import shape_config
from jmoe.export.preparing import lowering_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "format", "generation", "tokens"),
    [
        ("qwen3-30b-a3b", "fp8", "v4", 64),
        ("gpt-oss-20b", "int4", "v5e", 1),
        ("gpt-oss-20b", "fp8", "v5p", 4096),
        pytest.param("qwen3-30b-a3b", "nvfp4", "v6e", 1, marks=pytest.mark.every_jax),
        ("gpt-oss-20b", "mxfp4", "v7", 4096),
    ],
)
def test_a_real_layer_lowers_to_two_kernels(shape, format, generation, tokens):
    config, target = shape_config(shape), parse_target(f"tpu-{generation}")

    def build():
        layer = jmoe.MoE(config, rngs=nnx.Rngs(0)).quantize(format, method="nearest")
        return layer.prepare(target=target, backend="pallas-tpu")

    layer = jax.eval_shape(build)
    x = jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.bfloat16)
    with lowering_for(target):
        traced = jax.jit(lambda layer, x: layer(x)).trace(layer, x)
        program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert program.count("@tpu_custom_call") == 2
