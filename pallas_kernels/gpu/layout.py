"""Packs one expert into blocks, so that a stage is one copy and a thread's share is one load.

An expert is uint32 `[ceil(K / 128), ceil(N / 64), block words]`. What lies past K and N is zero.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp

from pallas_kernels.gpu.encoding import (
    BITS,
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    QUADS,
    Encoding,
    move_bits,
    places,
)


def _split(
    name: str, encoding: Encoding, depth: int, width: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A section's matrix as small axes, and the order in which blocks store those."""
    if name != "codes":
        # [K blocks, group, N blocks, quad, column] to [.., quad, group, column]: a column a half.
        return (depth, BLOCK_DEPTH // encoding.group, width, QUADS, 2), (0, 2, 3, 1, 4)
    # [K blocks, j // slots, slot, thread % 4, half, N blocks, quad, column]
    # to [K blocks, N blocks, quad, thread % 4, j // slots, column, slot, half].
    slots = len(places(encoding.element))
    shape = (depth, BLOCK_DEPTH // 8 // slots, slots, 4, 2, width, QUADS, 2)
    return shape, (0, 5, 6, 3, 1, 7, 2, 4)


def pack_blocks(encoding: Encoding, fields: dict[str, jax.Array]) -> jax.Array:
    """Blocks from bit patterns: `codes [K, N]`, and `scales` and `zero_points [K / group, N]`."""
    k, n = fields["codes"].shape
    depth, width = math.ceil(k / BLOCK_DEPTH), math.ceil(n / BLOCK_COLUMNS)
    packed = []
    for name, section in encoding.sections.items():
        kind, owners, count = section.kind, section.owners, section.words
        shape, axes = _split(name, encoding, depth, width)
        rows = depth * BLOCK_DEPTH // (1 if name == "codes" else encoding.group)
        field = fields[name]
        field = jnp.pad(field, ((0, rows - field.shape[0]), (0, -n % BLOCK_COLUMNS)))
        halves = field.reshape(shape).transpose(axes).reshape(depth, width, owners, -1, 2)
        pairs = halves[..., 0].astype(jnp.uint32) | halves[..., 1].astype(jnp.uint32) << 16
        slots = places(kind)
        pairs = jnp.pad(pairs, [(0, 0)] * 3 + [(0, count * len(slots) - pairs.shape[-1])])
        pairs = pairs.reshape(depth, width, owners, count, len(slots))
        words = functools.reduce(
            operator.or_,
            (move_bits(pairs[..., i], range(BITS[kind]), slot) for i, slot in enumerate(slots)),
        )
        runs = words.reshape(depth, width, owners, -1, section.run).swapaxes(2, 3)
        packed.append(runs.reshape(depth, width, -1))
    return jnp.concatenate(packed, axis=-1)


def order_inputs(codes: jax.Array) -> jax.Array:
    """FP8 rows `[T, K]` in the order of a block's bytes, so that its words need no decoding."""
    return codes.reshape(len(codes), -1, 2, 8).swapaxes(2, 3).reshape(codes.shape)


def unpack_blocks(encoding: Encoding, blocks: jax.Array) -> dict[str, jax.Array]:
    """The inverse of `pack_blocks`, in uint16 and with the padding left on."""
    depth, width, _ = blocks.shape
    fields = {}
    for name, section in encoding.sections.items():
        kind, owners, count = section.kind, section.owners, section.words
        runs = blocks[..., section.start : section.end]
        words = runs.reshape(depth, width, -1, owners, section.run).swapaxes(2, 3)
        words = words.reshape(depth, width, owners, count)
        pairs = jnp.stack([move_bits(words, slot, range(BITS[kind])) for slot in places(kind)], -1)
        pairs = pairs.reshape(depth, width, owners, -1)
        if name != "codes":
            pairs = pairs[..., : BLOCK_DEPTH // encoding.group]
        halves = jnp.stack([pairs, pairs >> 16], axis=-1).astype(jnp.uint16)
        shape, axes = _split(name, encoding, depth, width)
        halves = halves.reshape([shape[axis] for axis in axes])
        restored = halves.transpose([axes.index(axis) for axis in range(len(axes))])
        fields[name] = restored.reshape(-1, width * BLOCK_COLUMNS)
    return fields
