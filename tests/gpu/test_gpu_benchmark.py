"""The GPU benchmark's driver, on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.gpu.driver import Run

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
def test_the_tiny_run_checks_and_times(tmp_path):
    contenders = ["pallas-hopper", "lax.ragged_dot", "vLLM"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--out", tmp_path / "gpu.json"]
    command += [f"--contender={name}" for name in contenders]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [row["status"] for row in results["conformance"]] == ["passed"]
    assert results["ceilings"][0]["copy_bytes_per_second"] > 0
    rows = {row["contender"]: row for row in results["layer"]}
    assert all(rows[name]["seconds"] > 0 and rows[name]["error"] < 1e-2 for name in contenders[:2])
    assert "vLLM did not run" in done.stdout


def test_a_worker_that_dies_costs_one_row(tmp_path, monkeypatch):
    def attempt(run, job):
        if 16 in job["tokens"]:
            return [{"started": 1}, {"started": 16}], "exit status -14"
        for count in job["tokens"]:
            run._save("layer", {"tokens": count, "seconds": 1})
        return [], None

    monkeypatch.setattr(Run, "_attempt", attempt)
    Run(tmp_path / "gpu.json", "", 60).wave("one", [{"kind": "layer", "tokens": [1, 16, 64]}])
    rows = json.loads((tmp_path / "gpu.json").read_text())["layer"]
    assert {row["tokens"]: "seconds" in row for row in rows} == {1: True, 16: False, 64: True}
