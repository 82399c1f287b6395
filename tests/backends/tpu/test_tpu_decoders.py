"""Each chip's decoders over every code, and the layout that feeds them."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import pallas as pl

from pallas_kernels.tpu import layout
from pallas_kernels.tpu.chips import CHIPS
from pallas_kernels.tpu.decoders import CHUNK, code_decoder, scale_decoder

pytestmark = pytest.mark.every_jax

TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "uint8": np.uint8,
    "int8": np.int8,
    "int4": ml_dtypes.int4,
    "int2": ml_dtypes.int2,
}
ELEMENTS = ["bf16", "f16", "e4m3", "e2m1", "int8", "int4", "int2"]
GENERATIONS = ["v4", "v6e", "v7"]  # v5e and v5p have the decoders of v6e.


def check_every_code(decoder, name):
    shape = 2 * CHUNK, 256
    codes = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) % 2**decoder.bits

    def kernel(words, out):
        out[...] = decoder.decode(words[...]).astype(jnp.float32)

    decode = pl.pallas_call(kernel, jax.ShapeDtypeStruct(shape, jnp.float32), interpret=True)
    got = jax.jit(lambda codes: decode(layout.to_words(codes, decoder)))(codes.astype(np.uint32))
    with np.errstate(invalid="ignore"):
        raw = codes.astype(f"uint{max(decoder.bits, 8)}")
        expected = raw.view(TYPES[name]).astype(np.float32)
        if name == "e8m0":
            expected[codes == 0] = 0  # 2^-127 is subnormal, and a TPU has none.
        np.testing.assert_array_equal(np.asarray(got) * np.float32(decoder.gain), expected)


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("element", ELEMENTS)
def test_every_weight_code_is_decoded_exactly(element, generation):
    check_every_code(code_decoder(element, CHIPS[generation]), element)


@pytest.mark.parametrize("generation", ["v4", "v6e"])
@pytest.mark.parametrize("scale", ["f16", "e4m3", "e8m0", "uint8"])
def test_every_scale_code_is_decoded_exactly(scale, generation):
    check_every_code(scale_decoder(scale, CHIPS[generation]), scale)


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.sampled_from(GENERATIONS),
    st.sampled_from(ELEMENTS),
    st.tuples(st.integers(1, 600), st.integers(1, 200)),
    st.tuples(st.sampled_from([8, 24, 32, 128, 192, 256]), st.sampled_from([1, 48, 128])),
)
def test_unpacking_undoes_packing(generation, element, shape, block):
    (k, n), chip, rng = shape, CHIPS[generation], np.random.default_rng(0)
    block = min(block[0], k), min(block[1], n)
    encoding = layout.Encoding(
        k=k, n=n, element=element, scale="f16", block=block, zero_points=True
    )
    blocks = pl.cdiv(k, block[0]), pl.cdiv(n, block[1])
    fields = {
        name: rng.integers(0, 2**decoder.bits, shape if name == "codes" else blocks, np.uint32)
        for name, decoder in encoding.decoders(chip).items()
    }
    round_trip = jax.jit(lambda f: layout.unpack(layout.pack(f, encoding, chip), encoding, chip))
    np.testing.assert_equal(jax.device_get(round_trip(fields)), fields)
