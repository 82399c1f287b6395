"""Compiles for a device that is not attached, with that device's real compiler."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from jmoe.backends.protocol import Target


def _compiler(target: Target) -> ModuleType | None:
    """Imported on demand: the TPU's module keeps the whole process on the CPU."""
    if target.compute_capability is None and target.generation is None:
        return None
    return importlib.import_module(f"jmoe.aot.{target.platform}")


def missing_toolchain(target: Target) -> str | None:
    """Why nothing can be compiled for `target` here, or None."""
    if compiler := _compiler(target):
        return compiler.missing_toolchain()
    if target.platform == "cpu":
        return None
    return "only NVIDIA GPUs and known TPUs have a compiler that works without the device"


def absent_devices(target: Target, count: int) -> list[jax.Device]:
    """Devices for a mesh that programs can be compiled for, but not run on."""
    reason, compiler = missing_toolchain(target), _compiler(target)
    if reason or not compiler:
        raise RuntimeError(f"cannot stand in for {target}: {reason or 'it is attached'}")
    return compiler.absent_devices(target, count)


def shapes_on(device: jax.Device, args: Any) -> tuple[Any, jax.sharding.Mesh]:
    """The shapes of `args` on their mesh of accelerators, or else on `device`; and that mesh."""

    def kept(array: Any) -> Any:
        sharding: Any = getattr(array, "sharding", None)
        on_mesh = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
        return sharding if on_mesh and sharding.mesh.devices.flat[0].platform != "cpu" else None

    meshes = [sharding.mesh for sharding in map(kept, jax.tree.leaves(args)) if sharding]
    mesh = meshes[0] if meshes else jax.sharding.Mesh([device], ("device",))
    whole = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=kept(a) or whole), args
    ), mesh


def compile_for(target: Target, fn: Callable[..., object], *args: object) -> jax.stages.Compiled:
    """`fn` compiled for `target`. `args` are pytrees of arrays, or of their shapes.

    If they are sharded over a mesh of `absent_devices`, it is compiled for that mesh.
    """
    if reason := missing_toolchain(target):
        raise RuntimeError(f"cannot compile for {target}: {reason}")
    if compiler := _compiler(target):
        return compiler.compile_for(target, fn, *args)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.jit(fn).lower(*args).compile()
