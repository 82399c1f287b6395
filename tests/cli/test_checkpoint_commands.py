"""`jmoe quantize` and `jmoe inspect`."""

import errno
import json
import re
import shutil

import jax
import numpy as np
import pytest
from checkpoint_support import (
    BF16,
    SAMPLES,
    build,
    by_layer,
    fp4,
    gptq,
    save,
    stored_tensors,
)

import jmoe
from jmoe.checkpoints import write
from jmoe.cli.app import main

pytestmark = pytest.mark.unoptimized

FORMATS = [
    "fp8",
    "nvfp4",
    "int4",
    "mxfp4",
    "int2-g16-asym-f16",
    "int8",
    "fp8-tensor",
    "fp8-b32x64",
    "mxfp8",
]
MIXED = {"gate": "int4", "up": "int4", "down": "nvfp4"}


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        output, errors = capsys.readouterr()
        assert bool(exit.value.code) == (not output)
        return output or errors

    return run


@pytest.fixture
def model(tmp_path):
    """Its layer 0 is dense, and layer 2 is past its depth, as multi-token prediction is."""
    settings = {"layers": 3, "num_hidden_layers": 2, "mlp_only_layers": [0]}
    config, tensors, _ = build(model_type="qwen2_moe", **settings)
    tensors = {name: array for name, array in tensors.items() if "layers.0.mlp" not in name}
    tensors["model.layers.0.mlp.up_proj.weight"] = np.ones((96, 64), BF16)
    folder = save(tmp_path / "model", config, tensors, by_layer)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "pytorch_model.bin").write_text("the same weights again")
    return folder


def spelled(format):
    return format if isinstance(format, str) else ",".join(map("=".join, format.items()))


def assert_same_weights(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual.weights(), expected.weights())


@pytest.mark.parametrize("format", [*FORMATS, MIXED], ids=spelled)
def test_what_is_written_loads_back_bit_for_bit(run, model, tmp_path, format):
    assert "Wrote" in run("quantize", model, tmp_path / "out", "--format", spelled(format))
    expected = jmoe.load_layer(model, 1).quantize(format)
    assert_same_weights(jmoe.load_layer(tmp_path / "out", 1), expected)


@pytest.mark.parametrize(
    ("model_type", "convention"),
    [("granitemoe", None), ("llama4", None), ("gpt_oss", None), ("gpt_oss", fp4("gpt-oss", 32))],
)
def test_stacked_experts_load_back_bit_for_bit(run, tmp_path, model_type, convention):
    model = save(tmp_path / "model", *build(convention, model_type, stacked=True)[:2])
    run("quantize", model, tmp_path / "out", "--format", "mxfp4")
    assert_same_weights(jmoe.load_layer(tmp_path / "out"), jmoe.load_layer(model).quantize("mxfp4"))


def test_all_but_the_experts_is_copied_and_listed_as_ignored(run, model, tmp_path):
    out = tmp_path / "new" / "out"
    report = json.loads(run("quantize", model, out, "--format", "int4", "--json"))
    before, after = stored_tensors(model), stored_tensors(out)
    assert report["bytes_after"] == sum(len(tensor["data"]) for tensor in after.values())
    config = json.loads((out / "config.json").read_text())
    ignored = config["quantization_config"]["ignore"][-1].removeprefix("re:")
    for name, tensor in before.items():
        module = name.removesuffix(".weight")
        is_expert = bool(re.search(r"layers\.1\..*_proj", name))
        assert f"{module}.weight_packed" in after if is_expert else after[name] == tensor
        assert bool(re.match(ignored, module)) != is_expert
    assert config | {"quantization_config": None} == json.loads((model / "config.json").read_text())
    others = {path.name for path in out.iterdir() if path.suffix != ".safetensors"}
    assert others == {"config.json", "model.safetensors.index.json", "tokenizer.json"}
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.parametrize(
    "format", ["bf16", "int4-perm", "int4-g64", "int4-b32x32", "fp8-e8m0", "int8-tensor-asym"]
)
def test_a_format_that_the_standard_lacks_is_refused(run, model, tmp_path, format):
    error = run("quantize", model, tmp_path / "out", "--format", format)
    assert f"format is '{format}', which compressed-tensors cannot hold" in error
    assert not (tmp_path / "out").exists()


