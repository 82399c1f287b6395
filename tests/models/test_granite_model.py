"""The whole of a real model answers a question."""

import json

import pytest
from checkpoint_support import GRANITE

from jmoe.cli.app import main

pytestmark = [pytest.mark.slow, pytest.mark.on_request("models")]

# transformers 5.27.1's greedy answer, in float32.
GREEDY = [
    1318, 18926, 432, 45600, 438, 2716, 297, 32, 2030, 1182, 8967, 436,
    2819, 4269, 295, 13260, 5507, 2124, 322, 516, 2937, 342, 394, 2118,
]  # fmt: skip


def ask(capsys, *options):
    question = ["What is the capital of France?", "--system", "You are a helpful assistant."]
    with pytest.raises(SystemExit, match="0"):
        main(["generate", GRANITE, *question, "--json", *options])
    return json.loads(capsys.readouterr().out)


def test_float32_gives_the_tokens_of_transformers(capsys):
    assert ask(capsys, "--dtype", "float32", "--max-tokens", "24")["token_ids"] == GREEDY


@pytest.mark.parametrize(
    "format", ["int4", *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ("fp8", "nvfp4"))]
)
def test_quantized_experts_still_answer(capsys, format):
    report = ask(capsys, "--quantize", format, "--max-tokens", "8")
    assert (report["formats"], report["text"]) == ([format], "The capital of France is Paris.")
