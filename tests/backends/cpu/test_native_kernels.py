"""The kernels of each instruction set: in this process, under AddressSanitizer, and emulated."""

import dataclasses
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
import standalone

import jmoe
from jmoe.backends import Context, Experts, Groups, check_backend
from jmoe.backends.cpu import NativeBackend, calls, library
from jmoe.backends.targets import parse_target
from jmoe.conformance import reference
from jmoe.conformance.samples import random_sample
from jmoe.conformance.suite import FORMATS
from jmoe.formats.spec import parse_format

pytestmark = pytest.mark.unoptimized

X86 = ["avx2", "avx512", "avx512_bf16"]
ODD_BLOCKS = ["int4-g3", "int2-g24-asym", "int8-b48x5-asym", "fp8-b20x40", "nvfp4-perm"]
TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-5}


@pytest.fixture(
    scope="module",
    params=[
        *[*X86, "neon"],
        *(pytest.param(f"asan-{name}", marks=pytest.mark.on_request("asan")) for name in X86),
        pytest.param("arm-neon", marks=pytest.mark.on_request("arm")),
    ],
)
def backend(request):
    kind, _, name = request.param.rpartition("-")
    needed = "avx512" if request.param == "asan-avx512_bf16" else name  # Its dot is emulated.
    if kind != "arm" and needed not in library.instruction_sets():
        pytest.skip(f"this processor has no {needed}")
    if not kind:
        yield NativeBackend(instruction_set=name)
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*standalone.command(kind), name], **pipes) as process:
        yield standalone.Standalone(process=process)
    assert process.returncode == 0


def context(dtype="bfloat16"):
    return Context(target=parse_target("cpu"), dtype=jnp.dtype(dtype))


def draw(format, *shape):
    return random_sample(np.random.default_rng(shape), parse_format(format), shape).packed()


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def multiply(backend, x, weights, bounds, first=0, dtype="bfloat16", threads=0):
    groups = Groups(np.int32(bounds), np.int32(first))
    call = calls.grouped_matmul(x, weights, groups, context(dtype), threads)
    return np.asarray(backend.execute(call))


def layer_of(format, hidden=160, width=72, count=5, **options):
    weights = {
        "gate": draw(format, count, hidden, width),
        "up": draw(format, count + 1, hidden, width),
        "down": draw(format, count, width, hidden),
    }
    up = weights["up"]
    weights["up"] = dataclasses.replace(up, arrays={k: a[1:] for k, a in up.arrays.items()})
    return reference.Layer(weights=weights, **options)


def run(backend, layer, x, ids, weights, first=0, dtype="bfloat16", threads=0):
    experts = Experts(
        **layer.weights,
        **{f"{name}_bias": bias for name, bias in layer.biases.items()},
        first_expert=np.int32(first),
        count=layer.weights["up"].shape[0],
        activation=layer.activation,
    )
    call = calls.run_experts(x, np.int32(ids), weights, experts, context(dtype), threads)
    return np.asarray(backend.execute(call))


def error(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.on_request("long")
def test_conformance(backend):
    """tests/conformance/test_conformance.py runs the whole suite, on the best instruction set."""
    groups = ["formats", "groups", "shapes", "routing", "features"]
    formats = ["int4", "nvfp4", "fp8", "int2-g64-asym", "int8", "mxfp4"]
    if backend.instruction_set == library.instruction_sets()[0]:
        pytest.skip("the whole suite runs on this one")
    if isinstance(backend, standalone.Standalone) and backend.instruction_set != "neon":
        pytest.skip("the other tests give the sanitizer every format and edge")
    results = check_backend(backend, cases=groups, formats=formats, size="small")
    assert {result.status for result in results} == {"passed"}


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_format_and_odd_blocks_with_few_rows_and_many(backend, dtype):
    for format in [*FORMATS, *ODD_BLOCKS]:
        weights = draw(format, 2, 203, 301)
        for sizes in ([1, 3], [67, 21]):
            x = normal(sum(sizes), 203)
            y = multiply(backend, x, weights, [0, sizes[0], sum(sizes)], dtype=dtype)
            expected = reference.grouped_matmul(x, weights, sizes)
            assert error(y, expected) <= TOLERANCES[dtype], (format, sizes)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "int2", "int8"])
