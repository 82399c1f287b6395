"""Reads the data files in `configs/`, which a wheel installs as `jmoe/_configs/`."""

import functools
import tomllib
from pathlib import Path
from typing import Any

_INSTALLED = Path(__file__).parent / "_configs"
_CHECKOUT = Path(__file__).parent.parent / "configs"


def config_path(file: str) -> Path:
    """Where `configs/<file>` is."""
    return (_INSTALLED if _INSTALLED.is_dir() else _CHECKOUT) / file


@functools.cache
def load_config(name: str) -> dict[str, Any]:
    """The contents of `configs/<name>.toml`. Callers share the result, and must not change it."""
    return tomllib.loads(config_path(f"{name}.toml").read_text(encoding="utf-8"))
