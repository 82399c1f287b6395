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
    return importlib.import_module(f"jmoe.backends.aot_{target.platform}")


def missing_toolchain(target: Target) -> str | None:
    """Why nothing can be compiled for `target` here, or None."""
    if compiler := _compiler(target):
        return compiler.missing_toolchain()
    if target.platform == "cpu":
        return None
    return "only NVIDIA GPUs and known TPUs have a compiler that works without the device"


def compile_for(target: Target, fn: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """`fn` compiled for `target`. `args` are pytrees of arrays, or of their shapes."""
    if reason := missing_toolchain(target):
        raise RuntimeError(f"cannot compile for {target}: {reason}")
    if compiler := _compiler(target):
        return compiler.compile_for(target, fn, *args)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.jit(fn).lower(*args).compile()
