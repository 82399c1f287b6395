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
from typing import Any

import jax
from jax.experimental import topologies

from jmoe.backends.protocol import Target

_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "v7": "tpu7x:2x2x1",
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
def _mesh(generation: str) -> jax.sharding.Mesh:
    devices = topologies.get_topology_desc(_TOPOLOGIES[generation], "tpu").devices
    return jax.sharding.Mesh(devices[:1], ("tpu",))


def lower_for(target: Target, fn: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    """`fn` lowered for one device of `target`. `args` are pytrees of arrays or of their shapes."""
    if target.generation not in _TOPOLOGIES:
        known = ", ".join(f"tpu-{generation}" for generation in _TOPOLOGIES)
        raise ValueError(f"target is {target}; it should be one of {known}")
    if reason := missing_toolchain():
        raise RuntimeError(f"cannot compile for {target}: {reason}")
    mesh = _mesh(target.generation)
    sharding = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Tells Pallas which chip it is for.
        return jax.jit(fn).lower(*shapes)


def compile_for(target: Target, fn: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """`lower_for`, compiled."""
    return lower_for(target, fn, *args).compile()
