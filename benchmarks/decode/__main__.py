"""Run it from the checkout: `python -m benchmarks.decode`. See docs/reference/models.md."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import typer

from benchmarks.decode.contender import Contender
from benchmarks.decode.questions import PROMPT_TOKENS, long_question, short_question
from benchmarks.decode.startup import measure_startup
from jmoe._text import size_text
from jmoe.cli import console
from jmoe.models import load_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ("int4", "nvfp4", "fp8", "bf16")
#: llama.cpp's settings: without flash attention, and with it.
SETTINGS = ("Q4_0", "Q4_0 flash")
#: Thread pools spin for a while after a call, which would slow the next contender.
PAUSE_SECONDS = 0.1


def convert(python: Path, folder: Path, work: Path) -> tuple[Path, Path]:
    """The model with 4.5-bit experts, for llama.cpp and for jmoe. Those already there are kept."""
    gguf, int4 = work / "q4_0.gguf", work / "int4"
    work.mkdir(parents=True, exist_ok=True)
    if not gguf.exists():
        subprocess.run(
            [python, Path(__file__).with_name("write_gguf.py"), folder, gguf], check=True
        )
    if not int4.exists():
        command = [sys.executable, "-m", "jmoe", "quantize", folder, int4, "--format", "int4"]
        subprocess.run(command, check=True)
    return gguf, int4


def measure(
    entries: list[tuple[Path | str, str, Path, str]], folder: Path, tokens: int, rounds: int
) -> list[dict[str, Any]]:
    """Starts a `Contender` for each entry, one at a time. Then they take turns."""
    tokenizer = load_tokenizer(folder)
    short, long = short_question(tokenizer), long_question(tokenizer)
    everyone: list[Contender] = []
    with contextlib.ExitStack() as running:
        for entry in entries:
            everyone.append(one := Contender(*entry))
            running.callback(one.close)
            console.note(f"Starting {one.engine} {one.setting}")
            one.ask(short, tokens)  # These load and compile all that it needs.
            one.ask(long, 1)
        for one in everyone * rounds:
            time.sleep(PAUSE_SECONDS)
            one.time_decoding(short, tokens)
        for one in everyone * rounds:
            time.sleep(PAUSE_SECONDS)
            one.time_prompt(long)
    return [one.summary() for one in everyone]


def goals_of(results: list[dict[str, Any]], startup: dict[str, float]) -> list[dict[str, Any]]:
    """The goals for int4. Each rate is set against the best that llama.cpp reached in it."""
    int4 = next(row for row in results if row["setting"] == "int4")

    def over_llama(rate: str) -> float:
        return int4[rate] / max(row[rate] for row in results if row["engine"] == "llama.cpp")

    decoding, prompt = over_llama("tokens_per_second"), over_llama("prompt_tokens_per_second")
    first = startup["quantized, later run"] / startup["import jax, flax.nnx"]
    goals = [
        ("decoding, over llama.cpp", decoding, ">= 0.95", decoding >= 0.95),
        (f"{PROMPT_TOKENS}-token prompt, over llama.cpp", prompt, ">= 2.5", prompt >= 2.5),
        ("a later run's first token, over the import", first, "<= 3", first <= 3),
    ]
    return [dict(zip(("figure", "value", "goal", "met"), goal, strict=True)) for goal in goals]


def print_report(report: dict[str, Any]) -> None:
    console.say(f"{report['model']} on {report['machine']}\n")
    columns = ["engine", "setting", "decoding, tokens/s", "prompt, tokens/s", "peak memory"]
    rows = [
        (
            row["engine"],
            row["setting"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['prompt_tokens_per_second']:.0f}",
            size_text(row["peak_bytes"]),
        )
        for row in report["results"]
    ]
    console.print_table(columns, rows, numeric=columns[2:])
    console.say("")
    rows = [(name, f"{seconds:.1f}") for name, seconds in report["startup_seconds"].items()]
    console.print_table(["to the first token", "seconds"], rows, numeric=["seconds"])
    console.say("")
    rows = [
        (g["figure"], f"{g['value']:.2f}", g["goal"], "met" if g["met"] else "MISSED")
        for g in report["goals"]
    ]
    console.print_table(["int4", "value", "goal", ""], rows, numeric=["value"])


def main(
    python: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A Python that has llama.cpp.")
    ],
    out: Annotated[Path | None, typer.Option(help="Also write the results here, as JSON.")] = None,
    work: Annotated[Path, typer.Option(help="Keeps the converted models.")] = Path("build/granite"),
    tokens: Annotated[int, typer.Option(min=8, help="In each timed answer.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 3,
    only_int4: Annotated[bool, typer.Option("--only-int4", help="No other format.")] = False,
) -> None:
    """Times Granite on this CPU, in jmoe and in llama.cpp. It needs Linux."""
    folder = Path(huggingface_hub.snapshot_download(GRANITE))
    gguf, int4 = convert(python, folder, work)
    entries = [(python, "llama.cpp", gguf, setting) for setting in SETTINGS]
    for format in ["int4"] if only_int4 else FORMATS:
        entries.append((sys.executable, "jmoe", int4 if format == "int4" else folder, format))
    results = measure(entries, folder, tokens, rounds)
    console.note("Timing jmoe generate")
    startup = measure_startup(folder, int4)
    report = {
        "model": GRANITE,
        "machine": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
        "load_average": os.getloadavg()[1],
        "tokens": tokens,
        "results": results,
        "startup_seconds": startup,
        "goals": goals_of(results, startup),
    }
    print_report(report)
    if out:
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
