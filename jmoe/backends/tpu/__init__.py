"""The `pallas-tpu` backend: Mosaic kernels for TPU v4 to v7."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jmoe.backends import tuning
from jmoe.backends.protocol import Context, Experts, Groups, Problem, Target
from jmoe.formats.packed import PackedWeights, pack_fields, portable_shapes, unpack_fields
from jmoe.formats.spec import Format
from pallas_kernels.tpu import compat, layout
from pallas_kernels.tpu.chips import CHIPS, SUBLANES, Chip
from pallas_kernels.tpu.grouped_matmul import Matrices, Schedule, grouped_matmul, make_schedule
from pallas_kernels.tpu.tiling import SLAB, fits_at_all, tile_candidates

_ELEMENTS = ("bf16", "f16", "f32", "e4m3", "e2m1", "int8", "int4", "int2")
_SCALES = ("bf16", "f16", "f32", "e4m3", "e8m0")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


class TpuBackend:
    name = "pallas-tpu"
    platforms = ("tpu",)
    priority = 100
    layout = "tpu-v1"
    features = frozenset(
        ["bfloat16 arithmetic", "zero points", "expert scales"]
        + [f"{element} elements" for element in _ELEMENTS]
        + [f"{scale} scales" for scale in _SCALES]
    )
    fused_features = frozenset(
        ["gate", "no gate", "biases", "weight on input"]
        + ["activation alpha", "activation beta", "activation limit"]
        + [f"{function} activation" for function in _ACTIVATIONS]
    )

    def objections(self, problem: Problem, target: Target) -> Iterator[str]:
        if target.generation not in CHIPS:
            yield f"is written for TPU {', '.join(CHIPS)}; {target} is none of them"
            return
        encodings = [encoding_of(p.format, p.k, p.n) for p in problem.projections]
        for block in sorted({e.block[0] for e in encodings if e.group % SUBLANES}):
            yield f"needs scale blocks of a multiple of {SUBLANES} inputs, and these have {block}"
        # Any two projections of one shape may be a gate and an up, which share a kernel.
        pairs = [(a, b) for a, b in itertools.combinations(encodings, 2) if a.shape == b.shape]
        tiled = [*pairs, *zip(encodings)]
        for k in sorted({e[0].k for e in tiled if not fits_at_all(e, chip_of(target))}):
            yield f"keeps all {k} inputs of a tile in VMEM, and {target} has too little for that"

    def pack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        format, encoding = weights.format, encoding_of(weights.format, weights.k, weights.n)

        def pack_one(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
            fields = {}
            for name in encoding.decoders(chip_of(target)):
                array = arrays[name]
                if name == "codes" and format.is_quantized:
                    array = unpack_fields(array, format.bits, weights.k)
                fields[name] = _recode(array.view(f"uint{8 * array.itemsize}"), name, format)
            return arrays | layout.pack(fields, encoding, chip_of(target))

        return jax.lax.map(pack_one, weights.arrays)

    def unpack(self, weights: PackedWeights, target: Target) -> dict[str, jax.Array]:
        format, encoding = weights.format, encoding_of(weights.format, weights.k, weights.n)
        portable = portable_shapes(format, weights.shape)

        def unpack_one(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
            arrays = dict(arrays)
            for name, fields in layout.unpack(arrays, encoding, chip_of(target)).items():
                fields, dtype = _recode(fields, name, format), portable[name].dtype
                if name == "codes" and format.is_quantized:
                    fields = pack_fields(fields, format.bits)
                arrays[name] = fields.astype(f"uint{8 * dtype.itemsize}").view(dtype)
            return arrays

        return jax.lax.map(unpack_one, weights.arrays)

    def grouped_matmul(
        self,
        x: jax.Array,
        weights: PackedWeights,
        groups: Groups,
        out_dtype: np.dtype,
        context: Context,
    ) -> jax.Array:
        m = len(x)
        matrices = _matrices(weights, None, groups.first_expert, len(groups.bounds) - 1)
        padding = (0, -m % SLAB), (0, matrices.encoding.padded_k - weights.k)
        schedule = make_schedule(groups.bounds, groups.first_expert, m)
        x = jnp.pad(x.astype(jnp.bfloat16), padding)
        out = multiply(x, [matrices], schedule, kernel_dtype(out_dtype), context)
        return out[:m, : weights.n].astype(out_dtype)

    def run_experts(
        self,
        x: jax.Array,
        expert_ids: jax.Array,
        expert_weights: jax.Array,
        experts: Experts,
        context: Context,
    ) -> jax.Array:
        """One kernel for gate, up and the activation, and one for down. XLA moves the rows."""
        (tokens, hidden), top_k = x.shape, expert_ids.shape[1]
        m, count = tokens * top_k, experts.count
        view = functools.partial(_matrices, first_expert=experts.first_expert, count=count)
        first = [view(experts.up, experts.up_bias)]
        if experts.gate is not None:
            first.append(view(experts.gate, experts.gate_bias))

        # Choice-major, so that the sum over choices is over the leading axis. Sorts and comparisons
        # stand in for scatters, which a TPU runs one element at a time.
        ids, weights = expert_ids.T.reshape(-1), expert_weights.T.reshape(-1, 1)
        order = _argsort(ids, count + 1)
        places = _argsort(order, m)
        edges = jnp.arange(count + 1, dtype=jnp.int32)
        bounds = jnp.sum(ids[None, :] < edges[:, None], axis=1, dtype=jnp.int32)
        schedule = make_schedule(bounds, experts.first_expert, m)

        order = jnp.pad(order, (0, -m % SLAB))
        rows = jnp.pad(x, [(0, 0), (0, first[0].encoding.padded_k - hidden)])
        if experts.weight_on_input:
            rows = _take(rows, order % tokens).astype(jnp.float32) * _take(weights, order)
            rows = rows.astype(jnp.bfloat16)
        else:
            rows = _take(rows.astype(jnp.bfloat16), order % tokens)

        def activate(up: jax.Array, gate: jax.Array | None = None) -> jax.Array:
            return experts.activation(gate, up)

        rows = multiply(rows, first, schedule, jnp.bfloat16, context, activate)
        down = view(experts.down, experts.down_bias)
        out = multiply(rows, [down], schedule, kernel_dtype(x.dtype), context)

        out = _take(out, places).reshape(top_k, tokens, -1)[..., :hidden].astype(jnp.float32)
        if not experts.weight_on_input:
            out *= expert_weights.T[..., None]
        # Slots with no expert sort past the last group, where the kernel writes nothing.
        out = jnp.where(expert_ids.T[..., None] < count, out, 0)
        return out.sum(axis=0).astype(x.dtype)

    def scratch_bytes(self, experts: Experts, top_k: int, context: Context) -> int:
        """For each choice: its input and hidden rows, and its output row sorted and unsorted."""
        up = encoding_of(experts.up.format, experts.up.k, experts.up.n)
        return top_k * ((2 + 4 + 4) * up.padded_k + 2 * up.padded_n)

    def interpreter_faults(self) -> contextlib.AbstractContextManager[None]:
        return compat.raising_on_races()


def encoding_of(format: Format, k: int, n: int) -> layout.Encoding:
    """The kernels' description of a `[k, n]` matrix in `format`."""
    return layout.Encoding(
        k=k,
        n=n,
        element=format.element,
        scale=format.scale,
        block=format.block_shape(k, n),
        zero_points=format.zero_points,
    )


