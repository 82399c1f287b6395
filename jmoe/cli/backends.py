"""`jmoe backends`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from jmoe.cli import console
from jmoe.cli.options import FormatsOption, ShapeOption, canonical_formats

if TYPE_CHECKING:
    from jmoe.backends.selection import Selection


def backends(
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="Such as cuda-sm90 or tpu-v6e. By default, all."),
    ] = None,
    quantize: FormatsOption = None,
    shape: ShapeOption = "qwen3-30b-a3b",
    as_json: console.JsonFlag = False,
) -> None:
    """Show which backend each target gets, and why not the others."""
    from jmoe.backends.targets import KNOWN_TARGETS, attached_target, parse_target
    from jmoe.bench.shapes import shape_config
    from jmoe.layers.config import select

    config = shape_config(shape)
    formats = canonical_formats(quantize or ["fp8", "nvfp4", "int4"])
    attached = None if target else attached_target().name
    names = target or dict.fromkeys([str(attached), *KNOWN_TARGETS])
    selections = [
        (format, select(config, format, target=parse_target(name)))
        for name in names
        for format in formats
    ]
    if as_json:
        results = [_as_json(format, selection) for format, selection in selections]
        console.print_json({"shape": shape, "attached": attached, "results": results})
    else:
        _print(selections, attached)


def _print(selections: list[tuple[str, Selection]], attached: str | None) -> None:
    """In the table of all targets, other platforms' backends are given once, underneath."""
    footnotes = dict.fromkeys(note for _, selection in selections for note in selection.notes)
    rows: dict[tuple[str, str, str], list[str]] = {}  # Formats with one outcome share a row.
    for format, selection in selections:
        where = selection.target.name + " (attached)" * (selection.target.name == attached)
        lines = []
        for name, reasons in selection.rejected.items():
            platforms, found, _ = reasons[0].partition(f", and the target is {selection.target}")
            if attached and found:
                footnotes[f"{name} only {platforms}"] = None
            else:
                lines.append(f"{name}: {'; '.join(reasons)}")
        rows.setdefault((where, selection.backend, "\n".join(lines)), []).append(format)
    console.print_table(
        ["target", "formats", "backend", "passed over"],
        [(where, " ".join(alike), backend, why) for (where, backend, why), alike in rows.items()],
    )
    if footnotes:
        console.say("".join(f"\n{note}." for note in footnotes))


def _as_json(format: str, selection: Selection) -> dict[str, object]:
    return {
        "target": selection.target.name,
        "format": format,
        "backend": selection.backend,
        "rejected": dict(selection.rejected),
        "notes": selection.notes,
    }
