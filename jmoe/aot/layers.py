"""Compiles whole layers from their shapes, for a device that is absent."""

import dataclasses
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax
import jax.numpy as jnp
from flax import nnx

from jmoe import aot
from jmoe.backends.protocol import Target
from jmoe.layers.config import MoEConfig, select
from jmoe.layers.moe import MoE

TOKENS = (1, 64, 4096)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compilation:
    """One format at one count of tokens. `status` is `compiled`, or `failed` with a `detail`."""

    format: str
    backend: str
    tokens: int
    status: str = "failed"
    scratch_bytes: int | None = None
    detail: str = ""


def compile_layers(
    config: MoEConfig, formats: Sequence[str], target: Target, backend: str | None
) -> Iterator[Compilation]:
    """Each format at each of `TOKENS`, in another process: a kernel compiler can abort its own."""
    chosen = {f: select(config, f, target=target, backend=backend).backend for f in formats}
    rows = [Compilation(format=f, backend=chosen[f], tokens=t) for f in formats for t in TOKENS]
    worker = _new_worker(target)
    try:
        if reason := worker.submit(aot.missing_toolchain, target).result():
            raise ValueError(
                f"cannot compile for {target}: {reason}. --interpret needs no compiler"
            )
        for row in rows:
            try:
                row = worker.submit(_compile, config, target, row).result()
            except BrokenProcessPool:
                worker = _new_worker(target)
                row = dataclasses.replace(row, detail="the compiler aborted")
            except Exception as error:  # The compiler's verdict on one row.
                row = dataclasses.replace(row, detail=str(error))
            yield row
    finally:
        worker.shutdown(cancel_futures=True)


def keep_off_devices() -> None:
    """Leaves any accelerator to others, and libtpu unloaded."""
    jax.config.update("jax_platforms", "cpu")


def _new_worker(target: Target) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up_worker, (target,))


def _set_up_worker(target: Target) -> None:
    keep_off_devices()
    aot.missing_toolchain(target)  # A compiler's module is imported before JAX's first operation.


def _compile(config: MoEConfig, target: Target, row: Compilation) -> Compilation:
    def build() -> MoE:
        layer = MoE(config, rngs=nnx.Rngs(0)).quantize(row.format, method="nearest", backend="xla")
        return layer.prepare(target=target, backend=row.backend)

    x = jax.ShapeDtypeStruct((row.tokens, config.hidden_size), jnp.bfloat16)
    compiled = aot.compile_for(target, lambda layer, x: layer(x), jax.eval_shape(build), x)
    memory = compiled.memory_analysis()
    scratch = memory and memory.temp_size_in_bytes
    return dataclasses.replace(row, status="compiled", scratch_bytes=scratch)
