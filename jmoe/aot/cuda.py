"""Compiles for an NVIDIA GPU that is not attached, with XLA's and NVIDIA's real compilers."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental import topologies

from jmoe.aot import shapes_on
from jmoe.backends.protocol import Target


def _use_packaged_tools() -> None:
    """Shows XLA the compiler in NVIDIA's Python packages, which it finds only beside a GPU."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        root = Path(folder, "cu13")
        if (root / "bin" / "ptxas").exists() and os.environ.get("CUDA_ROOT") != str(root):
            os.environ["CUDA_ROOT"] = str(root)
            os.environ["PATH"] = f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}"


def missing_toolchain() -> str | None:
    """Why nothing can be compiled for CUDA here, or None."""
    if jax.__version_info__ < (0, 11, 2):
        return f"compiling for an absent GPU needs JAX 0.11.2, and this is {jax.__version__}"
    if importlib.util.find_spec("jax_cuda13_plugin") is None:
        return "JAX's CUDA 13 plugin is not installed; the [cuda] extra has it"
    _use_packaged_tools()
    return None if shutil.which("ptxas") else "ptxas is not installed; the [cuda] extra has it"


def _describe(compute_capability: tuple[int, int]) -> str:
    """XLA's record of such a GPU. Bandwidth, clock and cache size only feed its cost model."""
    from pallas_kernels.gpu.tiling import chip_for

    major, minor = compute_capability
    chip = chip_for(compute_capability)
    device = {
        "name": f'"sm{major}{minor}"',
        "core_count": chip.multiprocessors,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": chip.shared_bytes - 1024,
        "shared_memory_per_core": chip.shared_bytes,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "device_address_bits": 64,
        "device_memory_size": 80 * 2**30,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 2**20,
        "clock_rate_ghz": 1.75,
        "dnn_version": '"9.24.0"',
    }
    for axis, blocks, threads in (("x", 2**31 - 1, 1024), ("y", 65535, 1024), ("z", 65535, 64)):
        device |= {f"block_dim_limit_{axis}": blocks, f"thread_dim_limit_{axis}": threads}
    for part in ("driver", "runtime", "compile_time_toolkit"):
        device[f"{part}_version"] = '"13.0.0"'
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    device["cuda_compute_capability"] = f"{{ major: {major} minor: {minor} {extension} }}"
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    return (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
        f"device_description_str: {device['name']} dnn_version_info {{ major: 9 minor: 24 }}"
    )


@functools.cache
def absent_devices(target: Target, count: int) -> list[jax.Device]:
    """`count` such GPUs, in one host."""
    if reason := missing_toolchain():
        raise RuntimeError(f"cannot compile for {target}: {reason}")
    if target.compute_capability is None:
        raise ValueError(f"target is {target}; it should name an architecture, as cuda-sm90 does")
    config = _describe(target.compute_capability)
    return topologies.get_topology_desc(
        target.name, "cuda", target_config=config, topology=f"1x1x{count}"
    ).devices


def compile_for(target: Target, fn: Callable[..., object], *args: object) -> jax.stages.Compiled:
    """`fn` compiled for `target`. Of `args`, only shapes, types and a mesh of them are used."""
    shapes, _ = shapes_on(absent_devices(target, 1)[0], args)
    from pallas_kernels.gpu.compat import assume_architecture

    assert target.compute_capability
    with assume_architecture(target.compute_capability):
        return jax.jit(fn).lower(*shapes).compile()