def test_integer_sums_cannot_overflow(backend, format):
    """Every input and every code is the largest, with either sign."""
    sample = random_sample(np.random.default_rng(0), parse_format(format), (1, 64, 32))
    values = reference.VALUES[sample.format.element]
    sample.codes[..., :16], sample.codes[..., 16:] = values.argmax(), values.argmin()
    x, weights = np.float32([[1], [-1]]).repeat(64, axis=1), sample.packed()
    y = multiply(backend, x, weights, [0, 2])
    np.testing.assert_allclose(y, reference.grouped_matmul(x, weights, [2]), rtol=1e-5)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_an_outlier_leaves_the_other_inputs_as_exact_as_bfloat16(backend, format):
    """The outliers meet weights of zero, so that only the small inputs make the result."""
    sample = random_sample(np.random.default_rng(0), parse_format(format), (1, 512, 64))
    sample.codes[:, ::128] = np.abs(reference.VALUES[sample.format.element]).argmin()
    x, weights = normal(9, 512), sample.packed()
    x[:, ::128] = 100
    expected = reference.grouped_matmul(x, weights, [9])
    in_bfloat16 = reference.grouped_matmul(x.astype(jnp.bfloat16), weights, [9])
    assert error(multiply(backend, x, weights, [0, 9]), expected) <= error(in_bfloat16, expected)


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8", "bf16"])
def test_extreme_rows_come_out_as_in_float_arithmetic_and_touch_no_other(backend, format):
    weights, clean = draw(format, 1, 96, 40), normal(20, 96)
    x = clean.copy()
    x[0, 5], x[1, 40], x[2, 95], x[3], x[4] = np.inf, -np.inf, np.nan, x[3] * 1e-33, x[4] * 1e32
    y = multiply(backend, x, weights, [0, 20])
    with np.errstate(invalid="ignore"):
        expected = reference.grouped_matmul(x, weights, [20])
    np.testing.assert_array_equal(y[:3], expected[:3])
    assert np.isinf(y[:2]).any()
    assert max(error(y[row].astype(float), expected[row]) for row in (3, 4)) <= 1e-2
    np.testing.assert_array_equal(y[5:], multiply(backend, clean, weights, [0, 20])[5:])


@pytest.mark.parametrize("tokens", [1, 300])
def test_the_bits_do_not_depend_on_the_number_of_threads(backend, tokens):
    layer, x = layer_of("int4", hidden=544, width=264), normal(tokens, 544)
    ids, weights = np.arange(3 * tokens).reshape(-1, 3) % 4, normal(tokens, 3)
    alone = run(backend, layer, x, ids, weights, threads=1)
    assert error(alone, reference.run_experts(layer, x, ids, weights)) <= 1e-3
    for threads in (2, 2, 7, 64):
        np.testing.assert_array_equal(run(backend, layer, x, ids, weights, threads=threads), alone)


@pytest.mark.parametrize("function", calls.FUNCTIONS)
def test_activations_over_their_whole_range(backend, function):
    """One input and one output, so that the result is the activation itself."""
    one = dataclasses.replace(draw("f32", 1, 1, 1), arrays={"codes": np.ones((1, 1, 1), "f")})
    activation = jmoe.Activation(function=function)
    layer = reference.Layer(weights={"gate": None, "up": one, "down": one}, activation=activation)
    x = np.float32([*np.linspace(-12, 12, 481), -1e4, -100, 100, 1e4, np.inf, -np.inf, np.nan])
    ones = np.ones((len(x), 1), np.float32)
    y = run(backend, layer, x[:, None], 0 * ones, ones, dtype="float32")
    np.testing.assert_allclose(y[:, 0], activation(None, jnp.asarray(x)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("first", [0, 3, -2, 2**31 - 1, -(2**31)])
def test_bad_ids_and_offsets_contribute_nothing(backend, first):
    biases = {"down": normal(5, 160).astype(jnp.bfloat16)}
    layer, x, weights = layer_of("int4-asym-perm", biases=biases), normal(6, 160), normal(6, 2)
    ids = np.array([[0, 4], [-1, 5], [2**31 - 1, -(2**31)], [3, 3], [1, 10**6], [2, 0]])
    valid = np.where((ids >= 0) & (ids < 5), ids + first, -1)
    expected = reference.run_experts(layer, x, valid, weights)
    np.testing.assert_allclose(run(backend, layer, x, ids, weights, first), expected, atol=5e-3)


@pytest.mark.parametrize(
    ("bounds", "first", "sizes"),
    [
        ([-9, 2, 2**31 - 1, 4], 0, [2, 5, 0]),
        ([0, 5, 1, 6], 0, [5, 0, 1]),
        ([0, 2, 4, 7], 2, [0, 0, 2]),
        ([0, 2, 4, 7], -(2**31), [0, 0, 0]),
    ],
)
def test_bad_bounds_are_clamped(backend, bounds, first, sizes):
    weights, x = draw("nvfp4", 3, 40, 33), normal(7, 40)
    expected = reference.grouped_matmul(x, weights, sizes)
    np.testing.assert_allclose(multiply(backend, x, weights, bounds, first), expected, atol=2e-3)


def test_a_bad_permutation_reads_nothing_out_of_bounds(backend):
    weights, x = draw("int4-perm", 1, 32, 8), normal(1, 32)
    weights.arrays["permutation"][0] = np.resize([-(2**31), 2**31 - 1], 32)
    y = multiply(backend, x, weights, [0, 1])
    weights.arrays["permutation"][0] = np.arange(32)
    assert (
        error(y, reference.grouped_matmul(np.resize(x[0, [0, 31]], (1, 32)), weights, [1])) < 1e-3
    )


def test_an_array_of_the_wrong_size_is_refused(backend):
    weights = draw("int4", 2, 64, 8)
    weights.arrays["scales"] = weights.arrays["scales"][:, :1]
    with pytest.raises(RuntimeError, match="scales has 32 bytes; it should have 64"):
        multiply(backend, normal(1, 64), weights, [0, 1, 1])
