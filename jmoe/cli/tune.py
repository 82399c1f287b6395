"""`jmoe tune`."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any

import jax
import typer

from jmoe.backends import registry, tuning
from jmoe.backends.selection import requested_backends
from jmoe.backends.targets import attached_device, attached_target
from jmoe.bench.subjects import Subject, find_subject
from jmoe.bench.tuner import Workload, search, unsettled
from jmoe.cli import console
from jmoe.cli.options import (
    TOKENS,
    BackendOption,
    FormatsOption,
    ModelArgument,
    TokensOption,
    canonical_formats,
)
from jmoe.formats.activation_formats import parse_activation_format


def tune(
    model: ModelArgument = "granite",
    quantize: FormatsOption = None,
    tokens: TokensOption = None,
    experts: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Experts that one device holds. By default all."),
    ] = None,
    activation_format: Annotated[
        str | None, typer.Option(metavar="fp8", help="Tune for FP8 activations.")
    ] = None,
    backend: BackendOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Time a backend's tile choices on this device, and save the fastest."""
    asked, counts = canonical_formats(quantize or ()), list(dict.fromkeys(tokens or TOKENS))
    parse_activation_format(activation_format)
    requested_backends(backend)
    subject = find_subject(model, asked, counts, experts=experts)
    notes = list(subject.notes)
    rows: list[dict[str, Any]] = []
    for format in subject.formats:
        rows += _tune_format(subject, format, backend, activation_format, counts, notes)
    report = {
        "model": model,
        "num_experts": subject.config.num_experts,
        "activation_format": activation_format,
        "target": attached_target().name,
        "device": attached_device().device_kind,
        "jax": jax.__version__,
        "cache": str(tuning.cache_path()),
        "notes": notes,
        "results": rows,
    }
    (console.print_json if as_json else _print)(report)
    if any(row["faults"] for row in rows):
        raise typer.Exit(1)


def _tune_format(
    subject: Subject,
    format: str,
    backend: str | None,
    activation_format: str | None,
    counts: list[int],
    notes: list[str],
) -> Iterator[dict[str, Any]]:
    """One row for each key. Each is saved at once, so that an interrupted run loses little."""
    portable = subject.layer(format, registry.FALLBACK).portable()
    reference = portable.prepare(backend=registry.FALLBACK, activation_format=activation_format)
    layer = portable.prepare(backend=backend, activation_format=activation_format)
    name = layer.selection.backend
    picks: dict[str, str] = {}
    for tokens in counts:
        workload = Workload(layer, reference, tokens)
        if not unsettled(offered := workload.choices(picks), picks):
            more = " more" if offered.keys() & picks.keys() else ""
            notes.append(f"{name} has nothing{more} to tune for {format} at {tokens} tokens")
            continue
        console.note(f"Tuning {name} for {format} at {tokens} tokens")
        for result in search(workload, picks):
            for candidate, fault in result.faults.items():
                console.note(f"{result.key}: {candidate} {fault}")
            if result.winner:
                tuning.save(result.key, result.winner, result.seconds)
            yield {"format": format, "backend": name, "tokens": tokens} | dataclasses.asdict(result)


def _print(report: dict[str, Any]) -> None:
    for row in report["results"]:
        console.say(f"{row['format']} at {row['tokens']} tokens: {row['key']}")
        marks = ("heuristic", "winner")
        timed = [
            [name, f"{seconds * 1e6:,.1f}", ", ".join(m for m in marks if row[m] == name)]
            for name, seconds in row["seconds"].items()
        ]
        failed = [[name, "", fault] for name, fault in row["faults"].items()]
        console.print_table(["candidate", "us", ""], timed + failed, numeric=["us"])
        console.say("")
    if any(row["winner"] for row in report["results"]):
        console.say("us: one call of the layer, without its router, inside a jitted loop.")
        console.say("Saved the winners for {device} in {cache}".format(**report))
    for note in report["notes"]:
        console.say(f"Note: {note}.")
