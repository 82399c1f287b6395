"""The CPU is the attached device here, and backends that wrap `xla` play the kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from layer_support import BIASES, XLA, H, Mirror, assert_close, dense_reference, make_layer, normal

import jmoe
from jmoe.backends import Experts
from jmoe.backends.registry import BUILT_IN, get_backend
from jmoe.formats.packed import pack_fields, unpack_fields
from jmoe.formats.random import random_weights
from jmoe.ops.composed import run_composed
from jmoe.ops.first_use import suspended


def weights(format):
    return jmoe.QuantizedWeights(random_weights(jax.random.key(0), format, (2, 32, 384)))


@dataclasses.dataclass
class Faulty(Mirror):
    """Changes the portable arrays before it multiplies, in calls with these numbers of rows."""

    change: object = None
    rows: range = range(10**6)
    calls: int = 0

    def grouped_matmul(self, x, weights, groups, out_dtype, context):
        self.calls += 1
        weights = self.portable(weights, context)
        if self.change and len(x) in self.rows:
            weights = dataclasses.replace(weights, arrays=weights.arrays | self.change(weights))
        return XLA.grouped_matmul(x, weights, groups, out_dtype, context)


def flush_smallest_code(weights):
    bits = weights.format.bits
    codes = unpack_fields(weights.arrays["codes"], bits, weights.k)
    return {"codes": pack_fields(jnp.where(codes % 2 ** (bits - 1) == 1, 0, codes), bits)}


def flush_smallest_scale(weights):
    return {"scales": jnp.where(weights.arrays["scales"] == 1, 0, weights.arrays["scales"])}


def not_a_number(weights):
    return {"expert_scales": weights.arrays["expert_scales"] * jnp.nan}


def crash(weights):
    raise NotImplementedError("no such instruction\nand a long dump")


def test_a_sound_kernel_is_checked_once_even_inside_a_trace():
    backend, w = Faulty(), weights("nvfp4")
    assert jax.jit(lambda w: w.prepare(backend=backend))(w).selection.check == "passed"
    assert backend.calls == 2
    assert "checked against xla" in str(w.prepare(backend=backend).selection)
    assert backend.calls == 2


@pytest.mark.parametrize(
    ("format", "fault", "reason"),
    [
        ("nvfp4", {"change": flush_smallest_code, "rows": range(2)}, "at 1 tokens it differs"),
        ("nvfp4", {"change": flush_smallest_scale, "rows": range(2, 999)}, "at 512 tokens"),
        ("fp8", {"change": flush_smallest_code}, "differs from xla"),
        ("nvfp4", {"change": not_a_number}, "differs from xla by nan"),
        ("nvfp4", {"change": crash}, "NotImplementedError: no such instruction"),
    ],
)
def test_a_faulty_kernel_warns_and_gives_way(format, fault, reason):
    backend = Faulty(**fault)
    with pytest.warns(RuntimeWarning, match=f"mirror failed .*{reason}.*xla runs instead"):
        selection = weights(format).prepare(backend=[backend, "xla"]).selection
    assert selection.backend == "xla"
    assert reason in selection.rejected["mirror"][0]


def test_it_raises_if_named_alone_or_if_processes_must_agree(monkeypatch):
    backend = Faulty(change=crash)
    with pytest.raises(ValueError, match=r"mirror +failed its first-use check"):
        weights("nvfp4").prepare(backend=backend)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(RuntimeError, match="all must take the same backend"):
        weights("nvfp4").prepare(backend=[backend, "xla"])


@pytest.mark.parametrize("where", [{"target": "tpu-v6e"}, {"interpret": True}])
def test_nothing_runs_for_a_device_that_is_not_attached(where):
    backend = Faulty(change=crash, platforms=("*",))
    assert weights("nvfp4").prepare(backend=backend, **where).selection.check == "unchecked"
    assert backend.calls == 0


def test_the_check_can_be_suspended_for_a_while():
    backend, w = Faulty(change=crash), weights("nvfp4")
    with suspended():
        assert w.prepare(backend=backend).selection.check == "unchecked"
    with pytest.raises(ValueError, match="first-use check"):
        w.prepare(backend=backend)


class ForgetsBiases(Mirror):
    probe_tokens = (512,)
    fused_features = frozenset({"gate", "silu activation", "biases"})

    def run_experts(self, x, ids, weights, experts, context):
        experts = dataclasses.replace(experts, down_bias=None)
        return run_composed(self, x, ids, weights, experts, context)


def test_a_layer_checks_the_form_that_it_will_run():
    with pytest.raises(ValueError, match="differs from xla"):
        make_layer(0, *BIASES).prepare(backend=ForgetsBiases())
    undeclared = ForgetsBiases()
    undeclared.fused_features -= {"biases"}
    assert make_layer(0, *BIASES).prepare(backend=undeclared).selection.check == "passed"


CLAMPED = jmoe.Activation(alpha=1.702, beta=1, limit=7)  # As in gpt-oss.


class PlainSwiglu(Mirror):
    """Its fused form takes the default for some fields of the activation, and counts its calls."""

    probe_tokens = (512,)

    def __init__(self, ignored, declared=()):
        super().__init__()
        self.defaults = {name: getattr(jmoe.Activation, name) for name in ignored}
        self.fused_features = {"gate", "silu activation", *(f"activation {n}" for n in declared)}
        self.fused = 0

    def run_experts(self, x, ids, weights, experts, context):
        self.fused += 1
        activation = dataclasses.replace(experts.activation, **self.defaults)
        experts = dataclasses.replace(experts, activation=activation)
        return run_composed(self, x, ids, weights, experts, context)


@pytest.mark.unoptimized
@pytest.mark.parametrize("changes", [{}, {"alpha": 1.702}, {"beta": 1}, {"limit": 7}], ids=str)
def test_a_fused_form_gets_only_the_activations_that_it_declares(changes):
    backend, x = PlainSwiglu(ignored=("alpha", "beta", "limit")), 8 * normal(0, 3, H)
    with suspended():
        layer = make_layer(activation=jmoe.Activation(**changes)).prepare(backend=backend)
    assert_close(layer(x), dense_reference(layer, x, *layer.route(x)))
    assert bool(backend.fused) == (not changes)


@pytest.mark.unoptimized
@pytest.mark.parametrize("field", ["alpha", "beta", "limit"])
def test_the_check_sees_a_field_that_is_declared_and_ignored(field):
    backend = PlainSwiglu(ignored=[field], declared=("alpha", "beta", "limit"))
    with pytest.raises(ValueError, match="differs from xla"):
        make_layer(activation=CLAMPED, dtype=jnp.bfloat16).prepare(backend=backend)


@pytest.mark.unoptimized
@pytest.mark.parametrize("limit", [7, 1e30])
def test_a_kernel_that_clamps_passes(limit):
    backend = PlainSwiglu(ignored=(), declared=("alpha", "beta", "limit"))
    layer = make_layer(activation=dataclasses.replace(CLAMPED, limit=limit), dtype=jnp.bfloat16)
    assert layer.prepare(backend=backend).selection.check == "passed" and backend.fused


def experts_with(activation):
    w = weights("nvfp4").packed
    return Experts(gate=w, up=w, down=w, first_expert=0, count=2, activation=activation)


def test_a_new_field_is_a_feature_once_it_is_set():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Leaky(jmoe.Activation):
        negative_slope: float = 0.0

    plain = {"gate", "silu activation"}
    assert experts_with(Leaky()).features == plain
    assert experts_with(Leaky(negative_slope=0.1)).features == plain | {"activation negative slope"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_backend_fuses_a_clamped_activation(name):
    assert experts_with(CLAMPED).features <= get_backend(name).fused_features
