"""The training examples, at a small size."""

import runpy
from pathlib import Path

import numpy as np
import pytest

TESTS = Path(__file__).parents[1]
GRANITE = str(TESTS / "data" / "models" / "granitemoe")


def run(name, *arguments):
    return runpy.run_path(str(TESTS.parent / "examples" / name))["main"](arguments)


@pytest.mark.slow
def test_a_model_trained_from_scratch_learns_more_than_the_frequencies_of_bytes():
    losses = run("train_from_scratch.py", "--steps=200", "--width=64", "--depth=1")
    assert losses[0] > 5.5 and np.mean(losses[-20:]) < 2.8  # Frequencies alone give 3.26.


@pytest.mark.slow
def test_tuning_lowers_a_layers_int2_error_on_tokens_that_it_has_not_seen():
    before, after = run("recover_int2.py", GRANITE, "--layer=0", "--batch=256", "--sequences=16")
    assert before > 0.3 and after < 0.8 * before
