"""`pallas-hopper`: the GPU kernel on `wgmma`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from jmoe.backends.gpu.backend import GpuBackend
from jmoe.backends.gpu.packing import has_block_scales
from jmoe.backends.protocol import Context, Problem, Target

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup


class HopperBackend(GpuBackend):
    name = "pallas-hopper"
    priority = 20
    features = GpuBackend.features | {"fp8 activations"}

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        if target.compute_capability != (9, 0):
            yield f"wgmma needs compute capability 9.0; {target} has another"
        with_fp8 = problem.projections if problem.activations == "fp8" else ()
        for format in dict.fromkeys(p.format for p in with_fp8):
            if format.element != "e4m3" or not (format.block_k is None or has_block_scales(format)):
                yield f"fp8 activations need fp8, fp8-channel or fp8-tensor weights, not {format}"
        yield from super().objections(problem, target)

    def warpgroup(self, context: Context) -> "Warpgroup":
        from pallas_kernels.gpu.hopper import Hopper
        from pallas_kernels.gpu.hopper_fp8 import HopperFp8

        return HopperFp8() if context.activations == "fp8" else Hopper()


BACKEND = HopperBackend()
