"""Options that several commands take."""

from collections.abc import Sequence
from typing import Annotated

import typer

from jmoe._config import load_config
from jmoe.formats.spec import parse_format

SHAPES = tuple(load_config("models"))
TOKENS = (1, 16, 512)

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help=f"A checkpoint's folder or hub id, or a shape: {', '.join(SHAPES)}."
    ),
]
TokensOption = Annotated[
    list[int] | None,
    typer.Option(metavar="N ...", min=1, help="Tokens in a call. By default 1, 16 and 512."),
]
BackendOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Instead of the best for this device.")
]
FormatsOption = Annotated[
    list[str] | None,
    typer.Option("--quantize", metavar="F ...", help="Formats, such as fp8, nvfp4 or int4-g128."),
]
ShapeOption = Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(SHAPES)}.")]


def canonical_formats(names: Sequence[str]) -> list[str]:
    """Each format once. A bad name raises here, before any work is done."""
    return list(dict.fromkeys(str(parse_format(name)) for name in names))
