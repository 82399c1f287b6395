"""`jmoe verify`."""

import collections
import dataclasses
from typing import Annotated, Any

import typer

from jmoe.backends import registry
from jmoe.backends.targets import attached_target, parse_target
from jmoe.cli import console
from jmoe.cli.compiling import compile_layers, keep_off_devices
from jmoe.cli.options import (
    FormatsOption,
    ShapeOption,
    canonical_formats,
)
from jmoe.conformance import Result, Suite


def verify(
    target: Annotated[
        str | None,
        typer.Option(metavar="T", help="Compile a layer for this device, which may be absent."),
    ] = None,
    interpret: Annotated[
        bool, typer.Option("--interpret", help="With --target: run its cases on the CPU instead.")
    ] = False,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one.")] = None,
    quantize: FormatsOption = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this case, or group of cases, such as routing."),
    ] = None,
    shape: ShapeOption = "qwen3-30b-a3b",
    as_json: console.JsonFlag = False,
) -> None:
    """Check the backends on this device, or compile for another."""
    formats = canonical_formats(quantize) if quantize else None
    if interpret and not target:
        raise ValueError("--interpret needs a --target whose kernels to interpret")
    if target and not interpret:
        if case:
            raise ValueError("--case chooses cases to run, and --target only compiles")
        chosen = formats or ["fp8", "nvfp4", "int4", "bf16"]
        passed = compile_layers(parse_target(target), backend, chosen, shape, as_json)
    else:
        if interpret:
            keep_off_devices()
        where = parse_target(target) if target else attached_target()
        options = {"target": where, "interpret": interpret, "formats": formats, "cases": case}
        passed = _run_all(backend, options, as_json)
    raise typer.Exit(0 if passed else 1)


def _suites(backend: str | None, options: dict[str, Any]) -> tuple[list[Suite], dict[str, str]]:
    """A suite for each backend that takes any of the formats, and why the others have none."""
    suites, left_out = [], {}
    for name in [backend] if backend else registry.backend_names():
        try:
            suite = Suite(name, **options)
        except registry.BackendUnavailable as error:
            left_out[name] = str(error)
            continue
        if suite.objections:
            left_out[name] = "; ".join(suite.objections)
        else:
            suites.append(suite)
    if not suites:
        raise ValueError(
            "; ".join(f"{name} cannot be checked: {w}" for name, w in left_out.items())
        )
    if not any(suites):
        raise ValueError("--case names only cases that need an accelerator, or other formats")
    return suites, left_out


def _run_all(backend: str | None, options: dict[str, Any], as_json: bool) -> bool:
    suites, left_out = _suites(backend, options)
    results: dict[str, list[Result]] = {suite.name: [] for suite in suites}
    with console.progress("Checking", sum(map(len, suites))) as bar:
        for suite in suites:
            for result in suite:
                results[suite.name].append(result)
                bar.describe(f"{suite.name} {result.case.split('/')[0]}")
                bar.advance()
                if result.status == "failed":  # At once, in case the next one hangs the device.
                    console.note(f"{suite.name} failed {result}")
    passed = not any(r.status == "failed" for found in results.values() for r in found)
    if as_json:
        rows = [{"backend": b} | dataclasses.asdict(r) for b in results for r in results[b]]
        where = {"target": options["target"].name, "interpret": options["interpret"]}
        console.print_json(where | {"passed": passed, "results": rows, "left_out": left_out})
    else:
        how = "interpreted on the CPU" if options["interpret"] else "run on the device"
        console.say(f"Conformance for {options['target']}, {how}\n")
        _print_summary(results, left_out)
    return passed


def _print_summary(results: dict[str, list[Result]], left_out: dict[str, str]) -> None:
    groups = collections.defaultdict(list)
    for name, found in results.items():
        for result in found:
            groups[name, result.case.split("/")[0]].append(result)
    statuses = ["passed", "declined", "failed"]
    console.print_table(
        ["backend", "cases", *statuses],
        [
            [*key, *(sum(result.status == status for result in found) for status in statuses)]
            for key, found in groups.items()
        ],
        numeric=statuses,
    )
    console.say("")
    for name, found in results.items():
        reasons = collections.Counter(r.detail for r in found if r.status == "declined")
        for reason, count in reasons.items():
            console.say(f"{name} declined {count}: {reason}")
        for result in found:
            if result.status == "failed":
                console.say(f"{name} failed {result.case} [{result.format}, {result.dtype}]")
    for name, reason in left_out.items():
        console.say(f"{name} was not checked: {reason}")
