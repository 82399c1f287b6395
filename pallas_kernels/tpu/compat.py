"""Every use of a private JAX name by the TPU kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.pallas.mosaic.interpret import interpret_pallas_call


@contextlib.contextmanager
def raising_on_races() -> Iterator[None]:
    """Raises on exit if a kernel interpreted inside, with `detect_races`, had a race.

    JAX only prints a race, and replaces its record of them with each kernel, so the records are
    collected as they are made.
    """
    make_record = interpret_pallas_call.RaceDetectionState
    records: list[Any] = []

    def kept_record(*args: Any, **kwargs: Any) -> Any:
        records.append(make_record(*args, **kwargs))
        return records[-1]

    with mock.patch.object(interpret_pallas_call, "RaceDetectionState", kept_record):
        yield
        jax.effects_barrier()
    if any(record.races_found for record in records):
        raise RuntimeError("the TPU interpreter found a data race, and has printed its accesses")
