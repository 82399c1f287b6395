"""Run it from the checkout: `python -m benchmarks.decode`. docs/models.md gives the method."""

import contextlib
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import typer

from benchmarks.decode.contender import Contender
from jmoe.cli import console
from jmoe.models import load_tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MESSAGES = [
    {"role": "system", "content": "You are a helpful assistant."},
    {"role": "user", "content": "What is the capital of France?"},
]
FORMATS = ("int4", "nvfp4", "fp8", "bf16")
#: transformers' settings: the weights' type, how the experts run, and whether `torch.compile` does.
SETTINGS = (
    "float32 grouped_mm",
    "bfloat16 eager",
    "bfloat16 grouped_mm",
    "bfloat16 batched_mm compiled",
)
#: Every contender's answer must start with the same tokens, this many.
CHECKED_TOKENS = 6
#: Thread pools spin for a while after a call, which would slow the next contender.
PAUSE_SECONDS = 0.3


def measure(
    python: str, folder: str, formats: list[str], settings: list[str], tokens: int, rounds: int
) -> list[dict[str, Any]]:
    """Starts the contenders one at a time. Then those that stay loaded take turns."""
    prompt = load_tokenizer(folder).encode_chat(MESSAGES)
    everyone: list[Contender] = []
    with contextlib.ExitStack() as running:

        def start(python: str, engine: str, setting: str) -> Contender:
            console.note(f"Starting {engine} {setting}")
            everyone.append(one := Contender(python, engine, folder, setting, prompt, tokens))
            running.callback(one.close)
            found, expected = (c.reply["ids"][:CHECKED_TOKENS] for c in (one, everyone[0]))
            if found != expected:
                raise SystemExit(f"{engine} {setting} answers {found}, and the first {expected}")
            return one

        # They do not all fit in memory. The fastest with `torch.compile` stays, and without it.
        fastest: dict[bool, Contender] = {}
        for setting in settings:
            one = start(python, "transformers", setting)
            if other := fastest.get(compiled := setting.endswith("compiled")):
                slower, one = sorted([one, other], key=lambda contender: contender.rate)
                slower.close()
            fastest[compiled] = one
        ours = [start(sys.executable, "jmoe", format) for format in formats]
        for contender in [*fastest.values(), *ours] * rounds:
            time.sleep(PAUSE_SECONDS)
            contender.run()
    return [contender.summary() for contender in everyone]


def goals_of(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The goals for int4. Memory is set against the least that any setting needed."""
    int4 = next(row for row in results if row["setting"] == "int4")
    theirs = [row for row in results if row["engine"] == "transformers"]
    speed = int4["tokens_per_second"] / max(row["tokens_per_second"] for row in theirs)
    memory = int4["peak_bytes"] / min(row["peak_bytes"] for row in theirs)
    first = int4["seconds_to_first_token"]
    goals = [
        ("speed over transformers' fastest", speed, ">= 2", speed >= 2),
        ("memory over transformers' least", memory, "< 1", memory < 1),
        ("seconds to the first token", first, "<= 90", first <= 90),
    ]
    return [dict(zip(("figure", "value", "goal", "met"), goal, strict=True)) for goal in goals]


def print_report(report: dict[str, Any]) -> None:
    console.say(f"{report['model']} on {report['machine']}\n")
    columns = ["engine", "setting", "tokens/s", "first token, s", "peak memory"]
    rows = [
        (
            row["engine"],
            row["setting"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['seconds_to_first_token']:.1f}",
            console.size(row["peak_bytes"]),
        )
        for row in report["results"]
    ]
    console.print_table(columns, rows, numeric=columns[2:])
    console.say("")
    rows = [
        (g["figure"], f"{g['value']:.2f}", g["goal"], "met" if g["met"] else "MISSED")
        for g in report["goals"]
    ]
    console.print_table(["int4", "value", "goal", ""], rows, numeric=["value"])


def main(
    python: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A Python that has transformers.")
    ],
    out: Annotated[Path | None, typer.Option(help="Also write the results here, as JSON.")] = None,
    setting: Annotated[list[str] | None, typer.Option(help="Others for transformers.")] = None,
    tokens: Annotated[int, typer.Option(min=CHECKED_TOKENS, help="In each answer.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 3,
    only_int4: Annotated[bool, typer.Option("--only-int4", help="No other format.")] = False,
) -> None:
    """Times Granite's decoding on this CPU, in jmoe and in transformers. It needs Linux."""
    folder = huggingface_hub.snapshot_download(GRANITE)
    formats = ["int4"] if only_int4 else list(FORMATS)
    results = measure(str(python), folder, formats, setting or list(SETTINGS), tokens, rounds)
    report = {
        "model": GRANITE,
        "machine": f"{len(os.sched_getaffinity(0))} {platform.machine()} cores",
        "load_average": os.getloadavg()[1],
        "tokens": tokens,
        "results": results,
        "goals": goals_of(results),
    }
    print_report(report)
    if out:
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
