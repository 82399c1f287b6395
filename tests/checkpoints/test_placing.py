"""Arrays that are read from a checkpoint, on their way to the device."""

import jax
import ml_dtypes
import numpy as np
import pytest

from jmoe.checkpoints import placing


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (7,), (3, 1100), (1100, 1030)])
def test_transposed_arrays_arrive_with_their_values(dtype, shape):
    experts = np.random.default_rng(0).integers(0, 200, (2, *shape[::-1])).astype(dtype)
    experts = [np.asarray(expert).T for expert in experts]
    stack = placing.read_experts(2, lambda index: {"codes": experts[index]})["codes"]
    assert isinstance(stack, jax.Array)
    np.testing.assert_array_equal(stack, np.stack(experts), strict=True)
    np.testing.assert_array_equal(placing.place(experts[1]), experts[1], strict=True)


@pytest.mark.every_jax
def test_a_placed_array_is_on_the_default_device_and_may_be_donated():
    with jax.default_device(device := jax.devices("cpu")[1]):
        array = placing.place(np.ones((64, 64), np.float32))
        assert array.devices() == {device}
        assert (jax.jit(lambda a: a + 1, donate_argnums=0)(array) == 2).all()
