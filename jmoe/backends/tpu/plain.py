"""The TPU kernel on weights that another library holds, read where they lie.

The layout is that of tpu-inference and tokamax: `[E, K, N]` codes in their own type, and float32
`[E, groups, 1, N]` scales. Selection never offers it, since `pallas-tpu`'s own decodes faster.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jmoe.backends import tpu
from jmoe.backends.protocol import Context, Groups, Problem, Target
from jmoe.formats.packed import PackedWeights, pack_fields, unpack_fields
from jmoe.formats.spec import Format
from pallas_kernels.tpu.chips import CHIPS, LANES, SUBLANES
from pallas_kernels.tpu.grouped_matmul import Matrices, make_schedule
from pallas_kernels.tpu.layout import Encoding
from pallas_kernels.tpu.tiling import SLAB, fits_at_all

CODE_DTYPES = {
    "bf16": jnp.bfloat16,
    "e4m3": jnp.float8_e4m3fn,
    "e2m1": jnp.float4_e2m1fn,
    "int8": jnp.int8,
    "int4": jnp.int4,
}


class PlainTpuBackend:
    name = "pallas-tpu-plain"
    platforms: tuple[str, ...] = ("tpu",)
    priority = 0
    layout = "tpu-plain-v1"
    features = frozenset(
        ["bfloat16 arithmetic", "f32 scales"] + [f"{element} elements" for element in CODE_DTYPES]
    )

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        able = [generation for generation, chip in CHIPS.items() if chip.narrow_types]
        if target.generation not in able:
            yield f"is written for TPU {', '.join(able)}; {target} is none of them"
            return
        for projection in problem.projections:
            encoding = _encoding(projection.format, projection.k, projection.n)
            block_k, block_n = encoding.block
            if block_k % SUBLANES or encoding.k % block_k or (encoding.scale and block_n > 1):
                yield f"needs K in equal blocks of a multiple of {SUBLANES} inputs, by 1 output"
            elif not fits_at_all([encoding, encoding], tpu.chip_of(target)):
                yield f"keeps all {encoding.k} inputs of a tile in VMEM; {target} has too little"

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        format = weights.format
        if not format.is_quantized:
            return weights.arrays
        fields = unpack_fields(weights.arrays["codes"], format.bits, weights.k) ^ _offset(format)
        codes = fields.astype(f"uint{format.bits}").view(CODE_DTYPES[format.element])
        return {"codes": codes, "scales": weights.arrays["scales"][:, :, None]}

    def unpack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        format = weights.format
        if not format.is_quantized:
            return weights.arrays
        fields = weights.arrays["codes"].view(f"uint{format.bits}").astype(jnp.uint8)
        codes = pack_fields(fields ^ _offset(format), format.bits)
        return {"codes": codes, "scales": weights.arrays["scales"][:, :, 0]}

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
        biases: jax.Array | None = None,
        activation: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    ) -> jax.Array:
        """With `[groups, 1, N]` biases, those are added to the products.

        With `activation`, the columns are `[gate | up]`, and the result is `activation(gate, up)`.
        """
        m, parts = x.shape[0], 2 if activation else 1
        if activation and weights.n % (2 * LANES):
            raise ValueError(f"gate and up have {weights.n} columns; each needs a multiple of 128")
        encoding = _encoding(weights.format, weights.k, weights.n // parts)
        matrices = [
            Matrices(arrays=weights.arrays, biases=biases, encoding=encoding, first_column=start)
            for start in range(0, weights.n, encoding.n)
        ]
        x = jnp.pad(x.astype(jnp.bfloat16), [(0, -m % SLAB), (0, encoding.padded_k - weights.k)])
        schedule = make_schedule(groups.bounds, groups.first_expert, m)
        combine: Callable[..., jax.Array] = activation or (lambda product: product)
        out = tpu.multiply(x, matrices, schedule, tpu.kernel_dtype(out_dtype), context, combine)
        return out[:m, : encoding.n].astype(out_dtype)

    def interpreter_faults(self) -> contextlib.AbstractContextManager[None]:
        return tpu.BACKEND.interpreter_faults()


def view(codes: jax.Array, scales: jax.Array | None) -> PackedWeights:
    """The arrays as they are, with the format that their types and shapes spell."""
    _, k, n = codes.shape
    element = next((name for name, dtype in CODE_DTYPES.items() if codes.dtype == dtype), None)
    held = "no" if scales is None else scales.dtype.name
    if element is None or held != ("no" if element == "bf16" else "float32"):
        raise ValueError(f"{BACKEND.name} does not read {codes.dtype} weights with {held} scales")
    if scales is None:
        return PackedWeights({"codes": codes}, Format(element=element), k, n)
    groups = scales.shape[1]
    if scales.shape != (len(codes), groups, 1, n) or k % groups:
        raise ValueError(f"scales of shape {scales.shape} do not fit weights of {codes.shape}")
    block_k = k // groups if groups > 1 else None
    format = Format(element=element, block_k=block_k, block_n=1, scale="f32")
    return PackedWeights({"codes": codes, "scales": scales}, format, k, n)


def _encoding(format: Format, k: int, n: int) -> Encoding:
    return dataclasses.replace(tpu.encoding_of(format, k, n), plain=True)


def _offset(format: Format) -> int:
    """What turns offset-binary integer codes into two's complement, and back."""
    return 1 << (format.bits - 1) if format.is_integer else 0


BACKEND = PlainTpuBackend()
