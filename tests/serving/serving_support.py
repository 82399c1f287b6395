"""What the tests of the real stacks share."""

import importlib.metadata
import os

import jax
import numpy as np
import pytest

from benchmarks.sglang_server import OFFLINE


def need(package, case):
    """Skips the calling module without `package`. With it, makes importing it safe."""
    try:
        importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        reason = f"{package} needs an environment of its own: run `bash .ci/serving {case}`"
        pytest.skip(reason, allow_module_level=True)
    os.environ.update(OFFLINE)
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_numpy_rank_promotion", "allow")  # The stacks rely on it.


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
