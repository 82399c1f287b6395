"""`native-cpu` is chosen on a CPU, and a program written for `xla` cannot tell."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import SHARED, H, assert_close, config, make_layer, normal, random_layer

import jmoe
from jmoe.backends.cpu import NativeBackend, library

pytestmark = [pytest.mark.every_jax, pytest.mark.unoptimized]

X = normal(1, 6, H)
CALL = jax.jit(jmoe.MoE.__call__)


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4").portable().prepare()


def native_calls(text):
    return text.count("custom_call @jmoe_")


def test_it_is_the_default_and_needs_no_check(layer):
    assert (layer.selection.backend, layer.selection.check) == ("native-cpu", "not needed")
    assert "unchecked" not in str(layer.selection)
    assert native_calls(CALL.lower(layer, X).as_text()) == 1
    assert layer.portable().selection.backend == "xla"
    assert native_calls(CALL.lower(layer.portable(), X).as_text()) == 0
    assert_close(layer(X), layer.portable()(X))


def test_a_float_shared_expert_follows_the_routed_ones():
    layer = make_layer(0, *SHARED)
    assert native_calls(CALL.lower(layer, X).as_text()) == 2
    assert native_calls(CALL.lower(layer.prepare(backend="xla"), X).as_text()) == 0


def test_what_it_declines_runs_on_xla():
    selection = jmoe.select(config(activation_format="fp8"), "fp8", target="cpu")
    assert selection.backend == "xla"
    assert selection.rejected["native-cpu"] == ("does not support fp8 activations",)


def test_a_traced_program_is_xlas_when_exported_or_lowered_elsewhere(layer):
    program = jax.jit(lambda x: layer(x))
    expected = program(X)
    for platform in ("cuda", "tpu"):
        assert native_calls(program.trace(X).lower(lowering_platforms=(platform,)).as_text()) == 0
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"tokens, {H}"), X.dtype)
    for x in (X, symbolic):
        exported = jax.export.export(program)(x)
        assert native_calls(exported.mlir_module()) == 0
        assert_close(exported.call(X), expected)


def test_grouped_matmul_exports_with_symbolic_rows(layer):
    w, sizes = layer.weights()["up"], jnp.array([1, 0, 3, 2])
    program = jax.jit(lambda x: jmoe.grouped_matmul(x, w, sizes, backend="native-cpu"))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"rows, {H}"), X.dtype)
    assert_close(jax.export.export(program)(shape).call(X), program(X))


def test_it_runs_without_jit_and_on_sharded_tokens(layer):
    with jax.disable_jit():
        assert_close(layer(X), CALL(layer.portable(), X))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("tokens",))
    assert_close(layer(jax.device_put(X, jax.NamedSharding(mesh, jax.P("tokens")))), layer(X))


def test_state_passes_between_it_and_xla(layer):
    on_xla = layer.prepare(backend="xla")
    flat = jax.tree.flatten_with_path(nnx.state(on_xla))[0]
    assert [path for path, _ in jax.tree.flatten_with_path(nnx.state(layer))[0]] == [
        path for path, _ in flat
    ]
    stacked = jmoe.stack([layer, on_xla])
    assert stacked.selection.backend == "xla"
    assert_close(stacked(X, 0), layer(X))


def test_weights_prepared_by_default_still_run_on_a_named_xla(layer):
    w = layer.weights()["up"].prepare()
    assert w.selection.backend == "native-cpu"
    y = jmoe.grouped_matmul(X, w, [1, 0, 3, 2], backend="xla")
    assert_close(y, jmoe.grouped_matmul(X, w, [1, 0, 3, 2]))


def test_scratch_memory_does_not_grow_with_the_tokens(layer):
    def peak(tokens):
        library.take_peak_scratch_bytes()
        layer(normal(0, tokens, H)).block_until_ready()
        return library.take_peak_scratch_bytes()

    assert 0 < peak(20_000) <= 1.25 * peak(2_000)


def test_an_instruction_set_that_is_absent_is_a_reason():
    with pytest.raises(ValueError, match="JMOE_CPU_ISA is 'mmx'; on this processor it should be"):
        jmoe.select(config(), "int4", target="cpu", backend=NativeBackend(instruction_set="mmx"))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (None, "was never built"),
        ({"failure": "there is no compiler"}, "was not built, as there is no compiler"),
        ({"jaxlib": "99.0"}, "needs jaxlib 99.0 or later"),
        ({"jaxlib": "0.10.2"}, "does not load"),
    ],
)
def test_a_missing_library_is_a_reason(record, reason, tmp_path, monkeypatch):
    if record:
        (tmp_path / "build.json").write_text(json.dumps(record))
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    selection = jmoe.select(config(), "int4", target="cpu")
    assert selection.backend == "xla"
    assert reason in selection.rejected["native-cpu"][0]
