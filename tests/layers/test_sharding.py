"""Layers on many devices: virtual ones, those of two processes, and absent accelerators."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import checkpoint_support as checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import H, assert_close, by_keyword, dense_jax, float_weights, make_layer, normal

import jmoe
from jmoe import aot
from jmoe._config import load_config
from jmoe.backends.targets import parse_target
from jmoe.formats.packed import PackedWeights, portable_shapes
from jmoe.formats.spec import parse_format
from jmoe.layers.arrays import array_axes
from jmoe.layers.moe import abstract_layer
from jmoe.layers.sharding import exchange

TESTS = Path(__file__).parent
# These programs are tiny and run once, so optimizing them would take most of the time.
QUICK = {
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "PYTHONPATH": os.pathsep.join(map(str, (TESTS.parent, TESTS.parent / "checkpoints"))),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "marks",
    [
        pytest.param("not every_jax", marks=pytest.mark.on_request("long")),
        pytest.param("every_jax", marks=pytest.mark.every_jax),
    ],
)
def test_on_eight_virtual_devices(marks):
    settings = QUICK | {"JAX_NUM_CPU_DEVICES": "8", "JAX_NUMPY_RANK_PROMOTION": "raise"}
    command = ["pytest", "--noconftest", "-q", "-m", marks, str(TESTS / "sharding_cases.py")]
    environment = os.environ | settings | {"PYTEST_ADDOPTS": ""}
    subprocess.run([sys.executable, "-m", *command], env=environment, check=True)


def test_two_processes_each_read_their_own_experts_and_match_one_device(tmp_path):
    convention = checkpoints.gptq(4, 32, sym=True)
    config, tensors, _ = checkpoints.build(convention, "qwen2_moe")
    config["quantization_config"]["sym"] = None  # So the stored zero points decide.
    # Only the second process meets a zero point that matters, and both must then keep theirs.
    tensors["model.layers.0.mlp.experts.2.up_proj.qzeros"] -= 0x01010101
    checkpoints.save(tmp_path, config, tensors)
    np.save(tmp_path / "x.npy", x := normal(0, 12, checkpoints.HIDDEN))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    command = [sys.executable, TESTS / "sharding_process.py", str(port)]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    both = [subprocess.Popen([*command, index, tmp_path], env=direct | QUICK) for index in "01"]
    try:
        assert [process.wait(600) for process in both] == [0, 0]
    finally:
        for process in both:
            process.kill()

    expected = jmoe.load_layer(tmp_path, dtype=jnp.float32)(x)
    for index, experts in enumerate(["01", "2"]):
        report = json.loads((tmp_path / f"{index}.json").read_text(encoding="utf-8"))
        read = re.findall(r"experts\.(\d)\.\w+\.qweight", " ".join(report["read"]))
        assert sorted(read) == sorted(3 * experts)
        assert report["format"] == "int4-asym-f16"
        assert_close(report["y"], expected)


@pytest.mark.unoptimized
@pytest.mark.every_jax
def test_distributed_cpus_run_no_reduce_scatter_forwards_or_backwards(monkeypatch):
    """Gloo's has a race, which takes megabytes and many calls to show."""
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    alone, x = make_layer(), normal(0, 7, H)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("expert",))
    layer = jmoe.MoE.from_weights(alone.config, **alone.weights(), mesh=mesh)

    def step(run, weights, x):
        y, pull = jax.vjp(run, weights, x)
        return y, *pull(normal(1, 7, H))

    program = jax.jit(functools.partial(step, jmoe.MoE.__call__)).lower(layer, x).compile()
    assert "reduce-scatter" not in program.as_text()
    y, dlayer, dx = program(layer, x)
    dense = functools.partial(step, functools.partial(dense_jax, alone.config))
    expected, dw, expected_dx = jax.jit(dense)(float_weights(alone), x)
    assert_close(y, expected)
    assert_close(dx, expected_dx)
    for name, gradient in by_keyword(nnx.state(dlayer)).items():
        assert_close(gradient, dw[name])


def deepseek_on(target, format, axes):
    """The layer, as shapes and shardings on a mesh of absent devices."""
    sizes = load_config("models")["deepseek-v3"]
    limit = jmoe.GroupLimit(**sizes["routing"]["group_limit"])
    routing = jmoe.Routing(**sizes["routing"] | {"group_limit": limit})
    shared = jmoe.SharedExpert(**sizes["shared_expert"])
    config = jmoe.MoEConfig(**sizes | {"routing": routing, "shared_expert": shared})
    format, shapes = parse_format(format), {}
    for name, named in array_axes(config).items():
        shape = tuple(named.values())
        shapes[name] = (
            PackedWeights(portable_shapes(format, shape), format, *shape[1:])
            if len(shape) == 3
            else jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        )
    shape = tuple(axes.values())
    mesh = jax.sharding.Mesh(np.reshape(aot.absent_devices(target, 8), shape), tuple(axes))
    return abstract_layer(lambda w: jmoe.MoE.from_weights(config, **w, mesh=mesh), shapes)


def on(target, toolchain):
    return pytest.param(target, marks=pytest.mark.toolchain(toolchain))


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [on("tpu-v6e", "tpu"), on("tpu-v7", "tpu"), on("cuda-sm90", "cuda")]
)
@pytest.mark.parametrize(
    ("format", "axes", "tokens", "ragged"),
    [("fp8", {"expert": 8}, 64, True), ("nvfp4", {"expert": 4, "tensor": 2}, 16, False)],
)
def test_deepseek_compiles_for_eight_devices(target, format, axes, tokens, ragged, monkeypatch):
    monkeypatch.setattr(exchange, "ragged_pays", lambda *_: ragged)
    target = parse_target(target)
    layer = deepseek_on(target, format, axes)
    split = jax.NamedSharding(layer.mesh, jax.P("expert"))
    x = jax.ShapeDtypeStruct((tokens, 7168), jnp.bfloat16, sharding=split)
    program = aot.compile_for(target, lambda layer, x: layer(x), layer, x)
    text, memory = program.as_text(), program.memory_analysis()

    backend, kernel = {
        "tpu": ("pallas-tpu", "tpu_custom_call"),
        "cuda": ("pallas-hopper", "mosaic_gpu"),
    }[target.platform]
    assert layer.selection.backend == backend and kernel in text
    assert ("ragged-all-to-all" in text) == ragged

    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    results = " ".join(re.findall(rf"= (.*?) [a-z-]*(?:{kinds})[a-z-]*\(", text))
    moved = [np.prod(json.loads(shape)) for shape in re.findall(r"\w(\[[\d,]+])", results)]
    assert 0 < max(moved) <= tokens * 7168  # Less than the codes of one expert's matrix.

    codes = 3 * 257 * 7168 * 2048 * parse_format(format).bits / 8
    assert codes / 8 < memory.argument_size_in_bytes < 1.2 * codes / 8
    assert memory.temp_size_in_bytes < tokens * 2**19
