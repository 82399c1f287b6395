import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from layer_support import Mirror, assert_close, normal

import jmoe
from jmoe.backends import registry
from jmoe.conformance import reference
from jmoe.ops import batching, matmul

ROWS, K, N = 20, 32, 8
X, W = normal(0, ROWS, K), normal(1, 3, K, N)
MIRROR = Mirror()


@pytest.fixture(scope="module")
def portable():
    return jmoe.quantize(W, "int8")


@pytest.fixture(scope="module")
def prepared(portable):
    """Its backend leaves NaN in the rows that jmoe must zero."""
    return portable.prepare(backend=MIRROR, interpret=True, dtype=jnp.float32)


@pytest.mark.every_jax
@settings(max_examples=100)
@given(st.lists(st.integers(-2, 9), min_size=5, max_size=5), st.integers(-4, 7))
@example([8, 0, 8, 0, 0], 0)
@example([3, 2**31 - 1, 2**31 - 1, 2**31 - 1, 5], 1)
@example([1, 2, 3, 4, 5], 2**31 - 1)
@example([1, 2, 3, 4, 5], -(2**31))
def test_any_sizes_and_any_traced_offset_are_clamped(portable, prepared, sizes, offset):
    y = jmoe.grouped_matmul(X, prepared, np.int32(sizes), group_offset=jnp.int32(offset))
    expected = reference.grouped_matmul(X, portable.packed, sizes, offset)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert not np.asarray(y)[~expected.any(axis=1)].any()


def test_float_arrays_match_ragged_dot():
    sizes = np.uint8([7, 0, 11])
    expected = jax.lax.ragged_dot(X, W, sizes.astype(np.int32), precision="highest")
    assert_close(jmoe.grouped_matmul(X, W, sizes), expected)
    assert jmoe.grouped_matmul(X[:0], W, sizes).shape == (0, N)
    with jax.enable_x64(True):
        y = jmoe.grouped_matmul(X.astype(float), W.astype(float), [7, -(2**40), 11])
        assert y.dtype == jnp.float64
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("x_dtype", "options", "least", "out"),
    [
        (jnp.float32, {}, jnp.float32, jnp.float32),
        (jnp.float16, {}, jnp.bfloat16, jnp.float16),
        (jnp.float32, {"dtype": jnp.bfloat16, "out_dtype": jnp.float16}, jnp.bfloat16, jnp.float16),
    ],
)
def test_types_follow_x_unless_they_are_given(x_dtype, options, least, out):
    class Spy(Mirror):
        def grouped_matmul(self, x, weights, groups, out_dtype, context):
            self.dtype = context.dtype
            return jnp.zeros((len(x), weights.n), out_dtype)

    spy = Spy(layout="portable-v1")
    y = jax.eval_shape(
        lambda: jmoe.grouped_matmul(X.astype(x_dtype), W, [1, 2, 3], backend=spy, **options)
    )
    assert (spy.dtype, y.dtype) == (least, out)


@pytest.mark.every_jax
def test_vmap_folds_rows_and_loops_over_sizes(portable, prepared):
    xs, sizes = normal(2, 2, ROWS, K), np.int32([[5, 0, 9], [1, 17, 1]])
    for axis in (None, 0):
        run = jax.vmap(lambda x, sizes: jmoe.grouped_matmul(x, prepared, sizes), (0, axis))
        ys = run(xs, sizes if axis == 0 else sizes[0])
        for b in range(2):
            chosen = sizes[b if axis == 0 else 0].tolist()
            assert_close(ys[b], reference.grouped_matmul(xs[b], portable.packed, chosen))


def test_chunks_may_cut_groups(portable, monkeypatch):
    class Short(Mirror):
        def grouped_matmul(self, x, *arguments):
            assert len(x) == 7
            return super().grouped_matmul(x, *arguments)

    monkeypatch.setattr(batching, "SCRATCH_LIMIT", 8 * 4 * (K + 2 * N))
    w = portable.prepare(backend=Short(), interpret=True)
    y = jmoe.grouped_matmul(X, w, [2, 9, 0, 8], group_offset=1)
    assert_close(y, reference.grouped_matmul(X, portable.packed, [2, 9, 0, 8], 1))


