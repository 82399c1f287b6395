"""The layers of well-known models."""

import math

import pytest

from jmoe.bench import shapes, subjects


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("granite", 0.0503),
        ("qwen3-30b-a3b", 0.604),
        ("mixtral-8x7b", 1.409),
        ("gpt-oss-20b", 0.796),
        ("deepseek-v3", 11.27),
    ],
)
def test_the_shapes_have_their_models_sizes(name, billions):
    config = shapes.shape_config(name)
    weights = config.num_experts * subjects.expert_bytes(config, "bf16") / 2
    assert math.isclose(weights, billions * 1e9, rel_tol=1e-3)
