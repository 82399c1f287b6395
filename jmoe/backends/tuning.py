"""Lets measurements overrule a backend's heuristics, and keeps them between runs."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from jmoe._config import config_path
from jmoe._files import Destination
from jmoe.backends.protocol import Context
from jmoe.backends.targets import attached_device, target_of

Candidate = TypeVar("Candidate")
#: By kind of device and then by key: a `winner`, and what was measured.
Table = dict[str, dict[str, dict[str, Any]]]

SHIPPED = config_path("tuned.json")


@dataclasses.dataclass(frozen=True, eq=False)
class _Trial:
    picks: Mapping[str, str]
    offered: dict[str, list[str]]


# The context's value is part of the key of JAX's trace caches, and a trial equals only itself. So a
# trial traces everything anew, and no other caller, or thread, ever gets one of its traces.
# Creating the context changes that key, and all jitted functions trace again: only `trying` does.
_trial = None


def choose(key: str, candidates: Sequence[Candidate], context: Context) -> Candidate:
    """One of `candidates`, all of which are valid. The first is the heuristic's choice.

    `key` spells the backend, formats and shape, and each candidate's `str` names it. Call this
    while tracing. A key may depend on an earlier choice.
    """
    named = {str(candidate): candidate for candidate in candidates}
    if _trial is not None and (trial := _trial.value):
        trial.offered.setdefault(key, list(named))
        winners = [trial.picks.get(key)]
    elif context.interpret or context.target != target_of(device := attached_device()):
        winners = []
    else:
        tables = (_load(path).get(device.device_kind, {}) for path in (cache_path(), SHIPPED))
        winners = [table[key]["winner"] for table in tables if key in table]
    return next((named[winner] for winner in winners if winner in named), candidates[0])


@contextlib.contextmanager
def trying(picks: Mapping[str, str]) -> Iterator[dict[str, list[str]]]:
    """Inside, `choose` takes the candidate that `picks` names for a key, or else the first.

    Yields each key that is asked about, in order, with the names of its candidates.
    """
    global _trial
    if _trial is None:
        _trial = jax.make_user_context()
    trial = _Trial(picks, {})
    with _trial(trial):
        yield trial.offered


def cache_path() -> Path:
    """The user's file of winners."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("JMOE_CACHE") or root / "jmoe") / "tuned.json"


def save(key: str, winner: str, seconds: Mapping[str, float]) -> None:
    """Adds a result for the attached device to the user's file, or replaces the one for `key`."""
    import fcntl  # Windows lacks it, and can do without tuning.

    path = cache_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            table = _read(path)
        except ValueError:
            _load(path)  # Warns, unless it already has.
            path.replace(path.with_suffix(".damaged"))
            table = {}
        entry = {"winner": winner, "seconds": dict(seconds), "jax": jax.__version__}
        table.setdefault(attached_device().device_kind, {})[key] = entry
        text = json.dumps(table, indent=2, sort_keys=True) + "\n"
        with Destination(path.parent, (path.name,), overwrite=True).staging() as folder:
            (folder / path.name).write_text(text, encoding="utf-8")
    _load.cache_clear()


@functools.cache
def _load(path: Path) -> Table:
    try:
        return _read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"ignoring the tuned choices in {path}: {error}", RuntimeWarning, 2)
        return {}


def _read(path: Path) -> Table:
    if not path.exists():
        return {}
    table = json.loads(path.read_bytes())
    if not isinstance(table, dict) or not all(
        isinstance(entries, dict)
        and all(isinstance(e, dict) and isinstance(e.get("winner"), str) for e in entries.values())
        for entries in table.values()
    ):
        raise ValueError("it should hold a winner for each kind of device and key")
    return table
