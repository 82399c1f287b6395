"""MaxText's own `RoutedMoE`, with the adapter and without it."""

import functools
import json
import logging
import re
import subprocess
import sys
from pathlib import Path

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.ad_checkpoint import print_saved_residuals
from serving_support import need, relative_error

import jmoe
from jmoe.serving import maxtext as adapter

need("maxtext", "maxtext")
pytestmark = pytest.mark.slow

from maxtext.configs import pyconfig  # noqa: E402
from maxtext.layers.initializers import nd_dense_init  # noqa: E402
from maxtext.layers.moe import RoutedMoE  # noqa: E402
from maxtext.utils import maxtext_utils, model_creation_utils, sharding  # noqa: E402

ORIGINALS = {name: getattr(RoutedMoE, name) for name in ("__init__", "__call__", "sparse_matmul")}
CREATE_MODEL = model_creation_utils.create_model
BASE = Path(pyconfig.__file__).parent / "base.yml"
SETTINGS = {
    "skip_jax_distributed_system": True, "enable_goodput_recording": False,
    "monitor_goodput": False, "enable_checkpointing": False, "log_config": False,
    "run_name": "test", "decoder_block": "mixtral", "num_experts": 8, "num_experts_per_tok": 2,
    "base_emb_dim": 64, "base_mlp_dim": 128, "base_moe_mlp_dim": 128, "dtype": "float32",
    "per_device_batch_size": 1, "max_target_length": 16, "megablox": False,
    "load_balance_loss_weight": 0.5, "ici_fsdp_parallelism": -1,
}  # fmt: skip
TOKEN_AXES = "activation_batch", "activation_norm_length", "activation_embed"
X, COTANGENT = np.random.default_rng(0).standard_normal((2, 4, 16, 64), np.float32)


@pytest.fixture(autouse=True)
def unpatched(monkeypatch):
    for name, function in ORIGINALS.items():
        monkeypatch.setattr(RoutedMoE, name, function)
    monkeypatch.setattr(model_creation_utils, "create_model", CREATE_MODEL)
    adapter.log_once.cache_clear()


class Subject:
    def __init__(self, devices=4, **settings):
        self.config = config = pyconfig.initialize(["", str(BASE)], **SETTINGS | settings)
        self.mesh = maxtext_utils.get_mesh_from_config(config, jax.devices()[:devices])
        with jax.set_mesh(self.mesh), flax.linen.logical_axis_rules(config.logical_axis_rules):
            moe = RoutedMoE(
                config=config,
                num_experts=config.num_experts,
                num_experts_per_tok=config.num_experts_per_tok,
                mesh=self.mesh,
                kernel_init=nd_dense_init(1.0, "fan_in", "truncated_normal"),
                kernel_axes=("embed", "mlp"),
                intermediate_dim=128,
                dtype=config.dtype,
                rngs=nnx.Rngs(0),
            )
        self.graph, params, self.rest = nnx.split(moe, nnx.Param, ...)
        rng = np.random.default_rng(1)  # Biases too, which start as zeros.
        self.params = jax.tree.map(
            lambda a: jax.device_put(rng.standard_normal(a.shape, np.float32) / 8, a.sharding),
            params,
        )

    def run(self, **call):
        """The layer's three results and every gradient, by name; and the program."""

        def objective(params, x, rest):
            y, loss, update = nnx.merge(self.graph, params, rest, copy=True)(x, **call)
            return (y * COTANGENT).sum() + 100 * loss, {"y": y, "loss": loss, "update": update}

        rules = flax.linen.logical_axis_rules(self.config.logical_axis_rules)
        with jax.set_mesh(self.mesh), rules:
            x = jax.device_put(X, sharding.create_sharding(self.mesh, TOKEN_AXES))
            step = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
            lowered = step.lower(self.params, x, self.rest)
            leaves = jax.tree.leaves_with_path(lowered.compile()(self.params, x, self.rest))
        return {jax.tree_util.keystr(path): np.asarray(a) for path, a in leaves}, lowered.as_text()


def compare(actual, expected, tolerance=1e-5, least=7):
    assert actual.keys() == expected.keys()
    errors = {key: relative_error(actual[key], a) for key, a in expected.items() if a.any()}
    assert len(errors) >= least and max(errors.values()) < tolerance, errors
    assert not any(actual[key].any() for key in expected.keys() - errors.keys())


