"""The table of quantization conventions: from the tensors that each one stores to portable arrays.

Files hold a matrix as `[N, K]` unless a convention says otherwise. Only bits are moved, so codes
and scales arrive exactly as they were stored.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import numpy as np

from jmoe._math import ceil_div
from jmoe._text import printable
from jmoe.checkpoints.matrix import (
    FLOATS,
    Arrays,
    Matrix,
    Module,
    pack_rows,
    rows_to_codes,
    unpack_rows,
)
from jmoe.checkpoints.schemes import GptqZeros, Quantization, Scheme
from jmoe.checkpoints.settings import CheckpointError
from jmoe.checkpoints.tensors import Tensor
from jmoe.formats.spec import FAMILIES, Format

_E8M0 = {"U8": "e8m0", "F8_E8M0": "e8m0"}
_SCALAR = ((), (1,), (1, 1))
_ACTIVATION_TENSORS = {
    "input_scale", "input_global_scale", "input_zero_point", "activation_scale",
    "output_scale", "output_zero_point",
}  # fmt: skip

Stored = tuple[Scheme, Callable[[], Arrays]]


def _unquantized(module: Module, quantization: Quantization) -> Stored:
    weight = module.take("weight", FLOATS, (module.n, module.k))
    return Scheme(FAMILIES[FLOATS[weight.dtype]]), lambda: {"codes": weight.read_finite().T}


def _one_byte(module: Module, quantization: Quantization) -> Stored:
    """FP8 and INT8, a byte to a weight, as DeepSeek, compressed-tensors and ModelOpt write them."""
    weight = module.take("weight", ("F8_E4M3", "I8"), (module.n, module.k))
    integer = weight.dtype == "I8"
    quantization.require(module, "compressed-tensors", *([] if integer else ["fp8", "modelopt"]))
    suffixes = ["weight_scale"]
    if quantization.method == "fp8":
        scheme = quantization.fp8()
        suffixes.insert(0, "weight_scale_inv")  # It multiplies, in spite of its name.
    elif quantization.method == "modelopt":
        scheme = _modelopt_fp8(module)
    else:
        scheme = quantization.compressed_tensors(module, "int" if integer else "float")
    suffix = next((s for s in suffixes if s in module.tensors), suffixes[0])
    format, read_scales = _scales(module, suffix, scheme.format)
    if not integer and format.bits != 8:
        raise CheckpointError(f"{weight} is F8_E4M3, but the config says {format.element}")
    zero_points = None
    if format.zero_points or "weight_zero_point" in module.tensors:
        zero_points = module.take("weight_zero_point", [weight.dtype], *_grids(module, format))

    def read() -> Arrays:
        fields = _offset_binary(weight, format) if integer else weight.read_finite()
        arrays = {"codes": pack_rows(fields, format.bits).T, "scales": read_scales()}
        if zero_points and integer:
            arrays["zero_points"] = _as_grid(_offset_binary(zero_points, format), module, format)
        elif zero_points and zero_points.read().astype(np.float32).any():
            raise CheckpointError(f"{zero_points} is not zero, but FP8 has no zero points")
        return arrays

    return _with_groups(module, "weight_g_idx", dataclasses.replace(scheme, format=format), read)


def _modelopt_fp8(module: Module) -> Scheme:
    """ModelOpt's config does not give each module's blocks, so the scale's shape must."""
    shape = module.tensors["weight_scale"].shape if "weight_scale" in module.tensors else ()
    name = "tensor" if shape in _SCALAR else "block" if len(shape) == 4 else "channel"
    block_k, block_n = {"tensor": (None, None), "channel": (None, 1), "block": (128, 128)}[name]
    return Scheme(Format(element="e4m3", block_k=block_k, block_n=block_n), name != "block")


