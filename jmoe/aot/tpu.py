"""Compile for a TPU that is not attached, with the real compiler.

The compiler is in libtpu, which asks a cloud metadata server for its surroundings when it loads,
and JAX loads it on first using any device. So where libtpu is installed, importing this module
answers those questions through the environment and keeps JAX on the CPU. Import it before the
first JAX operation, and not in a process that is to run on an accelerator.
"""

import functools
import importlib.util
import os
from collections.abc import Callable

import jax
from jax.experimental import topologies

from jmoe.aot import shapes_on
from jmoe.backends.protocol import Target

_FLAT = ("2x2", "2x4", "4x4", "4x8", "8x8")
_SOLID = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4")
_SLICES = {
    "v4": ("v4", _SOLID),
    "v5e": ("v5e", _FLAT),
    "v5p": ("v5p", _SOLID),
    "v6e": ("v6e", _FLAT),
    "v7": ("tpu7x", _SOLID),
}
# The accelerator type only has to be a valid one: each compilation names its own topology.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "JAX_PLATFORMS": "cpu",
}


def missing_toolchain() -> str | None:
    """Why nothing can be compiled for a TPU here, or None."""
    if importlib.util.find_spec("libtpu") is None:
        return "libtpu is not installed; the tpu extra of jmoe has it"
    return None


if missing_toolchain() is None:
    os.environ.update(_OFFLINE)
    jax.config.update("jax_platforms", "cpu")  # JAX read the variable when it was imported.


@functools.cache
def absent_devices(target: Target, count: int) -> list[jax.Device]:
    """The first `count` devices of the smallest slice that has as many."""
    if target.generation not in _SLICES:
        known = ", ".join(f"tpu-{generation}" for generation in _SLICES)
        raise ValueError(f"target is {target}; it should be one of {known}")
    if reason := missing_toolchain():
        raise RuntimeError(f"cannot compile for {target}: {reason}")
    name, shapes = _SLICES[target.generation]
    for shape in shapes:
        devices = topologies.get_topology_desc(f"{name}:{shape}", "tpu").devices
        if len(devices) >= count:
            return devices[:count]
    raise ValueError(f"count is {count}; for {target} it should be at most {len(devices)}")


def lower_for(target: Target, fn: Callable[..., object], *args: object) -> jax.stages.Lowered:
    """`fn` lowered for `target`. Of `args`, only shapes, types and a mesh of them are used."""
    shapes, mesh = shapes_on(absent_devices(target, 1)[0], args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Tells Pallas which chip it is for.
        return jax.jit(fn).lower(*shapes)


def compile_for(target: Target, fn: Callable[..., object], *args: object) -> jax.stages.Compiled:
    """`lower_for`, compiled."""
    return lower_for(target, fn, *args).compile()
