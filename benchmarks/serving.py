"""Tokens a second of sglang-jax's server on a CPU, with and without jmoe.

Run it with `bash .ci/serving benchmark`. docs/reference/serving.md gives the method.
"""

import importlib.metadata
import os
import platform
import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.sglang_server import Server, write_checkpoint
from jmoe.bench.shapes import shape_config
from jmoe.cli import console

ALONE = "sglang-jax alone, bf16"
CONTENDERS = {ALONE: None, "jmoe, bf16": [], "jmoe, int4": ["--quantize", "int4"]}
LAYERS, VOCAB, PROMPT, REQUESTS, GOAL = 2, 1024, 8, (1, 8), 2
# Without jmoe, overlap has a race on a CPU, so no contender has it. No prompt is found in a cache.
FLAGS = (
    f"--dtype bfloat16 --max-running-requests {max(REQUESTS)} --precompile-bs-paddings "
    f"{max(REQUESTS)} --disable-overlap-schedule --disable-radix-cache --enable-single-process"
)


def rate(server: Server, requests: int, tokens: int, rounds: int) -> float:
    """Generated tokens a second, from sending the prompts to having every answer."""
    rng, seconds = np.random.default_rng(requests), []
    for count in [2] + [tokens] * rounds:  # The first compiles.
        prompts = rng.integers(VOCAB, size=(requests, PROMPT)).tolist()
        start = time.perf_counter()
        answers = server.generate(prompts, count)
        seconds.append(time.perf_counter() - start)
        assert [len(answer) for answer in answers] == [count] * requests
    return requests * tokens / statistics.median(seconds[1:])


def main(
    tokens: Annotated[int, typer.Option(min=1, max=100, help="Generated for each request.")] = 16,
    rounds: Annotated[int, typer.Option(min=1, help="Timed batches of requests.")] = 3,
) -> None:
    """Times the real server on a random model with Granite's experts."""
    granite, rates = shape_config("granite"), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(
            folder / "model",
            hidden=granite.hidden_size,
            width=granite.intermediate_size,
            experts=granite.num_experts,
            top_k=granite.top_k,
            layers=LAYERS,
            vocab=VOCAB,
        )
        for contender, options in CONTENDERS.items():  # In turn: an idle server takes a core.
            console.note(f"Timing {contender}")
            with Server(folder / "model", folder / "log", options, FLAGS.split()) as server:
                rates[contender] = [rate(server, count, tokens, rounds) for count in REQUESTS]

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("sglang-jax", "jax"))
    machine = f"{os.cpu_count()} {platform.machine()} cores, {', '.join(versions)}"
    console.say(f"Tokens a second, on {machine}\n")
    ratios = {name: np.divide(own, rates[ALONE]) for name, own in rates.items()}
    columns = [str(count) for count in REQUESTS]
    rows = [
        [name, *(f"{r:.1f} ({ratio:.1f}x)" for r, ratio in zip(own, ratios[name], strict=True))]
        for name, own in rates.items()
    ]
    console.print_table(["requests", *columns], rows, numeric=columns)
    least = min(min(own) for name, own in ratios.items() if name != ALONE)
    console.say(f"\nAt least {GOAL} times as fast: {'met' if least >= GOAL else 'MISSED'}")


if __name__ == "__main__":
    typer.run(main)
