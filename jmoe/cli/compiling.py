"""`jmoe verify --target`: compiles a whole layer from its shapes, for a device that is absent."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe import aot
from jmoe._text import size_text
from jmoe.backends.protocol import Target
from jmoe.bench.shapes import shape_config
from jmoe.cli import console
from jmoe.layers.config import select
from jmoe.layers.moe import MoE

TOKENS = (1, 64, 4096)


def _compile(target: Target, backend: str, shape: str, format: str, tokens: int) -> int:
    """The temporary bytes of a whole layer compiled for `target`."""
    config = shape_config(shape)

    def build() -> MoE:
        layer = MoE(config, rngs=nnx.Rngs(0)).quantize(format, method="nearest", backend="xla")
        return layer.prepare(target=target, backend=backend)

    layer = jax.eval_shape(build)
    x = jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.bfloat16)
    memory: Any = aot.compile_for(target, lambda layer, x: layer(x), layer, x).memory_analysis()
    return memory.temp_size_in_bytes


def keep_off_devices() -> None:
    """Leaves any accelerator to others, and libtpu unloaded."""
    jax.config.update("jax_platforms", "cpu")


def _start_worker(target: Target) -> None:
    keep_off_devices()
    aot.missing_toolchain(target)  # A compiler's module is imported before JAX's first operation.


class _Compiler:
    """Compiles in another process, because a kernel compiler can abort the one that it is in."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.pool = self._start()

    def _start(self) -> ProcessPoolExecutor:
        spawn = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, spawn, _start_worker, (self.target,))

    def compile(self, *problem: Any) -> dict[str, Any]:
        try:
            scratch = self.pool.submit(_compile, self.target, *problem).result()
        except BrokenProcessPool:
            self.pool = self._start()
            return {"status": "failed", "scratch_bytes": None, "detail": "the compiler aborted"}
        except Exception as error:  # The compiler's verdict on one row.
            return {"status": "failed", "scratch_bytes": None, "detail": str(error)}
        return {"status": "compiled", "scratch_bytes": scratch, "detail": ""}


def compile_layers(
    target: Target, backend: str | None, formats: list[str], shape: str, as_json: bool
) -> bool:
    """Prints how each format and count of tokens went, and says whether all compiled."""
    config = shape_config(shape)
    chosen = {f: select(config, f, target=target, backend=backend).backend for f in formats}
    compiler, rows = _Compiler(target), []
    try:
        if reason := compiler.pool.submit(aot.missing_toolchain, target).result():
            raise ValueError(
                f"cannot compile for {target}: {reason}. --interpret needs no compiler"
            )
        with console.progress(f"Compiling for {target}", len(formats) * len(TOKENS)) as bar:
            for format, tokens in itertools.product(formats, TOKENS):
                row = {"format": format, "backend": chosen[format], "tokens": tokens}
                rows.append(row | compiler.compile(chosen[format], shape, format, tokens))
                bar.advance()
    finally:
        compiler.pool.shutdown(cancel_futures=True)
    failed = [row for row in rows if row["status"] == "failed"]
    if as_json:
        about = {"target": target.name, "shape": shape, "passed": not failed}
        console.print_json(about | {"results": rows})
        return not failed
    console.say(f"One {shape} layer, compiled for {target} and not run\n")
    console.print_table(
        ["format", "backend", "tokens", "result", "scratch"],
        [
            [r["format"], r["backend"], r["tokens"], r["status"], _size(r["scratch_bytes"])]
            for r in rows
        ],
        numeric=["tokens", "scratch"],
    )
    for row in failed:
        console.say(f"{row['format']} at {row['tokens']} tokens: {row['detail']}")
    return not failed


def _size(nbytes: Any) -> str:
    return "" if nbytes is None else size_text(nbytes)
