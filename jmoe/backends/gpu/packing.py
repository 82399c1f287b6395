"""Portable weights to the GPU kernel's blocks, and back.

The packed arrays are:

    blocks          Codes, with the scales and zero points that vary along K, for each column.
    factors         float32 scales that do not vary along K, applied after the matmul.
    block_scales    For FP8 activations: a float32 for each block, if one scale covers it.
    expert_scales   As they came.
    codes, scales   As they came, where the blocks do not hold them exactly.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jmoe._math import ceil_div
from jmoe.formats.dequantize import decode_scales
from jmoe.formats.packed import PackedWeights, pack_fields, portable_shapes, unpack_fields
from jmoe.formats.spec import FLOAT_DTYPES, Format
from pallas_kernels.gpu.encoding import BLOCK_COLUMNS, BLOCK_DEPTH, Encoding
from pallas_kernels.gpu.layout import pack_blocks, unpack_blocks

Arrays = dict[str, jax.Array]


def encoding_for(format: Format, k: int) -> Encoding:
    if format.element == "f32":
        return Encoding(element="bf16")
    if format.block_k is None or format.block_k >= k:
        return Encoding(element=format.element, zero_points=format.zero_points)
    return Encoding(
        element=format.element,
        group=math.gcd(format.block_k, BLOCK_DEPTH),
        scale="bf16" if format.scale == "f32" else format.scale,
        zero_points=format.zero_points,
    )


def has_block_scales(format: Format) -> bool:
    """Whether `format` is FP8 with scales that each cover whole blocks of the kernel's."""
    whole = (format.block_k or 1) % BLOCK_DEPTH == (format.block_n or 1) % BLOCK_COLUMNS == 0
    return format.element == "e4m3" and whole


def pad_columns(values: jax.Array) -> jax.Array:
    """`[E, N]` to float32, in whole blocks of columns."""
    return jnp.pad(values.astype(jnp.float32), ((0, 0), (0, -values.shape[1] % BLOCK_COLUMNS)))


def _repeats(weights: PackedWeights, encoding: Encoding) -> tuple[int, int]:
    """How often the blocks repeat one portable scale, along K and along N."""
    block_k, block_n = weights.format.block_shape(weights.k, weights.n)
    return ceil_div(block_k, encoding.group), block_n


def _bits(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.dtype.itemsize}"))


def pack(weights: PackedWeights) -> Arrays:
    format, k, n = weights.format, weights.k, weights.n
    encoding = encoding_for(format, k)
    along_k, along_n = _repeats(weights, encoding)

    def spread(values: jax.Array) -> jax.Array:
        repeated = _bits(values).repeat(along_k, axis=0).repeat(along_n, axis=1)
        return repeated[: ceil_div(k, encoding.group), :n]

    def pack_expert(arrays: Arrays) -> jax.Array:
        if not format.is_quantized:
            values = arrays["codes"].astype(FLOAT_DTYPES[encoding.element])
            return pack_blocks(encoding, {"codes": _bits(values)})
        if format.scale == "f32":
            arrays = arrays | {"scales": arrays["scales"].astype(jnp.bfloat16)}
        fields = {name: spread(arrays[name]) for name in encoding.sections if name != "codes"}
        codes = unpack_fields(arrays["codes"], format.bits, k)
        return pack_blocks(encoding, fields | {"codes": codes})

    packed = {"blocks": lax.map(pack_expert, weights.arrays)}
    if format.element != encoding.element:
        packed["codes"] = weights.arrays["codes"]
    if format.scale != encoding.scale:
        packed["scales"] = weights.arrays["scales"]
    if format.expert_scale:
        packed["expert_scales"] = weights.arrays["expert_scales"]
    if encoding.scale and has_block_scales(format):
        depth, width = packed["blocks"].shape[1:3]
        scales = decode_scales(weights.arrays["scales"], format).repeat(along_k, axis=1)
        packed["block_scales"] = scales.repeat(ceil_div(along_n, BLOCK_COLUMNS), axis=2)[
            :, :depth, :width
        ]
    if format.is_quantized and encoding.scale is None:
        factors = decode_scales(weights.arrays["scales"][:, 0], format)
        if format.expert_scale:
            factors *= weights.arrays["expert_scales"][:, None]
        whole = factors.shape[1] == 1
        packed["factors"] = (
            factors[:, 0] if whole else pad_columns(factors.repeat(along_n, 1)[:, :n])
        )
    return packed


def unpack(weights: PackedWeights) -> Arrays:
    format, k, n = weights.format, weights.k, weights.n
    encoding = encoding_for(format, k)
    along_k, along_n = _repeats(weights, encoding)
    shapes = portable_shapes(format, weights.shape)
    kept = {name: array for name, array in weights.arrays.items() if name in shapes}

    def unpack_expert(blocks: jax.Array) -> Arrays:
        arrays = {}
        for name, field in unpack_blocks(encoding, blocks).items():
            if name in kept:
                continue
            (_, rows, columns), dtype = shapes[name].shape, shapes[name].dtype
            field = (
                field[:k, :n] if name == "codes" else field[::along_k, ::along_n][:rows, :columns]
            )
            if name == "codes" and format.is_quantized:
                arrays[name] = pack_fields(field, format.bits)
            else:
                narrow = dtype.itemsize == 1
                arrays[name] = (
                    field.astype(dtype) if narrow else lax.bitcast_convert_type(field, dtype)
                )
        return arrays

    return lax.map(unpack_expert, weights.arrays["blocks"]) | kept