def _packed_integers(module: Module, quantization: Quantization) -> Stored:
    """compressed-tensors' `pack-quantized`: the portable words, transposed."""
    quantization.require(module, "compressed-tensors")
    scheme = quantization.compressed_tensors(module, "int")
    n, k, bits = module.n, module.k, scheme.format.bits
    words = module.take("weight_packed", ["I32"], (n, ceil_div(k * bits, 32)))
    format, read_scales = _scales(module, "weight_scale", scheme.format)
    shape = zero_points = None
    if "weight_shape" in module.tensors:
        shape = module.take("weight_shape", ("I64", "I32"), (2,), (3,))
    groups, rows = format.scale_shape(k, n)
    if format.zero_points or "weight_zero_point" in module.tensors:
        found = module.tensors.get("weight_zero_point")
        if found and found.dtype == "I8":  # Older releases do not pack them.
            zero_points = module.take("weight_zero_point", ["I8"], *_grids(module, format))
        else:
            zero_points = module.take(
                "weight_zero_point", ["I32"], (ceil_div(rows * bits, 32), groups)
            )

    def read() -> Arrays:
        if shape and (sizes := shape.read().tolist())[-2:] != [n, k]:
            raise CheckpointError(f"{shape} holds {sizes}, but the config implies {[n, k]}")
        arrays = {"codes": rows_to_codes(words.read(), bits, k), "scales": read_scales()}
        if zero_points and zero_points.dtype == "I8":
            arrays["zero_points"] = _as_grid(_offset_binary(zero_points, format), module, format)
        elif zero_points:
            arrays["zero_points"] = unpack_rows(zero_points.read().T, bits, rows)
        return arrays

    return _with_groups(module, "weight_g_idx", dataclasses.replace(scheme, format=format), read)


def _packed_floats(module: Module, quantization: Quantization) -> Stored:
    """compressed-tensors' NVFP4, whose global scale divides, and its MXFP4."""
    quantization.require(module, "compressed-tensors")
    scheme = quantization.compressed_tensors(module, "float")
    name = {16: "nvfp4", 32: "mxfp4"}.get(scheme.format.block_k or 0)
    if name is None or scheme.format.bits != 4:
        raise CheckpointError(
            f"{module.name} holds 4-bit floats, but {quantization.settings.file} does not give it "
            "num_bits 4 and a group_size of 16 or 32"
        )
    read = _e2m1(module, FAMILIES[name], "weight_packed", "weight_global_scale", divides=True)
    return dataclasses.replace(scheme, format=FAMILIES[name]), read


def _modelopt_nvfp4(module: Module, quantization: Quantization) -> Stored:
    quantization.require(module, "modelopt")
    quantization.settings.choice("group_size", (16,), 16)
    read = _e2m1(module, FAMILIES["nvfp4"], "weight", "weight_scale_2", divides=False)
    return Scheme(FAMILIES["nvfp4"]), read


def _e2m1(
    module: Module, format: Format, codes: str, global_scale: str, *, divides: bool
) -> Callable[[], Arrays]:
    pairs = module.take(codes, ["U8"], (module.n, ceil_div(module.k, 2)))
    _, read_scales = _scales(module, "weight_scale", format)
    overall = module.take(global_scale, FLOATS, *_SCALAR) if format.expert_scale else None

    def read() -> Arrays:
        arrays = {"codes": rows_to_codes(pairs.read(), 4, module.k), "scales": read_scales()}
        if overall:
            value = overall.read_finite().astype(np.float32).reshape(())
            if divides and abs(value) < np.finfo(np.float32).tiny:
                raise CheckpointError(f"{overall} is {value}, and the weights are divided by it")
            arrays["expert_scales"] = np.asarray(np.float32(1) / value if divides else value)
        return arrays

    return read


def _mxfp4_blocks(module: Module, quantization: Quantization) -> Stored:
    """gpt-oss's MXFP4."""
    quantization.require(module, "mxfp4")
    blocks = module.take("blocks", ["U8"], (module.n, ceil_div(module.k, 32), 16))
    format, read_scales = _scales(module, "scales", FAMILIES["mxfp4"])

    def read() -> Arrays:
        codes = rows_to_codes(
            blocks.read().reshape(module.n, -1)[:, : ceil_div(module.k, 2)], 4, module.k
        )
        return {"codes": codes, "scales": read_scales()}

    return Scheme(format), read


