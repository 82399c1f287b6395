"""What `jmoe quantize` writes is what other engines look for, or it says that it is not."""

import json

import numpy as np
import pytest
import safetensors
from checkpoint_support import SAMPLES, build, fp4, relative_error, save, stored_tensors, values_of

import jmoe
from jmoe.checkpoints.engines import Written, objections
from jmoe.cli.app import main
from jmoe.formats.spec import parse_format

pytestmark = pytest.mark.unoptimized

SERVED = {"hidden_size": 1024, "intermediate_size": 512, "num_experts": 4, "top_k": 2}
ENGINES = ["vLLM", "SGLang", "transformers"]


@pytest.fixture
def quantize(tmp_path, capsys):
    """Gives the folder, its quantization config, the JSON report and the warnings."""

    def quantize(model, format):
        out = tmp_path / "out"
        model = save(tmp_path / "model", *model[:2]) if isinstance(model, tuple) else model
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(model), str(out), "--format", format, "--json"])
        report, said = capsys.readouterr()
        config = json.loads((out / "config.json").read_text())["quantization_config"]
        return out, config, json.loads(report), said

    return quantize


@pytest.mark.parametrize("source", [None, fp4("ct", 16)], ids=["floats", "two scales"])
def test_gate_and_up_have_one_global_scale(quantize, source):
    model = build(source, "qwen2_moe")
    out = quantize(model, "nvfp4")[0]
    tensors = stored_tensors(out)
    gates = [name for name in tensors if name.endswith("gate_proj.weight_global_scale")]
    assert len(gates) == 4
    for name in gates:
        assert tensors[name] == tensors[name.replace("gate_proj", "up_proj")]
    weights = jmoe.load_layer(out).weights()
    for part, expected in model[2].items():
        assert relative_error(values_of(weights[part]), np.float64(expected)) < 0.11


def test_stored_nvfp4_with_one_scale_is_not_rounded_again(quantize):
    model = SAMPLES / "qwen3_moe_ct_nvfp4"
    written, stored = jmoe.load_layer(quantize(model, "nvfp4")[0]), jmoe.load_layer(model)
    for part in ("gate", "up", "down"):
        np.testing.assert_array_equal(*(values_of(x.weights()[part]) for x in (written, stored)))


@pytest.mark.parametrize(
    ("format", "strategy", "size"),
    [("fp8", "group", 128), ("fp8-channel", "token", None), ("fp8-tensor", "tensor", None)],
)
def test_fp8_declares_the_activations_that_servers_pair_with_it(quantize, format, strategy, size):
    (group,) = quantize(build(), format)[1]["config_groups"].values()
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True}
    assert group["input_activations"] == fp8 | {"strategy": strategy, "group_size": size}


def test_mxfp8_is_written_and_keeps_its_canonical_name(quantize):
    out, config, report, _ = quantize(build(), "mxfp8")
    (group,) = config["config_groups"].values()
    assert config["format"] == group["format"] == "mxfp8-quantized"
    assert (group["weights"]["group_size"], group["weights"]["scale_dtype"]) == (32, "torch.uint8")
    scale = stored_tensors(out)["model.layers.0.mlp.experts.0.up_proj.weight_scale"]
    assert (scale["dtype"], scale["shape"]) == ("U8", [96, 2])
    assert jmoe.load_layer(out).weights()["up"].format == report["formats"]["up"] == "fp8-g32-e8m0"


def test_gpt_oss_in_mxfp4_is_written_as_it_ships(quantize):
    model = SAMPLES / "gpt_oss_mxfp4"
    out, config, _, said = quantize(model, "mxfp4")
    shipped = safetensors.deserialize((model / "model.safetensors").read_bytes())
    assert stored_tensors(out) == dict(shipped)
    assert config == json.loads((model / "config.json").read_text())["quantization_config"]
    assert "will not load" not in said


@pytest.mark.parametrize("stacked", [False, True])
def test_mixtral_gets_its_own_names_back(quantize, stacked):
    out = quantize(build(model_type="mixtral", stacked=stacked), "int4")[0]
    modules = {name.rpartition(".")[0] for name in stored_tensors(out) if "norm" not in name}
    block = ["gate", *(f"experts.{e}.w{n}" for e in range(3) for n in (1, 2, 3))]
    assert modules == {
        "model.embed_tokens",
        *(f"model.layers.0.block_sparse_moe.{m}" for m in block),
    }


@pytest.mark.parametrize(
    ("model_type", "format", "engines", "cause"),
    [
        ("gpt_oss", "int4", ENGINES, "in any format but mxfp4"),
        ("qwen3_moe", "gate=int4,up=int4,down=nvfp4", ENGINES, "one format for gate, up and down"),
        ("granitemoe", "fp8-channel", ["transformers"], "random"),
        ("qwen3_moe", "fp8-channel", [], ""),
    ],
)
def test_the_command_names_the_engines_that_will_not_load(
    quantize, model_type, format, engines, cause
):
    _, _, report, said = quantize(build(model_type=model_type), format)
    assert list(report["unreadable_by"]) == engines
    lines = [line for line in said.splitlines() if "will not load" in line]
    assert [line.split()[1] for line in lines] == engines
    assert all(cause in line for line in lines)


def test_the_table_in_the_docs_is_what_the_command_says():
    page = (SAMPLES.parents[2] / "docs/reference/checkpoints.md").read_text()
    table = page.partition("| Format | compressed-tensors")[2].partition("\n\n")[0]
    rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("| `")]
    assert len(rows) >= 10
    for names, _, *cells in rows:
        for name in names.split("`")[1::2]:
            formats = dict.fromkeys(("gate", "up", "down"), parse_format(name))
            found = objections(Written("Qwen3-MoE", jmoe.MoEConfig(**SERVED), formats))
            assert [engine in found for engine in ENGINES] == ["no" in c[:4] for c in cells], name
