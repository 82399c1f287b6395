"""What `pallas-tpu` declines, and the tiles that it picks. Nothing here runs a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmoe
from jmoe.backends import tpu
from jmoe.formats.random import random_weights
from jmoe.formats.spec import parse_format
from pallas_kernels.tpu.chips import CHIPS
from pallas_kernels.tpu.tiling import tile_candidates


def config(hidden_size=2048, **fields):
    return jmoe.MoEConfig(
        hidden_size=hidden_size, intermediate_size=768, num_experts=8, top_k=2, **fields
    )


@pytest.mark.parametrize(
    ("layer", "format", "target", "reason"),
    [
        (config(), "int4-perm", "tpu-v6e", "input permutations"),
        (config(dtype=jnp.float32), "int4", "tpu-v6e", "float32 arithmetic"),
        (config(), "int4-g20", "tpu-v6e", "a multiple of 8 inputs, and these have 20"),
        (config(16384), "bf16", "tpu-v4", "all 16384 inputs of a tile in VMEM"),
        (config(), "int4", "tpu-v9", "tpu-v9 is none of them"),
    ],
)
def test_what_it_cannot_run_goes_to_xla_with_the_reason(layer, format, target, reason):
    selection = jmoe.select(layer, format, target=target)
    assert selection.backend == "xla"
    assert reason in " ".join(selection.rejected["pallas-tpu"])


@pytest.mark.parametrize("generation", CHIPS)
@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "int2", "fp8", "int8", "bf16"])
def test_prepared_weights_stay_packed(format, generation):
    def prepare():
        weights = jmoe.QuantizedWeights(random_weights(jax.random.key(0), format, (8, 2048, 768)))
        return weights, weights.prepare(target=f"tpu-{generation}", backend="pallas-tpu")

    portable, prepared = jax.eval_shape(prepare)
    # An FP8 block's scale is repeated for each output: 4 bytes for 128 weights.
    assert prepared.nbytes <= portable.nbytes * (1 + 4 / 128 if format == "fp8" else 1.001)


@pytest.mark.parametrize("generation", ["v4", "v5p"])
def test_both_cores_get_as_many_tiles(generation):
    encodings = [tpu.encoding_of(parse_format("int4"), 768, 2048)]
    tiles = tile_candidates(8, 8, encodings, CHIPS[generation])[0]
    assert 2048 % (2 * tiles.columns) == 0


def test_rows_follow_the_size_of_a_group():
    encodings = [tpu.encoding_of(parse_format("int4"), 2048, 768)] * 2
    rows = [
        tile_candidates(m, min(m, 128), encodings, CHIPS["v6e"])[0].rows for m in (8, 512, 32768)
    ]
    assert rows == [(16,), (32,), (128, 256)]


@pytest.mark.parametrize("limit", [7, 2**30])
def test_argsort_is_right_whether_or_not_keys_and_indices_share_a_word(limit):
    keys = np.random.default_rng(0).integers(0, limit, 100, np.int32)
    order = np.asarray(tpu._argsort(jnp.asarray(keys), limit))
    assert sorted(order) == list(range(100))
    np.testing.assert_array_equal(keys[order], np.sort(keys))
