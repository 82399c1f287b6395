"""`jmoe serve`: sglang-jax's server, with jmoe computing the experts."""

from typing import Annotated

import typer

from jmoe.cli.inspect import Model
from jmoe.formats.spec import parse_format
from jmoe.layers.config import LayerFormat
from jmoe.layers.experts import PROJECTIONS
from jmoe.serving import sglang_launch


def serve(
    model: Model,
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- FLAGS]", help="sglang-jax's own, such as --port 8000."),
    ] = None,
    quantize: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FORMAT",
            help="Such as nvfp4, int4-g128, or gate=int2,up=int2,down=int4. Default: as shipped.",
        ),
    ] = None,
) -> None:
    """Start sglang-jax's server on 127.0.0.1, with jmoe computing the experts."""
    if quantize and len(quantize) > 1:
        raise ValueError(f"--quantize is {' and '.join(quantize)}; a server takes one format")
    if flags and not flags[0].startswith("-"):
        raise ValueError(f"{flags[0]!r} is no flag of the server; give one MODEL, then -- FLAGS")
    sglang_launch.serve(model, _formats(quantize[0]) if quantize else None, flags or [])


def _formats(text: str) -> LayerFormat:
    if "=" not in text:
        return parse_format(text)
    pairs = [part.partition("=") for part in text.split(",")]
    if sorted(name.strip() for name, _, _ in pairs) != sorted(PROJECTIONS):
        raise ValueError(f"--quantize is {text!r}; it should name each of gate, up and down once")
    return {name.strip(): parse_format(value.strip()) for name, _, value in pairs}
