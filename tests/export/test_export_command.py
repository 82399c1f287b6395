"""`jmoe export`, from a checkpoint's files to results that transformers computed."""

import json

import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import SAMPLES
from layer_support import assert_close
from test_export_stablehlo import load

from jmoe.cli.app import main
from jmoe.export import from_onnx

AWQ, DEEPSEEK = SAMPLES / "mixtral_awq_int4", SAMPLES / "deepseek_v3_modelopt_nvfp4"
INT2 = SAMPLES / "qwen3_moe_gptq_int2_v2"


@pytest.fixture
def run(capsys):
    def run(model, out, *words):
        layer = json.loads((model / "case.json").read_text())["layer"]
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in ("export", model, out, "--layer", layer, *words)])
        output, errors = capsys.readouterr()
        assert bool(exit.value.code) == (not output)
        return output if "--json" in words else output + errors

    return run


def results(model):
    arrays = safetensors.numpy.load_file(model / "expected.safetensors")
    return arrays["x"], arrays["y"]


def test_stablehlo_of_a_layer_as_it_shipped(run, tmp_path):
    (tmp_path / "README").write_text("kept")
    report = json.loads(run(DEEPSEEK, tmp_path, "--dtype", "float32", "--tokens", 8, "--json"))
    assert (report["backend"], report["platforms"]) == ("xla", ["cpu", "cuda", "tpu"])
    assert report["formats"] == dict.fromkeys(["gate", "up", "down"], "nvfp4")
    assert report["files"] == {str(p): p.stat().st_size for p in tmp_path.glob("*.*")}
    assert (tmp_path / "README").read_text() == "kept"
    (program, weights), (x, y) = load(tmp_path), results(DEEPSEEK)
    assert_close(program.call(weights, x), y)


def test_onnx_as_it_shipped_and_in_mixed_widths(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    out, (x, y) = tmp_path / "new" / "layer.onnx", results(AWQ)
    assert "as a com.microsoft.QMoE node. It takes float32 [tokens, " in run(AWQ, out)
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {"x": np.float32(x)})[0], y)

    mixed = ("--quantize", "gate=int2,up=int2,down=int8")
    assert "--overwrite" in run(AWQ, out, *mixed)
    assert "in int2 and int8" in run(AWQ, out, *mixed, "--overwrite")
    assert from_onnx(out).weights()["down"].format == "int8"


def test_int2_is_exact_by_default_and_a_note_gives_the_faster_way(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    out, (x, y) = tmp_path / "layer.onnx", results(INT2)
    assert "--block-size 32" in " ".join(run(INT2, out).split())
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    assert_close(session.run(None, {"x": np.float32(x)})[0], y, 1e-5)


@pytest.mark.parametrize(
    ("model", "out", "words", "message"),
    [
        (DEEPSEEK, "a.onnx", "", "a shared expert; a group limit; a routed scale of 2.5; nvfp4"),
        (AWQ, "a.onnx", "--target cpu", "--target is for StableHLO"),
        (AWQ, "a.onnx", "--block-size 8", "block_size is 8"),
        (AWQ, "a", "--block-size 16", "--block-size is for ONNX"),
        (AWQ, "a", "--dtype int8", "--dtype is 'int8'"),
        (AWQ, "a", "--quantize int5", "format is 'int5'"),
        (AWQ, "a", "--target tpu-v6e", "needs a fixed number of tokens: give --tokens"),
        (AWQ, "a", "--layer 99", "99"),
    ],
)
def test_refusals_come_before_any_weight_is_read(
    run, model, out, words, message, tmp_path, monkeypatch
):
    if out.endswith("onnx"):
        pytest.importorskip("onnx")
    monkeypatch.setattr("jmoe.checkpoints.load.read_stack", lambda *_: pytest.fail("it read them"))
    assert message in run(model, tmp_path / out, *words.split())
    assert not list(tmp_path.iterdir())