def test_other_quantized_weights_are_not_copied_under_a_new_config(run, tmp_path):
    config, tensors, _ = build(gptq(4, 32))
    tensors["model.layers.0.self_attn.q_proj.qweight"] = np.zeros((8, 64), np.int32)
    error = run(
        "quantize", save(tmp_path / "a", config, tensors), tmp_path / "b", "--format", "fp8"
    )
    assert "q_proj.qweight" in error and "is no expert" in error


def test_out_is_replaced_only_when_asked(run, model, tmp_path):
    out = tmp_path / "out"
    out.mkdir()

    def quantize(out, format, *flags):
        return run("quantize", model, out, "--format", format, *flags)

    assert "Wrote" in quantize(out, "int4")
    assert "--overwrite replaces it" in quantize(out, "nvfp4")
    assert jmoe.load_layer(out, 1).weights()["up"].format == "int4"
    assert "Wrote" in quantize(out, "nvfp4", "--overwrite")
    assert jmoe.load_layer(out, 1).weights()["up"].format == "nvfp4"
    assert "the model that is being read" in quantize(model, "int4", "--overwrite")
    assert "the model that is being read" in quantize(tmp_path, "int4", "--overwrite")
    assert "is no folder" in quantize(out / "config.json", "int4", "--overwrite")
    (out / "config.json").unlink()
    assert "only a checkpoint is replaced" in quantize(out, "int4", "--overwrite")


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_run_leaves_what_was_there(run, model, tmp_path, monkeypatch, fault):
    out = shutil.copytree(model, tmp_path / "out")
    write_file = write.write_file

    def fail_in_the_last_shard(path, *arguments):
        write_file(path, *arguments)
        assert not (path.parent / "config.json").exists()  # So a kill leaves nothing that loads.
        if "00003-of" in path.name:
            raise fault

    monkeypatch.setattr(write, "write_file", fail_in_the_last_shard)
    for destination in (out, tmp_path / "new"):
        error = run("quantize", model, destination, "--format", "int4", "--overwrite")
        assert ("was not written: [Errno 28]" in error) == isinstance(fault, OSError)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out"]
    assert stored_tensors(out) == stored_tensors(model)


def test_a_disk_that_is_too_small_is_refused_first(run, model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "1,000 free" in run("quantize", model, tmp_path / "out", "--format", "int4")


def test_nan_in_a_weight_names_its_tensor(run, tmp_path):
    config, tensors, _ = build(model_type="granitemoe", stacked=True)
    tensors["model.layers.0.mlp.experts.down_proj"][2, 5, 5] = np.nan
    error = run(
        "quantize", save(tmp_path / "a", config, tensors), tmp_path / "b", "--format", "int4"
    )
    assert "model.layers.0.mlp.experts.down_proj[2] in" in error and "holds NaN" in error
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_inspect_reports_layers_formats_and_bytes(run, model, tmp_path):
    out = tmp_path / "out"
    run("quantize", model, out, "--format", spelled(MIXED))
    report = json.loads(run("inspect", out, "--target", "tpu-v6e", "--devices", 3, "--json"))
    weights = jmoe.load_layer(out, 1).weights()
    experts = sum(weights[part].nbytes for part in MIXED)
    routed = re.compile(r"layers\.1\.mlp\.experts")
    others = sum(len(t["data"]) for n, t in stored_tensors(out).items() if not routed.search(n))
    assert (report["family"], report["moe_layers"]) == ("Qwen2-MoE", [1])
    (group,) = report["groups"]
    assert group["formats"] == MIXED | {f"shared_{part}": MIXED[part] for part in MIXED}
    assert group["backend"] == "pallas-tpu"
    assert (report["expert_bytes"], report["other_bytes"]) == (experts, others)
    assert (report["bytes_per_device"], report["fits"]) == (experts // 3 + others, True)


def test_inspect_says_whether_it_fits_and_why_not_a_kernel(run):
    model = SAMPLES / "mixtral_gptq_int4_descact"
    table = run("inspect", model, "--target", "tpu-v5e")
    assert re.search(r"0 +int4-asym-f16-perm +none +xla", table)
    assert "Not pallas-tpu: does not support input permutations" in table
    assert "That fits in 17.2 GB" in table
    assert "does not fit in 50.0 kB" in run("inspect", model, "--memory", 5e-5)
    assert "That fits" in run("inspect", model, "--memory", 5e-5, "--devices", 4)
    assert "give it with --memory" in run("inspect", model, "--target", "new-chip")