@functools.cache
def alone():
    """MaxText on one device. On several, its loss is that of one device's sequences."""
    return Subject(devices=1).run()[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"devices": 1},
        {},
        {"ici_expert_parallelism": 4},
        {"ici_tensor_parallelism": 4},
        {"ici_expert_parallelism": 2, "ici_tensor_parallelism": 2},
        {"ici_expert_parallelism": 2, "shard_mode": "explicit", "decoder_block": "deepseek"},
    ],
    ids=["one device", "fsdp", "expert", "tensor", "expert and tensor", "explicit axes"],
)
def test_values_loss_and_gradients_match_on_each_mesh(caplog, settings):
    deepseek = "decoder_block" in settings
    expected = Subject(devices=1, decoder_block="deepseek").run()[0] if deepseek else alone()
    adapter.install()
    with caplog.at_level(logging.INFO, "jmoe"):
        actual, program = Subject(**settings).run()
    compare(actual, expected)
    assert "@forward_on_mesh" in program and "ragged_dot" not in program
    assert caplog.text.count("jmoe computes the experts") == 1


def test_on_a_mesh_it_matches_maxtext_on_that_mesh_but_for_the_reported_loss():
    subject = Subject()  # FSDP: its expert parallelism does not run on a CPU.
    expected = subject.run()[0]
    adapter.install()
    actual = subject.run()[0]
    assert relative_error(actual.pop("[1]['loss']"), expected.pop("[1]['loss']")) > 1e-3
    compare(actual, expected, least=6)


MASK = np.arange(16) < np.array([16, 9, 0, 1])[:, None]
DEEPSEEK = {
    "decoder_block": "deepseek", "routed_score_func": "sigmoid", "routed_bias": True,
    "routed_bias_update_rate": 0.01, "routed_scaling_factor": 2.5, "mlp_activations_limit": 0.5,
}  # fmt: skip
GPT_OSS = {
    "decoder_block": "gpt_oss", "mlp_activations": ["sigmoid", "linear"], "mlp_bias": True,
    "mlp_activations_limit": 1.0, "routed_bias": True,
}  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "call", "tolerance"),
    [
        (DEEPSEEK, {}, 1e-5),
        (DEEPSEEK | {"moe_use_megatron_seq_aux_loss": True}, {"token_mask": MASK}, 1e-5),
        (GPT_OSS, {}, 1e-5),
        ({"decoder_block": "llama4", "num_experts_per_tok": 1}, {}, 1e-5),
        ({"mlp_activations": ["gelu", "linear"]}, {"token_mask": MASK}, 1e-5),
        ({"dtype": "bfloat16"}, {}, 2e-2),  # Both round, and in different places.
    ],
    ids=["deepseek", "megatron loss", "gpt-oss", "llama4", "gelu and padding", "bfloat16"],
)
def test_values_loss_and_gradients_match_for_each_kind_of_layer(settings, call, tolerance):
    subject = Subject(devices=1, **settings)
    expected, program = subject.run(**call)
    assert "@forward_on_mesh" not in program
    adapter.install()
    actual, program = subject.run(**call)
    assert "@forward_on_mesh" in program
    compare(actual, expected, tolerance)


def test_quantized_training_is_maxtext_at_the_rounded_weights():
    rounded = Subject(devices=1)
    (router, gate, up, down), tree = jax.tree.flatten(jax.device_get(rounded.params))
    joined = jnp.concatenate([gate, up], axis=-1)  # They share an expert scale.
    joined, down = (jmoe.dequantize(jmoe.quantize(a, "nvfp4")) for a in (joined, down))
    rounded.params = jax.tree.unflatten(tree, [router, *jnp.split(joined, 2, axis=-1), down])
    expected = rounded.run()[0]
    adapter.install(quantize="nvfp4")
    compare(Subject(ici_expert_parallelism=2).run()[0], expected)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"sparse_matmul": False}, "sparse_matmul is off"),
        ({"quantization": "int8", "use_qwix_quantization": True}, "quantization is set"),
        ({"mlp_activations": ["silu", "relu"]}, r"mlp_activations=\['silu', 'relu'\]"),
    ],
)
def test_what_jmoe_would_not_compute_is_refused(settings, reason):
    adapter.install()
    with pytest.raises(ValueError, match=reason):
        Subject(**settings).run()


