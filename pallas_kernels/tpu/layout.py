"""How one expert's matrix is stored for the kernel: every array is int32 words along K.

    codes        [K * bits / 32, N], with K and N padded by zeros to a multiple of 128
    scales       [words, N]: a row for each group of inputs, and a column for each output
    zero_points  [words, N], like the scales: a byte each, offset by `2 ** (bits - 1)`

XLA gives an array with an awkward shape a layout of its own choice, and then copies it for the
kernel on every call. None of these shapes is awkward.

The kernel also reads the *plain* layout, in which other libraries hold weights:

    codes        [K, N], in their own type, with no padding
    scales       float32 [groups, 1, N]
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.tpu.chips import LANES, Chip, round_up
from pallas_kernels.tpu.decoders import CHUNK, Decoder, code_decoder, scale_decoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """A `[k, n]` matrix of `(decode(code) - zero_point) * scale`.

    Attributes:
        element: f32, bf16, f16, e4m3, e2m1, int8, int4 or int2.
        scale: f32, bf16, f16, e4m3 or e8m0; None for no scales.
        block: Inputs and outputs that share a scale. Edge blocks may be partial.
        zero_points: Whether each block has one.
        plain: Whether it is held in the plain layout. Then blocks divide K.
    """

    k: int
    n: int
    element: str
    scale: str | None
    block: tuple[int, int]
    zero_points: bool = False
    plain: bool = False

    def __str__(self) -> str:
        scales = f" {self.scale}/{self.block[0]}" if self.scale else ""
        marks = " asym" * self.zero_points + " plain" * self.plain
        return f"{self.element}{scales}{marks} {self.k}x{self.n}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.k, self.n

    @property
    def padded_k(self) -> int:
        return round_up(self.k, CHUNK)

    @property
    def padded_n(self) -> int:
        return round_up(self.n, LANES)

    @property
    def stored_k(self) -> int:
        return self.k if self.plain else self.padded_k

    @property
    def group(self) -> int:
        """Inputs for each stored row of scales. Rows repeat where blocks do not divide K."""
        if self.block[0] >= self.k:
            return self.stored_k
        return math.gcd(self.block[0], self.stored_k)

    @property
    def groups(self) -> int:
        return self.stored_k // self.group

    def decoders(self, chip: Chip) -> dict[str, Decoder]:
        """Of each stored array."""
        decoders = {"codes": code_decoder(self.element, chip, in_order=self.plain)}
        if self.scale:
            decoders["scales"] = scale_decoder(self.scale, chip)
        if self.zero_points:
            decoders["zero_points"] = scale_decoder("uint8", chip)
        return decoders

    def word_rows(self, chip: Chip) -> dict[str, int]:
        """Of each stored array: 1, 2, 4 or a multiple of 8, which HBM tiles hold with no gap."""
        rows = {}
        for name, decoder in self.decoders(chip).items():
            words = pl.cdiv((self.padded_k if name == "codes" else self.groups) * decoder.bits, 32)
            rows[name] = round_up(words, min(pl.next_power_of_2(words), 8))
        return rows


def pack(fields: dict[str, jax.Array], encoding: Encoding, chip: Chip) -> dict[str, jax.Array]:
    """One expert's stored arrays.

    `fields` holds bit patterns as uint32: `[k, n]` codes, and a scale and a zero point for each
    block. Integer codes are two's complement.
    """
    rows = encoding.word_rows(chip)
    arrays = {}
    for name, decoder in encoding.decoders(chip).items():
        values = fields[name]
        if name != "codes":
            block_k, block_n = encoding.block
            values = jnp.repeat(values, pl.cdiv(block_k, encoding.group), axis=0)[: encoding.groups]
            values = jnp.repeat(values, block_n, axis=1)[:, : encoding.n]
        shape = rows[name] * 32 // decoder.bits, encoding.padded_n
        padding = [(0, whole - held) for whole, held in zip(shape, values.shape, strict=True)]
        arrays[name] = to_words(jnp.pad(values, padding), decoder)
    return arrays


def unpack(arrays: dict[str, jax.Array], encoding: Encoding, chip: Chip) -> dict[str, jax.Array]:
    """The inverse of `pack`."""
    fields = {}
    for name, decoder in encoding.decoders(chip).items():
        values = _from_words(arrays[name], decoder)[:, : encoding.n]
        if name == "codes":
            fields[name] = values[: encoding.k]
        else:
            block_k, block_n = encoding.block
            values = values[:: pl.cdiv(block_k, encoding.group), ::block_n]
            fields[name] = values[: pl.cdiv(encoding.k, block_k)]
    return fields


def _arrangement(decoder: Decoder, n: int) -> tuple[tuple[int, ...], jax.Array]:
    """The shape `[chunks, planes, words, fields, n]` of the codes, and where each field starts."""
    planes = len(decoder.planes)
    width = decoder.bits * planes
    words = CHUNK * decoder.bits // 32 if planes > 1 else 1
    starts = jnp.arange(0, 32, width, dtype=jnp.uint32).reshape(1, 1, -1, 1)
    return (-1, planes, words, 32 // width, n), starts


def to_words(codes: jax.Array, decoder: Decoder) -> jax.Array:
    """uint32 `[rows, n]` codes to the words that `decoder` reads."""
    n, top = codes.shape[1], decoder.bits - 1
    shape, starts = _arrangement(decoder, n)
    codes = codes.reshape(shape)
    fields = sum(
        (codes[:, plane] & (2**top - 1)) << low_at | (codes[:, plane] >> top) << top_at
        for plane, (low_at, top_at) in enumerate(decoder.planes)
    )
    return (fields << starts).sum(axis=2, dtype=jnp.uint32).reshape(-1, n).view(jnp.int32)


def _from_words(words: jax.Array, decoder: Decoder) -> jax.Array:
    n, top = words.shape[1], decoder.bits - 1
    shape, starts = _arrangement(decoder, n)
    fields = words.view(jnp.uint32).reshape(-1, shape[2], 1, n) >> starts
    planes = [
        (fields >> low_at) & (2**top - 1) | ((fields >> top_at) & 1) << top
        for low_at, top_at in decoder.planes
    ]
    return jnp.stack(planes, axis=1).reshape(-1, n)
