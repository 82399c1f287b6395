"""One job in a process of its own, printing a line of JSON as it starts and ends each row.

Workers compile side by side, under a shared lock, and each times alone, under an exclusive one. A
step that overruns its time ends the process, by an alarm that needs no help from a hung thread.
"""

import contextlib
import fcntl
import json
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.subject import Batch, Subject
from jmoe.backends.conformance import Suite

COMPILE_SECONDS, ROW_SECONDS = 120, 15
#: Against float32 with the same weights. Rounding rows to FP8 twice costs about 5% by itself.
TOLERANCE, FP8_ACTIVATIONS_TOLERANCE = 1e-2, 7e-2


def _report(**row: Any) -> None:
    print(json.dumps(row), flush=True)


@contextlib.contextmanager
def _locked(path: str, mode: int) -> Iterator[None]:
    signal.alarm(0)
    with open(path) as lock:
        fcntl.flock(lock, mode)
        signal.alarm(COMPILE_SECONDS)
        yield


def _seconds(batch: Batch) -> float:
    """The median of three bursts of about 15 ms, in each of which the device is never idle."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            output = batch()
        output.block_until_ready()
        return (time.perf_counter() - start) / count

    burst(1)
    count = int(np.clip(0.015 / burst(1), 1, 64))
    return statistics.median(burst(count) for _ in range(3))


def conformance(lock: str, backend: str, formats: list[str] | None, cases: list[str]) -> None:
    with _locked(lock, fcntl.LOCK_SH):
        for result in Suite(backend, formats=formats, cases=cases, dtypes=["bfloat16"]):
            signal.alarm(COMPILE_SECONDS)
            _report(backend=backend, **vars(result))


def ceilings(lock: str, side: int) -> None:
    with _locked(lock, fcntl.LOCK_SH):
        matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
        source = jnp.tile(matrix, (8, 1))
        copy, multiply = jax.jit(jnp.negative), jax.jit(jnp.matmul)
        jax.block_until_ready((copy(source), multiply(matrix, matrix)))
    with _locked(lock, fcntl.LOCK_EX):
        _report(
            device=jax.devices()[0].device_kind,
            jax=jax.__version__,
            copy_bytes_per_second=2 * source.nbytes / _seconds(lambda: copy(source)),
            dense_flops_per_second=2 * side**3 / _seconds(lambda: multiply(matrix, matrix)),
        )


def layer(lock: str, shape: str, contender: str, format: str, tokens: list[int]) -> None:
    names, ready = {"shape": shape, "contender": contender, "format": format}, []
    with _locked(lock, fcntl.LOCK_SH):
        subject = Subject(shape, format)
        try:
            build = CONTENDERS[contender][0](subject)
        except ImportError as error:
            for count in tokens:
                _report(**names, tokens=count, skipped=str(error))
            return
        for count in tokens:
            _report(started=count)
            inputs = subject.inputs(count)
            batches = build(inputs)
            errors = [subject.error(inputs[-1], np.asarray(batch())) for batch in batches]
            ready.append((count, len(inputs), batches, max(errors), subject.work(inputs)))
    tolerance = FP8_ACTIVATIONS_TOLERANCE if "fp8 activations" in contender else TOLERANCE
    with _locked(lock, fcntl.LOCK_EX):
        for count, calls, batches, error, work in ready:
            _report(started=count)
            # On a CPU the kernels are interpreted, and a healthy row can outlast ROW_SECONDS.
            signal.alarm(COMPILE_SECONDS if jax.default_backend() == "cpu" else ROW_SECONDS)
            if error <= tolerance:
                seconds = min(map(_seconds, batches)) / calls
                _report(**names, tokens=count, seconds=seconds, error=error, **work)
            else:
                _report(**names, tokens=count, failed=f"its output is off by {error:.2g}")


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    {"conformance": conformance, "ceilings": ceilings, "layer": layer}[job.pop("kind")](**job)
    os._exit(0)  # Tearing down a device takes seconds.