def chip_of(target: Target) -> Chip:
    return CHIPS[str(target.generation)]


def _recode(fields: jax.Array, name: str, format: Format) -> jax.Array:
    """Offset-binary integer codes to two's complement, or back, as uint32."""
    is_offset = name == "codes" and format.is_integer
    return fields.astype(jnp.uint32) ^ (1 << (format.bits - 1) if is_offset else 0)


def kernel_dtype(wanted: np.dtype) -> DTypeLike:
    return jnp.bfloat16 if wanted == jnp.bfloat16 else jnp.float32


def _argsort(keys: jax.Array, limit: int) -> jax.Array:
    """Of keys below `limit`. Where a key and its index fit one word, only that word is sorted."""
    indices = jnp.arange(len(keys), dtype=jnp.int32)
    if limit * len(keys) >= 2**31:
        return jax.lax.sort((keys, indices), num_keys=1, is_stable=False)[1]
    return jax.lax.sort(keys * len(keys) + indices, is_stable=False) % len(keys)


def _take(rows: jax.Array, indices: jax.Array) -> jax.Array:
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _matrices(
    weights: PackedWeights, biases: jax.Array | None, first_expert: jax.Array, count: int
) -> Matrices:
    """The kernel's view of all experts' weights, and of the small arrays of those in use."""
    encoding = encoding_of(weights.format, weights.k, weights.n)
    arrays = dict(weights.arrays)
    multipliers, biases = jax.tree.map(
        lambda array: jax.lax.dynamic_slice_in_dim(array, first_expert, count).astype(jnp.float32),
        (arrays.pop("expert_scales", None), biases),
    )
    if biases is not None:
        biases = jnp.pad(biases, [(0, 0), (0, encoding.padded_n - weights.n)])[:, None]
    return Matrices(arrays=arrays, multipliers=multipliers, biases=biases, encoding=encoding)


def multiply(
    x: jax.Array,
    matrices: Sequence[Matrices],
    schedule: Schedule,
    out_dtype: DTypeLike,
    context: Context,
    combine: Callable[..., jax.Array] = lambda product: product,
) -> jax.Array:
    chip = chip_of(context.target)
    encodings = [matrix.encoding for matrix in matrices]
    rows, groups = map(pl.next_power_of_2, (schedule.rows, schedule.most_groups))
    key = f"{BACKEND.name} {' + '.join(map(str, encodings))}, {rows} rows in {groups} groups"
    candidates = tile_candidates(schedule.rows, schedule.most_groups, encodings, chip)
    checked = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=chip.cores)
    return grouped_matmul(
        x,
        matrices,
        schedule,
        combine=combine,
        out_dtype=out_dtype,
        tiles=tuning.choose(key, candidates, context),
        chip=chip,
        interpret=checked if context.interpret else None,
    )


BACKEND = TpuBackend()
