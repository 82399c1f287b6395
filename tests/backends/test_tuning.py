"""How backends offer their choices, and find the winners that `jmoe tune` saved."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jmoe
from jmoe._config import config_path
from jmoe.backends import Context, tuning
from jmoe.backends.targets import attached_device, attached_target, parse_target
from jmoe.bench import shapes

pytestmark = pytest.mark.unoptimized

CANDIDATES = [(8,), (16,), (32,)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The user's file, not yet written. Nothing is shipped."""
    monkeypatch.setenv("JMOE_CACHE", str(tmp_path / "user"))
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path / "shipped.json")
    return tmp_path / "user" / "tuned.json"


def choose(key="key", **changes):
    context = Context(**{"target": attached_target(), "dtype": np.dtype("float32")} | changes)
    return tuning.choose(key, CANDIDATES, context)


def write(path, device=None, **winners):
    entries = {key: {"winner": winner} for key, winner in winners.items()}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({device or attached_device().device_kind: entries}))


def saved(cache):
    return json.loads(cache.read_text())[attached_device().device_kind]


def test_a_trial_comes_before_the_cache_and_that_before_what_is_shipped(cache):
    write(tuning.SHIPPED, both="(16,)", shipped="(16,)", stale="(16,)")
    write(cache, both="(32,)", stale="(64,)", gone="(64,)")
    keys = ["both", "shipped", "stale", "gone", "unknown"]
    assert [choose(key) for key in keys] == [(32,), (16,), (16,), (8,), (8,)]
    with tuning.trying({"both": "(16,)"}) as offered:
        assert (choose("both"), choose("shipped")) == ((16,), (8,))
    assert offered == {key: ["(8,)", "(16,)", "(32,)"] for key in ("both", "shipped")}


def test_winners_apply_only_where_they_were_measured(cache):
    write(tuning.SHIPPED, "another device", elsewhere="(16,)")
    write(cache, key="(32,)")
    assert choose() == (32,)
    assert choose(interpret=True) == choose(target=parse_target("tpu-v4")) == (8,)
    assert choose("elsewhere") == (8,)


@pytest.mark.every_jax
def test_a_trial_shares_no_trace_with_another_or_with_other_callers():
    inner = jax.jit(lambda x: x * choose()[0])
    outer = jax.jit(lambda x: inner(x))
    with tuning.trying({"key": "(16,)"}):
        assert outer(1) == 16
        with ThreadPoolExecutor(1) as thread:  # Where the first-use check runs.
            assert thread.submit(outer, 1).result() == 8
    with tuning.trying({"key": "(32,)"}):
        assert outer(1) == 32
    assert outer(1) == 8


def test_the_cache_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("JMOE_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert tuning.cache_path() == tmp_path / "xdg/jmoe/tuned.json"
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert tuning.cache_path() == tmp_path / ".cache/jmoe/tuned.json"


def test_tuners_that_save_at_once_lose_nothing(cache):
    write(cache, "another device", key="(16,)")
    assert choose("7") == (8,)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: tuning.save(str(i), "(32,)", {"(32,)": i}), range(40)))
    assert [saved(cache)[str(i)]["seconds"]["(32,)"] for i in range(40)] == list(range(40))
    assert json.loads(cache.read_text())["another device"] == {"key": {"winner": "(16,)"}}
    assert choose("7") == (32,)


@pytest.mark.parametrize(
    "damage",
    [b"", b'{"cpu": {"key": {"win', b"\xff\x00\xfe", b"[]", b'{"cpu": 1}', b'{"cpu": {"key": {}}}'],
)
def test_a_damaged_cache_is_ignored_with_one_warning_and_kept(cache, damage):
    write(tuning.SHIPPED, key="(16,)")
    cache.parent.mkdir()
    cache.write_bytes(damage)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert choose() == choose() == (16,)
        tuning.save("key", "(32,)", {})
        assert choose() == (32,)
    assert [str(cache) in str(warning.message) for warning in caught] == [True]
    assert cache.with_suffix(".damaged").read_bytes() == damage


def unmeasured(path):
    """The keys whose winners have no time, or no JAX version, from a run."""
    return [
        key
        for entries in json.loads(path.read_text()).values()
        for key, entry in entries.items()
        if not (entry.get("seconds", {}).get(entry["winner"], 0) > 0 and entry.get("jax"))
    ]


def test_every_shipped_winner_was_measured(cache):
    """The shipped table may be empty, so the check is first shown to tell the two kinds apart."""
    write(cache, guessed="(16,)")
    tuning.save("timed", "(16,)", {"(8,)": 2e-6, "(16,)": 1e-6})
    tuning.save("only the loser timed", "(16,)", {"(8,)": 2e-6})
    assert unmeasured(cache) == ["guessed", "only the loser timed"]
    assert unmeasured(config_path("tuned.json")) == []


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the GPU kernels need JAX 0.11.2")
def test_hopper_offers_heights_and_then_tilings_for_the_chosen_height():
    def build():
        layer = jmoe.MoE(shapes.shape_config("granite"), rngs=nnx.Rngs(0))
        layer = layer.quantize("int4", method="nearest", backend="xla")
        return layer.prepare(target="cuda-sm90", backend="pallas-hopper")

    layer, x = jax.eval_shape(build), jax.ShapeDtypeStruct((16, 1024), jnp.bfloat16)

    def trace(picks):
        with tuning.trying(picks) as offered:
            return offered, str(jax.make_jaxpr(lambda layer, x: layer(x))(layer, x))

    offered, program = trace({})
    heights, *tilings = offered
    assert heights.endswith("heights")
    assert len(tilings) == 2
    assert all(len(names) > 1 for names in offered.values())
    assert not trace({heights: offered[heights][1]})[0].keys() & tilings
    assert trace({tilings[1]: offered[tilings[1]][1]})[1] != program