class Changed:
    """A config with some values replaced, past MaxText's checks of the settings around them."""

    def __init__(self, config, **values):
        self.__dict__.update(values, config=config)

    def __getattr__(self, name):
        return getattr(self.config, name)


@pytest.mark.parametrize("name", ["use_batch_split_schedule", "use_lineage", "use_m3_model"])
def test_a_model_that_never_calls_the_layer_is_refused(name):
    subject = Subject(devices=1)
    config = Changed(subject.config, **{name: True})
    adapter.install(quantize="nvfp4")
    with pytest.raises(ValueError, match=f"jmoe cannot .* {name} is set"):
        model_creation_utils.from_config(config, mesh=subject.mesh, rngs=nnx.Rngs(0))


def test_a_layer_made_for_the_batch_split_schedule_is_refused(monkeypatch):
    config = Changed(Subject(devices=1).config, use_batch_split_schedule=True)
    monkeypatch.setattr(pyconfig, "initialize", lambda *_, **__: config)
    adapter.install(quantize="nvfp4")
    with pytest.raises(ValueError, match=r"jmoe cannot .* use_batch_split_schedule is set"):
        Subject(devices=1)


@pytest.mark.parametrize("name", ["moe_mlpwo", "mlpwo"])
def test_a_remat_policy_can_save_the_output(capsys, name):
    subject = Subject(devices=1)
    adapter.install()

    def objective(params, x, rest):
        return jnp.sin(nnx.merge(subject.graph, params, rest, copy=True)(x)[0]).sum()

    saved = []
    for names in ([], [name]):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        rules = flax.linen.logical_axis_rules(subject.config.logical_axis_rules)
        with jax.set_mesh(subject.mesh), rules:
            function = jax.checkpoint(objective, policy=policy)
            print_saved_residuals(function, subject.params, X, subject.rest)
        saved.append(capsys.readouterr().out.count("f32[4,16,64]"))
    assert saved[1] == saved[0] + 1


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"moe_mlpwi_0": "device", "moe_mlpwi_1": "offload"}, "moe_mlpwi_0, moe_mlpwi_1"),
        ({"remat_policy": "minimal"}, "mlpwi_0, mlpwi_1"),
        ({"moe_mlpwo": "device"}, None),
    ],
)
def test_remat_names_that_jmoe_has_no_array_for_are_reported(caplog, settings, names):
    expected = alone()
    adapter.install()
    compare(Subject(devices=1, **{"remat_policy": "custom"} | settings).run()[0], expected)
    warned = re.findall("keeps (.*), but jmoe computes", caplog.text)
    assert warned == ([names] if names else [])


def test_the_documented_launcher_trains_as_maxtext_does_alone(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/serving.md").read_text()
    launcher = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    settings = SETTINGS | {
        "hardware": "cpu", "attention": "dot_product", "dataset_type": "synthetic", "steps": 5,
        "base_num_decoder_layers": 2, "base_num_query_heads": 2, "base_num_kv_heads": 2,
        "head_dim": 32, "vocab_size": 256, "learning_rate": 0.01, "warmup_steps_fraction": 0,
        "enable_tensorboard": False, "base_output_directory": tmp_path, "jax_cache_dir": tmp_path,
    }  # fmt: skip

    def train(script, metrics):
        words = [f"{key}={value}" for key, value in (settings | {"metrics_file": metrics}).items()]
        done = subprocess.run(
            [sys.executable, "-c", script, BASE, *words], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        steps = map(json.loads, metrics.read_text().splitlines())
        losses = [(step["learning/loss"], step["learning/moe_lb_loss"]) for step in steps]
        return np.array(losses), done.stderr.count("jmoe computes the experts")

    expected, unlogged = train(re.sub(r".*jmoe.*\n", "", launcher), tmp_path / "alone")
    actual, logged = train(launcher, tmp_path / "jmoe")
    assert (unlogged, logged, len(expected)) == (0, 1, 5)
    assert expected[-1, 0] < expected[0, 0] / 2
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