def _gptq_or_awq(module: Module, quantization: Quantization) -> Stored:
    """Both hold `[K, N]`, under the same names."""
    quantization.require(module, "gptq", "awq")
    awq = quantization.method == "awq"
    format, rule = (quantization.awq(), None) if awq else quantization.gptq(module)
    n, k, bits = module.n, module.k, format.bits
    groups, words_along_n = format.scale_shape(k, n)[0], ceil_div(n * bits, 32)
    shape = (k, words_along_n) if awq else (ceil_div(k * bits, 32), n)
    words = module.take("qweight", ["I32"], shape)
    scales = module.take("scales", FLOATS, (groups, n))
    zeros = module.take("qzeros", ["I32"], (groups, words_along_n))

    def read() -> Arrays:
        if rule is None:
            codes = pack_rows(_unpack_awq(words.read(), n).T, bits).T
            zero_points = _unpack_awq(zeros.read(), n)
        else:
            codes = rows_to_codes(words.read().T, bits, k)
            zero_points = _gptq_zero_points(zeros, rule, bits, n, quantization.settings.file)
        return {"codes": codes, "scales": scales.read_finite(), "zero_points": zero_points}

    scheme = Scheme(
        dataclasses.replace(format, scale=FLOATS[scales.dtype]), quantization.declares_activations
    )
    return _with_groups(module, "g_idx", scheme, read)


