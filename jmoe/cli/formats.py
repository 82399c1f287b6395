"""The value of `--format` and `--quantize`."""

from jmoe.formats.spec import parse_format
from jmoe.layers.config import LayerFormat
from jmoe.layers.experts import PROJECTIONS


def layer_format(text: str) -> LayerFormat:
    """One format, or one for each projection, as in `gate=int2,up=int2,down=int4`."""
    if "=" not in text:
        return parse_format(text)
    pairs = [part.partition("=") for part in text.split(",")]
    names = [name.strip() for name, _, _ in pairs]
    for name in PROJECTIONS:
        if names.count(name) > 1:
            raise ValueError(
                f"the format {text!r} names {name} more than once; it should name each of gate, "
                "up and down once"
            )
    if sorted(names) != sorted(PROJECTIONS):
        raise ValueError(f"the format is {text!r}; it should name each of gate, up and down once")
    return {name.strip(): parse_format(value.strip()) for name, _, value in pairs}