def test_portable_weights_are_never_repacked_and_warn_once(portable, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {"mirror": Mirror()})
    monkeypatch.setattr(matmul, "_advised", set())
    assert portable.selection.backend == "native-cpu"
    assert "prepare" in portable.selection.rejected["mirror"][0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jmoe.grouped_matmul(X, portable, [1, 2, 3], backend="xla")
        assert not caught
        for _ in range(2):
            jmoe.grouped_matmul(X, portable, [1, 2, 3])
    (warning,) = caught
    assert "mirror would be faster" in str(warning.message) and warning.filename == __file__
    with pytest.raises(ValueError, match=r"mirror +reads only weights that `prepare` has repacked"):
        jmoe.grouped_matmul(X, portable, [1, 2, 3], backend="mirror")


def test_prepared_weights_keep_their_backend_and_their_values(portable, prepared):
    assert prepared.prepare(interpret=True).selection.backend == "mirror"
    assert (prepared.shape, prepared.format) == (W.shape, "int8")
    np.testing.assert_array_equal(jmoe.dequantize(prepared), jmoe.dequantize(portable))
    with pytest.raises(ValueError, match="backend is 'xla', but w is prepared for mirror"):
        jmoe.grouped_matmul(X, prepared, [1, 2, 3], backend="xla")


def test_a_backend_never_computes_in_less_precision_than_was_asked(portable):
    half = Mirror(features=MIRROR.features - {"float32 arithmetic"})
    with pytest.raises(ValueError, match=r"does not support float32 arithmetic.*w\.prepare"):
        jmoe.grouped_matmul(X, portable.prepare(backend=half, interpret=True), [1, 2, 3])


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("target", "options"),
    [("cuda-sm90", {}), ("tpu-v6e", {}), ("tpu-v6e", {"activation_format": "fp8"})],
)
def test_a_call_that_the_kernel_declines_runs_on_xla(portable, target, options, monkeypatch):
    monkeypatch.setattr(matmul, "_advised", set())
    w, sizes = portable.prepare(target=target), np.int32([7, 0, 11])
    if w.selection.backend == "xla":
        pytest.skip("this JAX is too old for the kernel")

    @jax.jit
    def step(x, w):
        y, pull = jax.vjp(lambda x: jmoe.grouped_matmul(x, w, sizes, **options), x)
        return y, *pull(normal(2, ROWS, N))

    with pytest.warns(UserWarning, match="not support float32.*one at a time onto xla") as caught:
        y, dx = step(X, w)
        jax.eval_shape(lambda: jmoe.grouped_matmul(X[:5], w, sizes, **options))
    assert [warning.filename for warning in caught] == [__file__]
    expected, expected_dx = step(X, portable)
    assert_close(y, expected)
    assert_close(dx, expected_dx)
    with pytest.raises(ValueError, match="does not support float32"):
        jmoe.grouped_matmul(X, w, sizes, backend=w.selection.backend)


@pytest.mark.filterwarnings("error")
def test_weights_that_a_backend_reads_in_place_move_to_xla_for_free(portable, monkeypatch):
    half = Mirror(layout="portable-v1", features=MIRROR.features - {"float32 arithmetic"})
    monkeypatch.setattr(registry, "_registered", {"mirror": half})
    monkeypatch.setenv("JMOE_BACKEND", "mirror,xla")
    w = portable.prepare(interpret=True)
    assert w.selection.backend == "mirror"
    for backend in (None, "xla"):
        y = jmoe.grouped_matmul(X, w, [1, 2, 3], backend=backend)
        assert_close(y, reference.grouped_matmul(X, portable.packed, [1, 2, 3]))


def test_running_on_xla_instead_copies_no_stack():
    floats = jax.ShapeDtypeStruct((64, 4096, 4096), jnp.bfloat16)
    w = jax.eval_shape(lambda w: jmoe.quantize(w, "int8").prepare(target="tpu-v6e"), floats)
    x, sizes = jax.ShapeDtypeStruct((8, 4096), jnp.float32), np.ones(64, np.int32)
    with warnings.catch_warnings(action="ignore"):
        program = jax.jit(jmoe.grouped_matmul).lower(x, w, sizes).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes / 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.T}, r"x has shape \[32, 20\]; it should be \[rows, inputs=32\]"),
        ({"w": W[0]}, r"w has shape \[32, 8\]; it should be \[experts, inputs, outputs\]"),
        ({"w": W[:0]}, "no axis should be empty"),
        ({"group_sizes": [1, 2]}, "group_sizes has 2 groups"),
        ({"group_sizes": [1.0, 2, 3]}, "group_sizes has dtype float32"),
        ({"group_sizes": [[1, 2, 3]]}, r"group_sizes has shape \[1, 3\]"),
        ({"group_offset": 1}, "group_offset is 1; .* from 0 to 0"),
        ({"group_offset": [0]}, r"group_offset has shape \[1\]"),
        ({"dtype": jnp.float16}, "dtype is float16"),
        ({"out_dtype": jnp.int32}, "out_dtype is int32"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jmoe.grouped_matmul(**{"x": X, "w": W, "group_sizes": [1, 2, 3]} | changes)