def _gptq_zero_points(zeros: Tensor, rule: GptqZeros, bits: int, n: int, config: str) -> np.ndarray:
    words = zeros.read().view(np.uint32)
    if rule.midpoint:
        # Writers fill symmetric files with the midpoint, that less one, or zero, in either version.
        if np.ptp(unpack_rows(words, bits, n)):
            warnings.warn(
                printable(
                    f"{config} says sym is true, so every zero point is taken as the midpoint, but "
                    "the stored ones vary; if the weights are asymmetric, set sym to false"
                ),
                stacklevel=1,
            )
        return np.full((len(words), n), 2 ** (bits - 1), np.uint8)
    # Version 1 subtracts 1 from every field in one 32-bit operation, so a zero point of 0
    # borrows from its neighbour. Only one addition of 0001 0001 ... 0001 undoes that.
    ones = np.uint32(0xFFFFFFFF // (2**bits - 1) if rule.less_one else 0)
    return unpack_rows(words + ones, bits, n)


def _unpack_awq(words: np.ndarray, n: int) -> np.ndarray:
    """From the lowest bits up, the fields of a word are outputs 0 2 4 6 1 3 5 7."""
    fields = unpack_rows(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 2, 4)
    return fields.swapaxes(2, 3).reshape(len(words), -1)[:, :n]


# The tensor that holds the codes, its types, and its reader. The first row that matches wins.
CONVENTIONS = (
    ("qweight", ["I32"], _gptq_or_awq),
    ("weight_packed", ["I32"], _packed_integers),
    ("weight_packed", ["U8"], _packed_floats),
    ("blocks", ["U8"], _mxfp4_blocks),
    ("weight", ["U8"], _modelopt_nvfp4),
    ("weight", ["F8_E4M3", "I8"], _one_byte),
    ("weight", [*FLOATS], _unquantized),
)
CODE_TENSORS = {suffix for suffix, _, _ in CONVENTIONS}


def recognize(module: Module, quantization: Quantization, *, bias: bool) -> tuple[Matrix, bool]:
    """The matrix that a module holds, and whether the checkpoint quantizes its input.

    Every tensor of the module must be accounted for, so that none is ignored by mistake.
    """
    for suffix, dtypes, convention in CONVENTIONS:
        if suffix in module.tensors and module.tensors[suffix].dtype in dtypes:
            scheme, read = convention(module, quantization)
            break
    else:
        for suffix in CODE_TENSORS & module.tensors.keys():
            tensor = module.tensors[suffix]
            raise CheckpointError(f"{tensor} is {tensor.dtype}, which jmoe does not read there")
        raise CheckpointError(f"the weight of {module.name} is missing from the checkpoint")
    offsets = None
    if bias or "bias" in module.tensors:
        offsets = module.take("bias", FLOATS, (module.n,))
    for suffix in module.tensors.keys() - _ACTIVATION_TENSORS:
        raise CheckpointError(
            f"{module.tensors[suffix]} is no part of {scheme.format} weights, and jmoe does not "
            "know what it does"
        )

    def read_unbiased() -> Arrays:
        if offsets and offsets.read().any():  # Old GPTQ files give every module a bias of zeros.
            raise CheckpointError(f"{offsets} is not zero, but this family has no such bias")
        return read()

    matrix = Matrix(
        name=module.name,
        format=scheme.format,
        k=module.k,
        n=module.n,
        read=read if bias else read_unbiased,
        bias=offsets if bias else None,
    )
    return matrix, scheme.quantizes_activations or bool(module.tensors)


def _grids(module: Module, format: Format) -> list[tuple[int, ...]]:
    """The shapes under which files hold one value for each block."""
    columns, rows = format.scale_shape(module.k, module.n)
    shapes = [(rows, columns), (rows, 1, columns, 1)]
    return shapes + [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)


def _as_grid(values: np.ndarray, module: Module, format: Format) -> np.ndarray:
    return values.reshape(format.scale_shape(module.k, module.n)[::-1]).T


def _scales(module: Module, suffix: str, format: Format) -> tuple[Format, Callable[[], np.ndarray]]:
    """The format with its scale type, and a reader of the block scales."""
    if format.element == "e2m1":
        types = _E8M0 if format.scale == "e8m0" else {"F8_E4M3": "e4m3"}
    else:
        types = FLOATS if format.is_integer else FLOATS | _E8M0
    tensor = module.take(suffix, types, *_grids(module, format))
    if tensor.dtype == "U8":
        tensor = dataclasses.replace(tensor, dtype="F8_E8M0")
    format = dataclasses.replace(format, scale=types[tensor.dtype])
    return format, lambda: _as_grid(tensor.read_finite(), module, format)


def _offset_binary(tensor: Tensor, format: Format) -> np.ndarray:
    """Two's complement bytes as unsigned fields."""
    fields = tensor.read().view(np.uint8) + np.uint8(2 ** (format.bits - 1))
    if fields.max() > 2**format.bits - 1:
        raise CheckpointError(f"{tensor} holds values beyond the config's {format.bits} bits")
    return fields


def _with_groups(module: Module, suffix: str, scheme: Scheme, read: Callable[[], Arrays]) -> Stored:
    """Adds activation order: a tensor gives each input's group, and inputs are sorted by it."""
    if scheme.format.block_k is None or scheme.format.block_k >= module.k:
        scheme = dataclasses.replace(
            scheme, format=dataclasses.replace(scheme.format, permuted=False)
        )
    if not scheme.format.permuted and suffix not in module.tensors:
        return scheme, read
    groups = module.take(suffix, ("I32", "I64"), (module.k,))
    return scheme, functools.partial(_sort_inputs, read, groups, scheme.format)


def _sort_inputs(read: Callable[[], Arrays], tensor: Tensor, format: Format) -> Arrays:
    arrays, groups = read(), tensor.read()
    inputs, order = np.arange(len(groups)), np.argsort(groups, kind="stable")
    size = format.block_k or len(groups)
    if not np.array_equal(groups[order], inputs // size):
        cause = "holds -1, so it was never calibrated" if groups.min() == -1 else None
        raise CheckpointError(f"{tensor} {cause or f'does not put {size} inputs in each group'}")
    if not np.array_equal(order, inputs):
        fields = unpack_rows(arrays["codes"].T, format.bits, len(groups))
        arrays["codes"] = pack_rows(fields[:, order], format.bits).T
    return arrays | {"permutation": order.astype(np.int32)}
