"""The decode benchmark's goals and picture. Running it needs PyTorch, and minutes."""

import importlib
import json

import pytest


def row(engine, setting, rate, peak):
    figures = {"tokens_per_second": rate, "peak_bytes": peak, "seconds_to_first_token": 30}
    return {"engine": engine, "setting": setting, **figures}


ROWS = [
    row("transformers", "bfloat16 eager", 5, 30),
    row("transformers", "bfloat16 batched_mm compiled", 20, 40),
    *(row("jmoe", f, rate, 15) for f, rate in dict(int4=30, nvfp4=25, fp8=22, bf16=21).items()),
]


def test_int4_is_set_against_the_best_of_transformers_in_each_figure():
    goals = importlib.import_module("benchmarks.decode.__main__").goals_of(ROWS)
    assert [(g["value"], g["met"]) for g in goals] == [(1.5, False), (0.5, True), (30, True)]


def test_the_picture_gives_each_format_its_own_figures():
    pytest.importorskip("matplotlib")
    picture = importlib.import_module("benchmarks.decode.picture")
    quality = json.loads((picture.RESULTS / "quality.json").read_text())
    *_, kl, speed = picture.draw(quality, {"machine": "a CPU", "results": ROWS}).axes
    assert [bar.get_width() for bar in kl.patches] == [r["kl"] for r in quality["results"]]
    assert [bar.get_width() for bar in speed.patches] == [21, 22, 25, 30]
