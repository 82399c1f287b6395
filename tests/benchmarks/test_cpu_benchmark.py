"""The CPU benchmark runs, and times nothing that is wrong."""

import importlib
import json

import pytest


@pytest.fixture
def script():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    return importlib.import_module("benchmarks.cpu")


@pytest.mark.slow
@pytest.mark.on_request("long")
def test_the_tiny_run_checks_and_times_every_contender(script, capsys):
    script.main(rounds=1, tiny=True, json=True)
    report = json.loads(capsys.readouterr().out)
    ms = {(time["name"], time["tokens"]): time["ms"] for time in report["times"]}
    goals = {(goal["figure"], goal["tokens"]): goal for goal in report["goals"]}
    ours = {"int4", "int4 in float32", "int4 on xla", "nvfp4"}
    assert {name for name, _ in ms} == {*ours, "QMoE", "QMoE, 8-bit"}
    ratio = goals["int4: time over QMoE, 8-bit", 16]
    assert ratio["value"] == ms["int4", 16] / ms["QMoE, 8-bit", 16]
    assert ratio["met"] == (ratio["value"] <= 0.8)


def test_a_wrong_peer_stops_the_run(script):
    wrong = script.Contender("identity", 1, script.Subject(script.TINY, "int4"), lambda x: x)
    with pytest.raises(SystemExit, match="identity is off by"):
        script.race([wrong], rounds=1, burst=0)


def test_the_export_benchmark_compares_onnx_runtime_with_the_layer(script):
    errors = importlib.import_module("benchmarks.cpu_export").onnx_errors
    default, unpacked = errors(script.Subject(script.TINY, "int8-g32"), None)
    assert unpacked <= 1e-5 and default <= 3e-2
