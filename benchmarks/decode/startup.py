"""How long `jmoe generate` takes to print its first token, from the start of its process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

#: Prompts of different lengths, and a word that each answer must hold.
QUESTIONS = (
    ("What is the capital of France?", "Paris"),
    ("Which city is the capital of Italy, please?", "Rome"),
    ("I have forgotten what the capital of Japan is called. What is it?", "Tokyo"),
    ("Capital of Spain?", "Madrid"),
)


def measure_startup(floats: Path, quantized: Path) -> dict[str, float]:
    """Seconds. A first run has an empty compilation cache; later ones alternate with the import."""
    first, *later = QUESTIONS
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        seconds = {
            "quantizing, first run": _generate(floats, first, one, "--quantize", "int4"),
            "quantizing, later run": _generate(floats, later[0], one, "--quantize", "int4"),
            "quantized, first run": _generate(quantized, first, other),
        }
        pairs = [(_generate(quantized, question, other), _import()) for question in later]
    runs, imports = map(statistics.median, zip(*pairs, strict=True))
    return seconds | {"quantized, later run": runs, "import jax, flax.nnx": imports}


def _import() -> float:
    return _first_output(["-c", "import jax, flax.nnx; print('done', flush=True)"], "done", {})


def _generate(model: Path, question: tuple[str, str], cache: str, *options: str) -> float:
    prompt, word = question
    command = ["-m", "jmoe", "generate", str(model), prompt, "--max-tokens", "12", *options]
    return _first_output(command, word, {"JMOE_CACHE": cache})


def _first_output(arguments: list[str], word: str, settings: dict[str, str]) -> float:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    began = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        env=inherited | settings | {"JAX_PLATFORMS": "cpu"},
    ) as process:
        output = process.stdout.read(1)
        seconds = time.perf_counter() - began
        output += process.stdout.read()
    if process.returncode or word.encode() not in output:
        raise SystemExit(f"{arguments} printed {output!r}, and ended with {process.returncode}")
    return seconds
