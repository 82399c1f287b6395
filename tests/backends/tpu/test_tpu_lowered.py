"""Real layers lowered to Mosaic, which needs no libtpu. The TPU compiler may still refuse them.

So the kernels are pinned by digests, and a change to what that compiler would get fails here.
If the change is meant, compile it where libtpu is (`bash .ci/run tpu`), and renew the digests
on the JAX that CI pins:

    python tests/backends/tpu/test_tpu_lowered.py
"""

import base64
import functools
import hashlib
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir
from jax.interpreters import mlir

import jmoe
from jmoe.backends.targets import parse_target
from jmoe.bench.shapes import shape_config
from jmoe.export.preparing import lowering_for
from pallas_kernels.tpu.chips import CHIPS

pytestmark = pytest.mark.slow

#: By version of JAX, and then by generation and form.
DIGESTS = Path(__file__).parents[2] / "data/tpu_digests.json"
#: A model, its tokens, and the formats of gate, up and down. gpt-oss has biases, and needs padding.
FORMS = {
    "decode": ("qwen3-30b-a3b", 1, ("fp8", "nvfp4", "int4")),
    "prefill": ("gpt-oss-20b", 4096, ("mxfp4", "fp8", "int2-g32-asym")),
}
CALL = "tpu_custom_call"
PROGRAMS = [f"{generation} {form}" for generation in CHIPS for form in FORMS]


@functools.cache
def kernels(program):
    """The text of each Mosaic kernel of a layer, with the types and settings of its call."""
    generation, form = program.split()
    shape, tokens, formats = FORMS[form]
    config, target = shape_config(shape), parse_target(f"tpu-{generation}")

    def build():
        named = dict(zip(("gate", "up", "down"), formats, strict=True))
        layer = jmoe.MoE(config, rngs=nnx.Rngs(0)).quantize(named, method="nearest", backend="xla")
        return layer.prepare(target=target, backend="pallas-tpu")

    layer = jax.eval_shape(build)
    x = jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.bfloat16)
    with lowering_for(target):
        traced = jax.jit(lambda layer, x: layer(x)).trace(layer, x)
        module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
    found = []

    def visit(op):
        if "call_target_name" in op.attributes and op.attributes["call_target_name"].value == CALL:
            found.append(describe(op))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return sorted(found)


def describe(call):
    """Source locations are left out: they hold paths, lines and the names of Python functions."""
    settings = json.loads(call.attributes["backend_config"].value)
    body = base64.b64decode(settings["custom_call_config"].pop("body"))
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        mosaic = ir.Module.parse(body).operation.get_asm(enable_debug_info=False)
    types = [str(value.type) for value in (*call.operands, *call.results)]
    return f"{types}\n{json.dumps(settings, sort_keys=True)}\n{mosaic}"


def digest(program):
    return hashlib.sha256("".join(kernels(program)).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    "program",
    [
        "v4 decode",
        "v5e prefill",
        "v5p decode",
        pytest.param("v6e decode", marks=pytest.mark.every_jax),
        "v7 prefill",
    ],
)
def test_a_real_layer_lowers_to_two_kernels(program):
    assert len(kernels(program)) == 2


@pytest.mark.every_jax
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_kernels_are_as_pinned(program):
    pinned = json.loads(DIGESTS.read_text())
    if jax.__version__ not in pinned:
        pytest.skip(f"each JAX lowers differently, and the digests are for {', '.join(pinned)}")
    assert digest(program) == pinned[jax.__version__][program], __doc__


if __name__ == "__main__":
    renewed = {jax.__version__: {program: digest(program) for program in PROGRAMS}}
    DIGESTS.write_text(json.dumps(renewed, indent=1) + "\n")
