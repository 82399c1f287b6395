"""The backend interface, and the choice between backends."""

from typing import Any

# It adds to the key of every `jit` cache: done any later, the caller's functions would trace again.
from jmoe.backends import tuning  # noqa: F401
from jmoe.backends.protocol import Backend, Context, Experts, Groups, Problem, Projection, Target
from jmoe.backends.registry import register_backend
from jmoe.backends.selection import Selection
from jmoe.formats.packed import PackedWeights

__all__ = [
    "Backend",
    "Context",
    "Experts",
    "Groups",
    "PackedWeights",
    "Problem",
    "Projection",
    "Selection",
    "Target",
    "check_backend",
    "register_backend",
]


def __getattr__(name: str) -> Any:
    if name != "check_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # The suite drives whole layers, which import this package: it loads when it is asked for.
    from jmoe.conformance import check_backend

    return check_backend
