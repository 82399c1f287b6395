"""Chooses tiles for one call's kernels, and hands them their operands."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jmoe.backends import tuning
from jmoe.backends.gpu import packing
from jmoe.backends.protocol import Context
from jmoe.backends.targets import attached_device, target_of
from jmoe.formats.activation_formats import ACTIVATION_FORMATS
from jmoe.formats.packed import PackedWeights
from pallas_kernels.gpu import layout, schedule, tiling

if TYPE_CHECKING:
    from pallas_kernels.gpu.warpgroup import Warpgroup

#: The projections that one kernel multiplies the same rows by.
Projections = Sequence[PackedWeights]


@dataclasses.dataclass(frozen=True)
class Launcher:
    """For kernels that multiply `rows` rows in `groups` groups."""

    warpgroup: "Warpgroup"
    context: Context
    rows: int
    groups: int

    def choose_heights(self, kernels: Sequence[Projections]) -> tuple[int, ...]:
        """The tile heights of kernels that share one list of tiles."""
        candidates = tiling.height_candidates(
            self._chip,
            [self._matmul(projections) for projections in kernels],
            self.rows / self.groups,
            self.warpgroup.tallest,
        )
        return tuning.choose(f"{self._key(kernels)}, heights", candidates, self.context)

    def dispatch(
        self, ids: jax.Array, first_expert: jax.Array, height: int
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """See `pallas_kernels.gpu.schedule.dispatch`."""
        from pallas_kernels.gpu.dispatch import MOST_EXPERTS, dispatch

        if self.context.interpret or self.groups > MOST_EXPERTS:
            return schedule.dispatch(ids, first_expert, experts=self.groups, height=height)
        return dispatch(
            ids, first_expert, experts=self.groups, height=height, warpgroup=self.warpgroup
        )

    def run(
        self,
        x: jax.Array,
        projections: Projections,
        biases: Sequence[jax.Array | None],
        tiles: jax.Array,
        heights: tuple[int, ...],
        *,
        sources: jax.Array | None = None,
        epilogue: Callable[..., jax.Array] = lambda product: product,
        out_dtype: jax.typing.DTypeLike = jnp.bfloat16,
    ) -> jax.Array:
        """See `pallas_kernels.gpu.matmul.grouped_matmul`."""
        from pallas_kernels.gpu.interpreted import Interpreted
        from pallas_kernels.gpu.matmul import Operand, grouped_matmul

        context, matmul = self.context, self._matmul(projections)
        operands = [
            Operand(
                blocks=weights.arrays["blocks"],
                encoding=encoding,
                factors=weights.arrays.get("factors", weights.arrays.get("expert_scales")),
                bias=None if bias is None else packing.pad_columns(bias),
                block_scales=weights.arrays.get("block_scales") if matmul.fp8_rows else None,
            )
            for weights, encoding, bias in zip(projections, matmul.encodings, biases, strict=True)
        ]
        if matmul.fp8_rows:
            codes, x_scales = ACTIVATION_FORMATS["fp8"].quantize(x)
            x = layout.order_inputs(codes)
        else:
            x, x_scales = x.astype(jnp.bfloat16), None
        key = f"{self._key([projections])}, tiles of {heights[-1]}"
        candidates = tiling.tiling_candidates(self._chip, matmul, heights)
        return grouped_matmul(
            x,
            operands,
            tiles,
            x_scales=x_scales,
            sources=sources,
            n=projections[0].n,
            out_dtype=out_dtype,
            epilogue=epilogue,
            tiling=tuning.choose(key, candidates, context),
            warpgroup=Interpreted(self.warpgroup) if context.interpret else self.warpgroup,
        )

    @functools.cached_property
    def _chip(self) -> tiling.Chip:
        target = self.context.target
        chip = tiling.chip_for(target.compute_capability or (0, 0))
        if self.context.interpret:  # So few that each takes several items, as at real sizes.
            return dataclasses.replace(chip, multiprocessors=1)
        if target_of(device := attached_device()) == target:
            return dataclasses.replace(chip, multiprocessors=device.core_count)
        return chip

    def _matmul(self, projections: Projections) -> tiling.Matmul:
        _, depth, width, _ = projections[0].arrays["blocks"].shape
        return tiling.Matmul(
            encodings=tuple(packing.encoding_for(w.format, w.k) for w in projections),
            depth=depth,
            width=width,
            groups=min(self.rows, self.groups),
            fp8_rows=self.context.activations == "fp8",
        )

    def _key(self, kernels: Sequence[Projections]) -> str:
        shapes = (f"{'+'.join(str(w.format) for w in p)} {p[0].k}x{p[0].n}" for p in kernels)
        rows = 1 << (self.rows - 1).bit_length()
        return f"{self.warpgroup.name}, {', '.join(shapes)}, {rows} rows in {self.groups} groups"
