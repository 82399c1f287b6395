"""`pallas-hopper`: the GPU kernel on `wgmma`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jmoe.backends.gpu.backend import GpuBackend
from jmoe.backends.protocol import Problem, Target

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup


class HopperBackend(GpuBackend):
    name = "pallas-hopper"
    priority = 20

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        if target.compute_capability != (9, 0):
            yield f"wgmma needs compute capability 9.0; {target} has another"
        yield from super().objections(problem, target)

    def warpgroup(self) -> "Warpgroup":
        from pallas_kernels.gpu.hopper import Hopper

        return Hopper()


BACKEND = HopperBackend()
