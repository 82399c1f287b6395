"""`native-cpu` with its kernels in a program of their own: sanitized, or emulated for Arm."""

import dataclasses
import functools
import runpy
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

from jmoe.backends.cpu import NativeBackend

HERE = Path(__file__).parent
SANITIZE = ["-O1", "-fsanitize=address", "-DJMOE_EMULATE_BFLOAT16_DOTS"]
ARM = {"compiler": "aarch64-linux-gnu-g++", "machine": "aarch64"}
_folder = tempfile.TemporaryDirectory(prefix="jmoe-standalone-")


@functools.cache
def command(kind):
    """Builds the program, for `asan` or `arm`."""
    build = runpy.run_path(HERE.parents[2] / "cpu_kernels/build.py")["build"]
    program = Path(_folder.name, kind)
    if kind == "asan":
        build(HERE / "standalone.cc", program, SANITIZE)
        return [program]
    build(HERE / "standalone.cc", program, ["-static"], **ARM)
    return ["qemu-aarch64", "-cpu", "neoverse-n1", program]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Standalone(NativeBackend):
    process: subprocess.Popen

    def objections(self, problem, target):
        return ()

    def execute(self, call):
        if not any(isinstance(array, jax.core.Tracer) for array in call.arrays):
            return self._ask(call, *call.arrays)
        result = jax.ShapeDtypeStruct(call.shape, np.float32)
        return jax.pure_callback(functools.partial(self._ask, call), result, *call.arrays)

    def _ask(self, call, *arrays):
        sizes = np.int64([len(arrays), np.prod(call.shape)])
        numbers = [sizes, np.int64(call.integers), np.float32(call.reals), *arrays]
        for field in [call.operation.encode(), *(np.asarray(a).tobytes() for a in numbers)]:
            self.process.stdin.write(len(field).to_bytes(8, "little") + field)
        self.process.stdin.flush()
        if not (result := self._read()):
            raise RuntimeError(self._read().decode() or "the program crashed")
        return np.frombuffer(result, np.float32).reshape(call.shape)

    def _read(self):
        return self.process.stdout.read(int.from_bytes(self.process.stdout.read(8), "little"))
