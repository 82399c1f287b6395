"""What NVIDIA's compiler makes of the GPU kernels: `python -m benchmarks.sass`. It needs no GPU.

These are counts read from compiled code, and no timings.
"""

import dataclasses
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import typer
from flax import nnx

import jmoe
from jmoe import aot
from jmoe.backends.targets import parse_target
from jmoe.bench.shapes import shape_config
from jmoe.cli import console

WEIGHTS_PER_WGMMA = 8  # For each thread: 64 columns by 16 inputs, over 128 threads.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`per_weight` counts the instructions of a thread's shortest loop that holds a `wgmma`."""

    name: str
    registers: int
    spilled_bytes: int
    serialized: bool
    per_weight: float | None


def _per_weight(sass: str) -> float | None:
    instructions: list[str] = []
    labels, loops = {}, []
    for label, text in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]{4,}\*/\s+(.*)", sass, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(text)
        if (branch := re.search(r"@\S+ +BRA\S* .*\((\.L_\w+)\)", text)) and branch[1] in labels:
            body = instructions[labels[branch[1]] :]
            if products := sum("HGMMA" in line for line in body):
                loops.append((len(body), products))
    if not loops:
        return None
    length, products = min(loops)
    return length / (products * WEIGHTS_PER_WGMMA)


def _read(report: Path) -> Kernel:
    text = report.read_text()
    [registers] = re.findall(r"Used (\d+) registers", text)
    [sass] = report.parent.glob(f"{report.stem}.sass*")
    return Kernel(
        name=report.stem.rpartition("_")[0],
        registers=int(registers),
        spilled_bytes=sum(map(int, re.findall(r"(\d+) bytes spill", text))),
        serialized="serialized" in text,
        per_weight=_per_weight(sass.read_text()),
    )


def compile_kernels(
    target: str, fn: Callable[..., Any], *args: Any
) -> tuple[jax.stages.Compiled, list[Kernel]]:
    """`fn` compiled for `target`, and the Pallas kernels in it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        try:
            compiled = aot.compile_for(parse_target(target), fn, *args)
        finally:
            del os.environ["MOSAIC_GPU_DUMP_TO"]
        return compiled, [_read(report) for report in sorted(Path(folder).glob("*.ptxas"))]


def abstract_layer(config: jmoe.MoEConfig, format: str, target: str, backend: str | None) -> Any:
    """A prepared layer's shapes, with no weights."""

    def build() -> jmoe.MoE:
        layer = jmoe.MoE(config, rngs=nnx.Rngs(0)).quantize(format, method="nearest")
        return layer.prepare(target=target, backend=backend)

    return jax.eval_shape(build)


def main(
    target: str = "cuda-sm90",
    shape: str = "qwen3-30b-a3b",
    quantize: Annotated[list[str] | None, typer.Option()] = None,
    tokens: Annotated[list[int] | None, typer.Option()] = None,
) -> None:
    """Compiles a whole layer, and prints each kernel's registers, spills and hot loop."""
    config, rows = shape_config(shape), []
    for format in quantize or ("int4", "nvfp4", "fp8"):
        layer = abstract_layer(config, format, target, None)
        for count in tokens or (64, 4096):
            x = jax.ShapeDtypeStruct((count, config.hidden_size), jnp.bfloat16)
            for kernel in compile_kernels(target, jmoe.MoE.__call__, layer, x)[1]:
                *facts, per_weight = dataclasses.astuple(kernel)
                rows.append([format, count, *facts, f"{per_weight:.2f}" if per_weight else ""])
    numeric = ["tokens", "registers", "spilled bytes", "instructions a weight"]
    columns = ["format", "tokens", "kernel", *numeric[1:3], "serialized", numeric[3]]
    console.print_table(columns, rows, numeric=numeric)


if __name__ == "__main__":
    typer.run(main)
