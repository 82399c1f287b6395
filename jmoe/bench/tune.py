"""Tunes a layer in one format for the attached device, and saves the winners."""

from collections.abc import Callable, Iterator, Sequence

from jmoe.backends import tuning
from jmoe.backends.registry import FALLBACK
from jmoe.bench.subjects import Subject
from jmoe.bench.tuner import Result, Workload, search, unsettled


def tune_format(
    subject: Subject,
    format: str,
    counts: Sequence[int],
    *,
    backend: str | None,
    activation_format: str | None,
    announce: Callable[[str], None],
    note: Callable[[str], None],
) -> Iterator[tuple[str, int, Result]]:
    """The backend, the count of tokens and the result, for each choice that the backend makes.

    Each winner is saved at once, so that an interrupted run loses little. `announce` is told what
    starts next, and `note` where there is nothing to tune.
    """
    portable = subject.layer(format, FALLBACK).portable()
    reference = portable.prepare(backend=FALLBACK, activation_format=activation_format)
    layer = portable.prepare(backend=backend, activation_format=activation_format)
    name = layer.selection.backend
    picks: dict[str, str] = {}
    for tokens in counts:
        workload = Workload(layer, reference, tokens)
        if not unsettled(offered := workload.choices(picks), picks):
            more = " more" if offered.keys() & picks.keys() else ""
            note(f"{name} has nothing{more} to tune for {format} at {tokens} tokens")
            continue
        announce(f"Tuning {name} for {format} at {tokens} tokens")
        for result in search(workload, picks):
            if result.winner:
                tuning.save(result.key, result.winner, result.seconds)
            yield name, tokens, result
