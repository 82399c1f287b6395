"""`jmoe tune` finds the fastest correct candidates, and saves them."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_support import XLA, Mirror

import jmoe
from jmoe.backends import registry, tuning
from jmoe.backends.targets import attached_device
from jmoe.bench import subjects, timing, tuner
from jmoe.cli.app import main
from jmoe.ops import first_use

pytestmark = pytest.mark.unoptimized


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The user's file, not yet written. Nothing is shipped."""
    monkeypatch.setenv("JMOE_CACHE", str(tmp_path / "user"))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped.json")
    return tmp_path / "user" / "tuned.json"


def saved(cache):
    return json.loads(cache.read_text())[attached_device().device_kind]


def test_a_winner_beats_the_heuristic_by_more_than_noise():
    drift = np.linspace(1, 2, 16)
    seconds = {"first": drift, "barely": drift * 0.995, "erratic": drift * np.tile([0.5, 1.1], 8)}
    assert tuner.pick_winner(seconds, "first") == "first"
    assert tuner.pick_winner(seconds | {"a": drift * 0.97, "b": drift * 0.95}, "first") == "b"
    assert tuner.pick_winner({"a": drift * 2, "b": drift}, "failed") == "b"
    assert tuner.pick_winner({}, "failed") is None


@dataclasses.dataclass
class Knobs(Mirror):
    """Chooses a gear, and then one of that gear's modes."""

    name: str = "knobs"
    modes: dict = dataclasses.field(default_factory=dict)
    fused_features: frozenset = frozenset({"gate", "silu activation"})
    probe_tokens: tuple = (1,)
    traced: list = dataclasses.field(default_factory=list)

    def run_experts(self, x, ids, weights, experts, context):
        key = f"{len(x)} tokens, {experts.count} experts, {context.activations}"
        gear = tuning.choose(key, list(self.modes), context)
        mode = tuning.choose(f"{key}, {gear}", self.modes[gear], context)
        self.traced.append((gear, mode))
        if mode == "broken":
            raise NotImplementedError("no such mode")
        portable = {p: self.portable(getattr(experts, p), context) for p in ("gate", "up", "down")}
        y = XLA.run_experts(x, ids, weights, dataclasses.replace(experts, **portable), context)
        for _ in {gear, mode} & {"slow", "sluggish"}:
            y = jax.lax.fori_loop(0, 2000, lambda i, y: jnp.where(jnp.sin(y * i) > 2, 0, y), y)
        return y.at[-1].multiply({"wrong": 1.1, "nan": jnp.nan}.get(mode, 1))


@pytest.fixture
def tune(monkeypatch, capsys):
    """Runs the command on a tiny layer, for its exit status, output and errors."""
    config = jmoe.MoEConfig(hidden_size=32, intermediate_size=32, num_experts=8, top_k=2)
    monkeypatch.setattr(subjects, "shape_config", lambda name: config)
    monkeypatch.setattr(timing, "MAX_COPIES", 2)
    monkeypatch.setattr(tuner, "MIN_SECONDS", 0)

    def tune(line, backend=None):
        if backend:
            monkeypatch.setitem(registry._registered, backend.name, backend)
            line += f" --backend {backend.name}"
        with pytest.raises(SystemExit) as exit, first_use.suspended():
            main(["tune", "--quantize", "int8", "--experts", "4", *line.split()])
        return exit.value.code, *capsys.readouterr()

    return tune


def test_tuning_saves_the_fastest_correct_candidates(tune, cache):
    knobs = Knobs(modes={"slow": ["sluggish"], "fast": ["sluggish", "wrong", "broken", "brisk"]})
    status, out, err = tune("--tokens 16 --json", knobs)
    gear, mode = json.loads(out)["results"]
    assert (gear["key"], gear["winner"]) == ("16 tokens, 4 experts, None", "fast")
    assert (mode["key"], mode["winner"]) == ("16 tokens, 4 experts, None, fast", "brisk")
    assert mode["seconds"].keys() == {"sluggish", "brisk"}
    assert mode["faults"]["broken"] == "failed with NotImplementedError: no such mode"
    assert (status, "wrong differs from xla by 0.1" in err) == (1, True)
    assert len(knobs.traced) == 1 + 5  # Once to look for keys, and once for each program.
    assert {key: (e["winner"], e["seconds"]) for key, e in saved(cache).items()} == {
        row["key"]: (row["winner"], row["seconds"]) for row in (gear, mode)
    }

    def use(x):
        config = dataclasses.replace(subjects.shape_config(""), num_experts=4)
        return jmoe.MoE(config, rngs=nnx.Rngs(0)).quantize("int8", backend=knobs)(x)

    with first_use.suspended():
        jax.eval_shape(use, jnp.zeros((16, 32)))
    assert knobs.traced[-1] == ("fast", "brisk")


def test_a_heuristic_that_fails_is_replaced(tune, cache):
    status, out, _ = tune(
        "--tokens 16 --activation-format fp8", Knobs(modes={"only": ["broken", "plain"]})
    )
    assert status == 1
    assert ["plain", "winner"] in [line.split()[::2] for line in out.splitlines()]
    assert str(cache) in out
    assert saved(cache)["16 tokens, 4 experts, fp8, only"]["seconds"].keys() == {"plain"}


def test_nothing_is_saved_if_every_candidate_fails(tune, cache):
    status, out, _ = tune("--tokens 16", Knobs(modes={"only": ["nan", "broken"]}))
    assert (status, "differs from xla by nan" in out, cache.exists()) == (1, True, False)


def test_a_backend_with_nothing_to_tune_says_so(tune, cache):
    status, out, _ = tune("--tokens 16 --backend xla")
    assert (status, out) == (
        0,
        "Note: the weights are random.\nNote: xla has nothing to tune for int8 at 16 tokens.\n",
    )
    assert not cache.exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--experts 9", "the model has only 8"),
        ("--activation-format int8", "activation_format is 'int8'"),
        ("--backend nope", "names 'nope'"),
        ("nope", "MODEL is 'nope'"),
    ],
)
def test_bad_input_is_refused(tune, line, cause):
    status, out, err = tune(line)
    assert (status, out, cause in err) == (1, "", True)
