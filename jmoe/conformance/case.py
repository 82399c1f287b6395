"""What a case is, and how its answer is judged."""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jmoe.conformance.trial import Trial

Run = Callable[["Trial"], float | None]

#: A single row may be this many times further off than the whole result.
ROW_ALLOWANCE = 4


class Scope(enum.Enum):
    """The formats and precisions in which a case runs."""

    ONE = "the first that the backend accepts"
    MAIN = "one format for each decoder"
    ALL = "all"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """One check. `run` raises if the backend fails it, and may return the error that it measured.

    Attributes:
        name: `group/case`.
        scopes: Where it runs in the small, the medium and the large suite, if at all.
        applies: Whether it means anything in a trial.
    """

    name: str
    run: Run
    scopes: dict[str, Scope | None]
    applies: Callable[["Trial"], bool]


CASES: list[Case] = []


def case(
    group: str,
    *,
    small: Scope | None = None,
    medium: Scope | None = None,
    large: Scope | None = None,
    applies: Callable[["Trial"], bool] = lambda trial: True,
) -> Callable[[Run], Run]:
    """Adds a function to `CASES`. A scope that is not given is that of the next smaller suite."""
    scopes = {"small": small, "medium": medium or small, "large": large or medium or small}

    def add(run: Run) -> Run:
        CASES.append(Case(name=f"{group}/{run.__name__}", run=run, scopes=scopes, applies=applies))
        return run

    return add


def require(condition: object, fault: str) -> None:
    """An `assert` that `python -O` keeps."""
    if not condition:
        raise AssertionError(fault)


def compare(actual: object, expected: np.ndarray, tolerance: float) -> float:
    """The relative L2 error, if it is within `tolerance` and no row stands out.

    A row that should be zero must be exactly zero. A row that should be NaN may hold anything.
    """
    got = np.asarray(actual).astype(np.float64)
    require(got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}")
    rows = np.flatnonzero(np.isfinite(expected).all(axis=1))
    errors = np.linalg.norm(got[rows] - expected[rows], axis=1)
    norms = np.linalg.norm(expected[rows], axis=1)
    for fault, wrong in {
        "not finite": ~np.isfinite(errors),
        "not zero": (norms == 0) & (errors != 0),
    }.items():
        require(not wrong.any(), f"rows {_some(rows[wrong])} are {fault}")
    error = float(np.linalg.norm(errors) / (np.linalg.norm(norms) or 1))
    wrong = errors > ROW_ALLOWANCE * tolerance * norms
    summary = f"the relative error is {error:.2g} (at most {tolerance:g} is allowed)"
    require(not wrong.any(), f"rows {_some(rows[wrong])} are wrong, and {summary}")
    require(error <= tolerance, summary)
    return error


def _some(rows: np.ndarray) -> str:
    return np.array2string(rows, threshold=8, edgeitems=3, separator=", ")
