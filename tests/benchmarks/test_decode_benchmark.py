"""The decode benchmark's goals and picture. Running it needs llama.cpp, and minutes."""

import importlib
import json

import pytest


def row(engine, setting, rate, prompt_rate=100):
    figures = {"tokens_per_second": rate, "prompt_tokens_per_second": prompt_rate}
    return {"engine": engine, "setting": setting, **figures}


ROWS = [
    row("llama.cpp", "Q4_0", 40, 20),
    row("llama.cpp", "Q4_0 flash", 20, 25),
    *(row("jmoe", f, rate) for f, rate in dict(int4=30, nvfp4=25, fp8=22, bf16=21).items()),
]


def test_int4_is_set_against_the_best_of_llama_cpp_in_each_figure():
    startup = {"quantized, later run": 5, "import jax, flax.nnx": 2}
    goals = importlib.import_module("benchmarks.decode.__main__").goals_of(ROWS, startup)
    assert [(g["value"], g["met"]) for g in goals] == [(0.75, False), (4, True), (2.5, True)]


def test_the_picture_gives_each_format_its_own_figures():
    pytest.importorskip("matplotlib")
    picture = importlib.import_module("benchmarks.decode.picture")
    quality = json.loads((picture.RESULTS / "quality.json").read_text())
    *_, kl, speed = picture.draw(quality, {"machine": "a CPU", "results": ROWS}).axes
    assert [bar.get_width() for bar in kl.patches] == [r["kl"] for r in quality["results"]]
    assert [bar.get_width() for bar in speed.patches] == [21, 22, 25, 30]
