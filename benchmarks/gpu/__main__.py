"""Run it from the checkout: `python -m benchmarks.gpu`. docs/gpu.md gives the method."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.driver import Row, Run
from benchmarks.gpu.report import print_report
from jmoe.backends.conformance import FORMATS, GROUPS

SHAPES = ("qwen3-30b-a3b", "gpt-oss-20b", "deepseek-v3")
TOKENS = (1, 16, 64, 8192)
BACKENDS = ("pallas-hopper", "pallas-mma")


def _conformance_jobs(backend: str) -> list[Row]:
    """The suite in pieces of about equal length."""
    job = {"kind": "conformance", "backend": backend}
    by_format = [job | {"formats": FORMATS[i::4], "cases": ["formats"]} for i in range(4)]
    return by_format + [job | {"formats": None, "cases": [g]} for g in GROUPS if g != "formats"]


def main(
    out: Annotated[Path, typer.Option(help="Where the results go.")] = Path("gpu.json"),
    shape: Annotated[list[str] | None, typer.Option(help="By default all three.")] = None,
    contender: Annotated[list[str] | None, typer.Option(help="By default all.")] = None,
    conformance: Annotated[bool, typer.Option(help="Whether to check the kernels first.")] = True,
    seconds: Annotated[float, typer.Option(help="Whatever is not done by then is cut.")] = 530,
    tiny: Annotated[bool, typer.Option(help="A few small rows, to try this on a CPU.")] = False,
) -> None:
    """Checks the GPU kernels on this device, and times a whole layer beside its peers."""
    checks = [job for backend in BACKENDS for job in _conformance_jobs(backend)]
    entries = [(name, f) for name in contender or CONTENDERS for f in CONTENDERS[name][1]]
    if tiny:
        checks = [checks[0] | {"backend": "xla", "formats": ["int4"], "cases": ["formats/layer"]}]
        entries = list(dict(reversed(entries)).items())
    with tempfile.NamedTemporaryFile() as lock:
        run = Run(out, lock.name, seconds)
        run.wave("conformance", checks if conformance else [])
        first: list[Row] = [{"kind": "ceilings", "side": 256 if tiny else 8192}]
        for name in shape or (["tiny"] if tiny else SHAPES):
            job = {"kind": "layer", "shape": name, "tokens": [16] if tiny else TOKENS}
            run.wave(name, first + [job | {"contender": c, "format": f} for c, f in entries])
            first = []
    print_report(run.results)
    if any(row["status"] == "failed" for row in run.results["conformance"]):
        raise typer.Exit(1)


typer.run(main)
