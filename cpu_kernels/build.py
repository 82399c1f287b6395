"""Compiles the CPU kernels. It needs a C++17 compiler, GCC or Clang, and no other build tool."""

import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
COMMON = ("call", "experts", "instruction_sets", "projection", "team")
FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fPIC", "-fvisibility=hidden", "-pthread")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
_X86 = [
    ("bfloat16.cc", *_AVX512, "-mavx512bf16"),
    ("kernels.cc", *_AVX2, "-DJMOE_INSTRUCTION_SET=avx2"),
    ("kernels.cc", *_AVX512, "-DJMOE_INSTRUCTION_SET=avx512"),
]
_ARM = [("kernels.cc", "-march=armv8.2-a+dotprod", "-DJMOE_INSTRUCTION_SET=neon")]
#: For each kind of machine, the file and the flags of each instruction set.
INSTRUCTION_SETS: dict[str, Sequence[tuple[str, ...]]] = {
    "x86_64": _X86,
    "aarch64": _ARM,
    "arm64": _ARM,
}


class BuildError(Exception):
    """The kernels cannot be built here."""


def build(
    entry: Path,
    output: Path,
    flags: Sequence[str],
    *,
    compiler: str | None = None,
    machine: str | None = None,
) -> None:
    """Compiles and links the kernels with the source file `entry`, which calls them.

    Args:
        entry: ffi.cc for the library, or a file with a `main`.
        output: The library or program to write.
        flags: Further flags, for compiling and for linking.
        compiler: By default `$CXX`, else `c++`.
        machine: What the compiler compiles for; by default this machine.
    """
    machine = machine or platform.machine()
    if machine not in INSTRUCTION_SETS:
        raise BuildError(f"there are no kernels for {machine} on {platform.system()}")
    command = [*shlex.split(compiler or os.environ.get("CXX") or "c++"), *FLAGS, *flags]
    # The linker keeps the first copy of an inline function, so those for any processor go first.
    units = [[str(source)] for source in (entry, *(SOURCES / f"{name}.cc" for name in COMMON))]
    units += [[str(SOURCES / file), *own] for file, *own in INSTRUCTION_SETS[machine]]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [str(Path(folder, f"{index}.o")) for index in range(len(units))]
        commands = [
            [*command, f"-I{SOURCES}", "-c", *unit, "-o", path]
            for unit, path in zip(units, objects, strict=True)
        ]
        list(pool.map(_run, reversed(commands)))  # The longest first.
        _run([*command, *objects, "-o", str(output)])


def _run(command: list[str]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"the C++ compiler {command[0]!r} did not start: {error.strerror}"
        ) from error
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), f"status {done.returncode}")
        raise BuildError(f"the C++ compiler {command[0]!r} failed: {cause}")
