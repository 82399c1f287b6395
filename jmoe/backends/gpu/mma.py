"""`pallas-mma`: the GPU kernel on `mma.sync`, which every NVIDIA GPU from the A100 on has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jmoe.backends.gpu.backend import GpuBackend
from jmoe.backends.protocol import Context, Problem, Target

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup


class MmaBackend(GpuBackend):
    name = "pallas-mma"
    priority = 10

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        if (target.compute_capability or (0, 0)) < (8, 0):
            yield f"bfloat16 mma needs compute capability 8.0 or later, which {target} lacks"
        yield from super().objections(problem, target)

    def warpgroup(self, context: Context) -> "Warpgroup":
        from pallas_kernels.gpu.mma import Mma

        return Mma()


BACKEND = MmaBackend()
