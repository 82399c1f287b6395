"""Compares a layer's exports with the layer on a CPU: StableHLO in speed, and ONNX in its results.

Run it from the checkout: `python -m benchmarks.cpu_export`. See docs/reference/export.md.
"""

import functools
import os
import platform
import tempfile
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import onnxruntime
import safetensors.flax
import typer

import jmoe
from benchmarks.cpu import TOKENS, Contender, Subject, ours, race
from jmoe.bench.shapes import shape_config
from jmoe.cli import console
from jmoe.export.stablehlo import WEIGHTS

#: A format, and the `block_size` of its node.
NODES = (
    ("int4", None),
    ("int4-g128-asym", None),
    ("int8", None),
    ("int8-g32", None),
    ("int2", None),
    ("int2", 32),
)


def onnx_errors(subject: Subject, block_size: int | None) -> list[float]:
    """Relative L2 errors against the float32 layer: by default, and with no prepacking."""
    layer = subject.layer("float32")
    x = np.random.default_rng(0).standard_normal((16, subject.config.hidden_size), np.float32)
    expected, errors = np.asarray(layer(x)), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.onnx")
        jmoe.export.to_onnx(layer, path, block_size=block_size)
        for disabled in "01":
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.disable_prepacking", disabled)
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            (y,) = session.run(None, {"x": x})
            errors.append(np.linalg.norm(y - expected) / np.linalg.norm(expected))
    return errors


def stablehlo_times(subject: Subject, rounds: int) -> dict[tuple[str, int], float]:
    """Milliseconds of the layer, and of its one export for any platform and token count."""
    with tempfile.TemporaryDirectory() as folder:
        program = jmoe.export.to_stablehlo(subject.layer(), folder, dtype=np.float32)
        weights = safetensors.flax.load_file(Path(folder, WEIGHTS))
    run = functools.partial(jax.jit(program.call), weights)
    contenders = []
    for tokens in TOKENS:
        contenders += [ours("layer", subject, tokens)]
        contenders += [Contender("export", tokens, subject, run, "bfloat16")]
    return race(contenders, rounds, burst=0.2)


def main(
    shape: Annotated[str, typer.Option(help="As in jmoe bench.")] = "granite",
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 7,
) -> None:
    """Runs a random layer's exports beside the layer."""
    config = shape_config(shape)
    console.say(
        f"{shape} on {os.cpu_count()} {platform.machine()} cores, JAX {jax.__version__}, "
        f"ONNX Runtime {onnxruntime.__version__}\n"
    )
    ms = stablehlo_times(Subject(config, "int4"), rounds)
    columns = ["tokens", "layer ms", "StableHLO ms", "ratio"]
    pairs = {tokens: (ms["layer", tokens], ms["export", tokens]) for tokens in TOKENS}
    rows = [[t, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"] for t, (a, b) in pairs.items()]
    console.print_table(columns, rows, numeric=columns)
    console.say("")
    rows = [
        [format, block or "", *(f"{e:.0e}" for e in onnx_errors(Subject(config, format), block))]
        for format, block in NODES
    ]
    columns = ["format", "block_size", "error in ONNX Runtime", "with no prepacking"]
    console.print_table(columns, rows, numeric=columns[1:])


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    typer.run(main)
