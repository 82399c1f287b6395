"""The layers of well-known models, from `configs/models.toml`, and options that several take."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from jmoe._config import load_config
from jmoe.activation import Activation
from jmoe.formats.spec import parse_format
from jmoe.layers.config import MoEConfig, SharedExpert
from jmoe.routing import GroupLimit, Routing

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

_RECORDS = {
    "activation": Activation,
    "routing": Routing,
    "group_limit": GroupLimit,
    "shared_expert": SharedExpert,
}


def shape_config(name: str) -> MoEConfig:
    if name.lower() not in SHAPES:
        raise ValueError(f"shape is {name!r}; it should be one of {', '.join(SHAPES)}")
    return _record(MoEConfig, load_config("models")[name.lower()])


def _record(kind: type, table: dict[str, Any]) -> Any:
    nested = {key: _record(_RECORDS[key], table[key]) for key in table.keys() & _RECORDS.keys()}
    return kind(**table | nested)


def canonical_formats(names: Sequence[str]) -> list[str]:
    """Each format once. A bad name raises here, before any work is done."""
    return list(dict.fromkeys(str(parse_format(name)) for name in names))
