"""The layers of well-known models, from `configs/models.toml`."""

from typing import TypeVar

from jmoe._config import load_config
from jmoe.activation import Activation
from jmoe.layers.config import MoEConfig, SharedExpert
from jmoe.routing import GroupLimit, Routing

Record = TypeVar("Record")

SHAPES = tuple(load_config("models"))
#: The class of each table inside a model's.
_RECORDS = {
    "activation": Activation,
    "routing": Routing,
    "group_limit": GroupLimit,
    "shared_expert": SharedExpert,
}


def shape_config(name: str) -> MoEConfig:
    """The MoE layer of the model that `name`, one of `SHAPES`, stands for."""
    if name.lower() not in SHAPES:
        raise ValueError(f"shape is {name!r}; it should be one of {', '.join(SHAPES)}")
    return _record(MoEConfig, load_config("models")[name.lower()])


def _record(kind: type[Record], table: dict) -> Record:
    inner = table.keys() & _RECORDS.keys()
    return kind(**table | {key: _record(_RECORDS[key], table[key]) for key in inner})
