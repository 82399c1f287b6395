"""Each form of the xla backend, named, where the conformance suite would not reach it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmoe import aot
from jmoe.activation import Activation
from jmoe.backends import xla
from jmoe.backends.protocol import Context, Experts, Groups
from jmoe.backends.targets import parse_target
from jmoe.backends.xla import forms
from jmoe.conformance import reference
from jmoe.conformance.samples import random_sample
from jmoe.formats.packed import PackedWeights, portable_shapes
from jmoe.formats.spec import parse_format

FORMS = ["decode", "prefill", "batched"]
TOLERANCES = {"float32": 1e-6, "bfloat16": 1e-2}


def context(dtype="float32", target="cpu"):
    return Context(target=parse_target(target), dtype=jnp.dtype(dtype))


def sample(format, shape):
    return random_sample(np.random.default_rng(shape), parse_format(format), shape)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def use(monkeypatch):
    """Forces a form, as it runs on large matrices: unrolled, in several heights and in panels."""

    def use(form, panel_size=2**21):
        monkeypatch.setattr(xla, "choose_form", lambda *_: getattr(forms, form))
        monkeypatch.setattr(forms, "SMALL_MATRIX", 1)
        monkeypatch.setattr(forms, "CPU_PANEL", panel_size)
        monkeypatch.setattr(forms, "ACCELERATOR_PANEL", panel_size)

    return use


def multiply(x, weights, bounds, dtype="float32"):
    """Groups of experts 1 and up."""
    run = functools.partial(xla.BACKEND.grouped_matmul, out_dtype=x.dtype, context=context(dtype))
    return np.asarray(jax.jit(run)(x, weights, Groups(np.int32(bounds), np.int32(1))))


def check_matmul(format, k, n, dtype="float32"):
    weights = sample(format, (4, k, n)).packed()
    x = np.random.default_rng(0).standard_normal((16, k), np.float32)
    expected = reference.grouped_matmul(x, weights, [2, 9, 0, 3])
    assert (
        error(multiply(x, weights, [2, 11, 11, 14], dtype)[2:14], expected[2:14])
        < TOLERANCES[dtype]
    )


@pytest.mark.parametrize(
    "format",
    [
        pytest.param("nvfp4", marks=pytest.mark.every_jax),
        "mxfp4", "fp8", "fp8-b64x50-e8m0", "int2-channel", "int4-g48-asym-f16-perm",
        "int8-tensor-asym", "bf16", "f16",
    ],
)  # fmt: skip
def test_decode_streams_every_element_and_partial_blocks(use, format):
    use("decode")
    check_matmul(format, 160, 133)


@pytest.mark.parametrize("form", ["prefill", "batched"])
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("nvfp4", "float32"),
        ("fp8-b7x5", "float32"),
        ("int2-g5-asym", "float32"),
        ("f16", "float32"),
        ("bf16", "bfloat16"),
        # The gather transposes the rows, and XLA:CPU would fold that into a dot it cannot run.
        pytest.param("int4-g12-asym-perm", "bfloat16", marks=pytest.mark.every_jax),
    ],
)
def test_blocks_need_not_line_up_with_words_or_panels(use, form, format, dtype):
    use(form, panel_size=4096 if dtype == "float32" else 2**21)
    check_matmul(format, 51, 150, dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("format", "scales"),
    [("nvfp4", reference.VALUES["e4m3"][1:127]), ("fp8-channel", [1e-23, -1, 1e30])],
    ids=["nvfp4", "fp8"],
)
def test_the_smallest_codes_survive_every_scale(use, form, format, scales):
    use(form)
    weights = sample(format, (2, 16, len(scales)))
    weights.codes[:], weights.scales[:] = 1, scales
    x, packed = np.ones((1, 16), np.float32), weights.packed()
    np.testing.assert_allclose(multiply(x, packed, [0, 1]), x @ reference.matrix(packed, 1), 1e-6)


COUNT, TOKENS, TOP_K, POISONED = 6, 27, 3, 4
ROUTINGS = {
    "spread": np.random.default_rng(0).choice([0, 1, 2, 3, 5, COUNT], (TOKENS, TOP_K)),
    "all to the last": np.full((TOKENS, TOP_K), COUNT - 1),
    "none": np.full((TOKENS, TOP_K), COUNT),
    # Prefill has tiles of 8 to 32 rows here, and the batched form tiles of 16.
    "at the edges": np.repeat([0, 1, 2, 3, 5], [8, 9, 24, 33, 7]).reshape(TOP_K, -1).T,
    "one over": np.repeat([0, 1, 2, 3, 5], [17, 17, 17, 17, 13]).reshape(TOKENS, -1),
}


@pytest.mark.parametrize(
    ("form", "tokens", "gated"),
    [
        ("decode", 2, False),
        ("batched", 2, False),
        *(pytest.param(form, TOKENS, True, marks=pytest.mark.every_jax) for form in FORMS),
    ],
)
def test_the_second_layer_of_a_stack_under_any_routing_beside_nans(use, form, tokens, gated):
    """With x64 on, biases, and either a clamped gate or the weight on the input."""
    use(form)
    rng = np.random.default_rng(1)
    samples = {"up": sample("int4-asym", (12, 16, 24)), "down": sample("fp8", (12, 24, 16))}
    if gated:
        samples["gate"] = sample("nvfp4", (12, 16, 24))
    samples["down"].poison(COUNT + POISONED)
    samples["down"].poison(COUNT - 1)
    weights = {name: s.packed() for name, s in samples.items()}
    biases = {name: rng.normal(size=(12, w.n)).astype(jnp.bfloat16) for name, w in weights.items()}
    features = {
        "activation": Activation(alpha=1.7, beta=1, limit=1)
        if gated
        else Activation(function="gelu"),
        "weight_on_input": not gated,
    }
    experts = Experts(
        **{"gate": None} | weights | {f"{name}_bias": b for name, b in biases.items()} | features,
        first_expert=np.int32(COUNT),
        count=COUNT,
    )
    layer = reference.Layer(weights=weights, biases=biases, **features)
    x = rng.standard_normal((tokens, 16), np.float32)
    x[-1] = np.nan
    shares = rng.random((tokens, TOP_K), np.float32)
    run = jax.jit(functools.partial(xla.BACKEND.run_experts, context=context()))
    for name, ids in ROUTINGS.items():
        ids = ids[:tokens].astype(np.int32)
        with jax.enable_x64():
            y = run(x, ids, shares, experts)
        with np.errstate(invalid="ignore"):
            expected = reference.run_experts(layer, x, ids + COUNT, shares)
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5, err_msg=name)


def abstract(format, shape):
    format = parse_format(format)
    return PackedWeights(portable_shapes(format, shape), format, *shape[1:])


@pytest.mark.parametrize(
    ("target", "format", "k", "rows", "form"),
    [
        ("cpu", "int4", 64, 80, "decode"),
        ("cpu", "int4", 64, 81, "prefill"),
        ("cpu", "fp8", 64, 48, "decode"),
        ("cpu", "fp8", 64, 49, "prefill"),
        ("cpu", "int4", 60, 1, "prefill"),
        ("cpu", "int4-g12", 96, 1, "prefill"),
        ("rocm-gfx942", "int4", 64, 1, "batched"),
        ("an-invented-device", "bf16", 64, 4096, "batched"),
    ],
)
def test_the_choice_of_form(target, format, k, rows, form):
    projections = (abstract(format, (8, k, 8)),)
    work = forms.Work(ids=np.zeros((rows, 1)), groups=8, apply=None, projections=projections)
    assert forms.choose_form(work, context(target=target)).__name__ == form


def scan_over_qwen3(format, tokens, target, count=128):
    """A function and its arguments: 48 layers of experts, which hold over 2^31 weights each."""
    up, down = abstract(format, (48 * count, 2048, 768)), abstract(format, (48 * count, 768, 2048))

    def model(x, ids, shares, gate, up, down):
        experts = Experts(
            gate=gate, up=up, down=down, first_expert=0, count=count, activation=Activation()
        )

        def layer(x, index):
            moved = dataclasses.replace(experts, first_expert=index * count)
            y = xla.BACKEND.run_experts(x, ids, shares, moved, context("bfloat16", target))
            return y.astype(x.dtype), None

        return jax.lax.scan(layer, x, jnp.arange(48))[0]

    shape = jax.ShapeDtypeStruct
    routes = shape((tokens, 8), jnp.int32), shape((tokens, 8), jnp.float32)
    return model, shape((tokens, 2048), jnp.bfloat16), *routes, up, up, down


@pytest.mark.parametrize(
    ("format", "tokens", "megabytes"),
    [
        pytest.param("int4", 1, 8, marks=pytest.mark.every_jax),
        ("nvfp4", 16, 16),
        pytest.param("bf16", 16, 16, marks=pytest.mark.every_jax),
        ("f16", 512, 32),
        pytest.param("int4", 512, 32, marks=pytest.mark.every_jax),
    ],
)
def test_a_cpu_copies_and_widens_no_stack(format, tokens, megabytes):
    compiled = aot.compile_for(parse_target("cpu"), *scan_over_qwen3(format, tokens, "cpu"))
    assert compiled.memory_analysis().temp_size_in_bytes < megabytes * 1e6
    assert "xla_cpu_small_call" not in compiled.as_text()  # That would be a loop on one thread.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "format", "tokens"),
    [
        pytest.param("cuda-sm75", "int4", 1, marks=pytest.mark.toolchain("cuda")),
        pytest.param("cuda-sm75", "bf16", 64, marks=pytest.mark.toolchain("cuda")),
        pytest.param("tpu-v6e", "int4", 1, marks=pytest.mark.toolchain("tpu")),
    ],
)
def test_an_accelerator_copies_no_stack(target, format, tokens):
    """The smallest array, int4's scales, has 302 MB."""
    compiled = aot.compile_for(parse_target(target), *scan_over_qwen3(format, tokens, target, 64))
    assert compiled.memory_analysis().temp_size_in_bytes < 200e6


def multiplications(jaxpr):
    """In all the dots of a program with no loop or branch that depends on data."""
    total = 0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        assert name != "while"
        if name == "dot_general":
            total += equation.outvars[0].aval.size * equation.invars[0].aval.shape[-1]
        elif name == "cond":
            assert parameters["branches_platforms"]
            total += multiplications(parameters["branches"][-1].jaxpr)
        elif name in ("jit", "scan"):
            total += parameters.get("length", 1) * multiplications(parameters["jaxpr"].jaxpr)
    return total


@pytest.mark.parametrize(
    ("tokens", "count", "waste"), [(1, 128, 1), (1, 1024, 1), (4096, 128, 2.1)]
)
def test_the_batched_form_is_static_and_its_work_follows_the_rows(tokens, count, waste):
    model, *arguments = scan_over_qwen3("int4", tokens, "rocm-gfx942", count)
    needed = 48 * tokens * 8 * 3 * 2048 * 768
    assert needed <= multiplications(jax.make_jaxpr(model)(*arguments).jaxpr) <= waste * needed
