"""The TPU kernel, interpreted, on weights in the layout of tpu-inference."""

import pytest

from jmoe.backends.tpu.plain import BACKEND
from jmoe.conformance import check_backend

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]


@pytest.mark.parametrize(
    ("generation", "format"), [("v5e", "int8-f32"), ("v6e", "int4-f32"), ("v7", "fp8-channel")]
)
def test_it_reads_every_code_and_walks_ragged_groups(generation, format):
    results = check_backend(
        BACKEND,
        target=f"tpu-{generation}",
        interpret=True,
        formats=[format],
        dtypes=["bfloat16"],
        cases=["formats/every_code", "formats/pack_and_unpack", "groups/ragged"],
    )
    assert [result.status for result in results] == ["passed"] * 3
