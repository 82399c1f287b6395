"""The CPU is the attached device here, and backends that wrap `xla` play the kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from layer_support import BIASES, XLA, Mirror, make_layer

import jmoe
from jmoe.backends.composed import run_composed
from jmoe.backends.first_use import suspended
from jmoe.formats.packed import pack_fields, unpack_fields
from jmoe.formats.random import random_weights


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
