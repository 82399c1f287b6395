"""Finds the fastest correct candidate for each choice that a layer's backend makes.

A backend calls `tuning.choose` while it is traced. The *key* names the choice, and the first of its
*candidates* is the *heuristic*. `offered` maps each key that a trace asked about to its candidates,
and `picks` maps each key that is settled to the candidate to take.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np

from jmoe._math import ceil_div
from jmoe.backends import tuning
from jmoe.bench.timing import MIN_SECONDS, calls_per_batch, uncached
from jmoe.layers.moe import MoE
from jmoe.layers.stack import MoEStack
from jmoe.layers.tokens import Routes
from jmoe.ops.agreement import disagreement, summarize

#: Candidates take turns for at least so many rounds.
MIN_ROUNDS = 15
#: A winner is faster than the heuristic by at least this fraction, in three rounds of four.
MARGIN = 0.01
#: The first calls of a batch are compared with `xla`, up to at least so many tokens.
CHECKED_TOKENS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    """A layer compiled with some choices, or the `fault` that rules them out."""

    offered: Mapping[str, Sequence[str]]
    run: Callable[[], jax.Array] | None = None
    fault: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """One key's candidates: each has its `seconds` for a call, or one of the `faults`."""

    key: str
    heuristic: str
    winner: str | None
    seconds: dict[str, float]
    faults: dict[str, str]


@jax.jit
def _run_batch(
    model: MoE | MoEStack, xs: jax.Array, routes: Routes, copies: jax.Array | None
) -> jax.Array:
    calls = (xs, *routes) if copies is None else (xs, *routes, copies)
    return jax.lax.map(lambda call: model.run_experts(*call), calls)


class Workload:
    """A batch of calls, each with its own tokens and routing.

    The routes are computed beforehand: the router costs every candidate the same, and a near tie
    could fall another way in the reference.
    """

    def __init__(self, layer: MoE, reference: MoE, tokens: int) -> None:
        self._calls, self._tokens = calls_per_batch(tokens), tokens
        shape = (self._calls * tokens, layer.config.hidden_size)
        x = jax.random.normal(jax.random.key(0), shape, layer.config.dtype)
        self._flat = (x, *layer.route(x))
        xs, *routes = (a.reshape(self._calls, tokens, -1) for a in self._flat)
        model = uncached(layer)
        copies = None if isinstance(model, MoE) else jnp.arange(self._calls) % model.num_layers
        self._arguments = (model, xs, tuple(routes), copies)
        self._reference = reference
        self._config = layer.config

    def choices(self, picks: Mapping[str, str]) -> Mapping[str, Sequence[str]]:
        """What the backend asks about, with these picks. Nothing is compiled."""
        with tuning.trying(picks) as offered:
            try:
                _run_batch.trace(*self._arguments)
            except Exception:
                if not unsettled(offered, picks):  # Else another candidate may do better.
                    raise
        return offered

    def build(self, variants: Sequence[Mapping[str, str]]) -> list[Program]:
        """A checked program for each set of picks. One compiles while the next is traced."""
        with ThreadPoolExecutor() as pool:
            pending = [self._start(picks, pool) for picks in variants]
        return [finish() for finish in pending]

    def time(self, programs: Mapping[str, Program]) -> dict[str, np.ndarray]:
        """Seconds a call, in each round. Taking turns exposes all to the same drift and noise."""
        runs = [(name, program.run) for name, program in programs.items() if program.run]
        seconds: dict[str, list[float]] = {name: [] for name, _ in runs}
        rounds, deadline = 0, time.perf_counter() + MIN_SECONDS
        while runs and (rounds < MIN_ROUNDS or time.perf_counter() < deadline):
            for name, run in runs:
                start = time.perf_counter()
                run().block_until_ready()
                seconds[name].append((time.perf_counter() - start) / self._calls)
            rounds, runs = rounds + 1, [*runs[1:], runs[0]]
        return {name: np.array(times) for name, times in seconds.items()}

    @cached_property
    def _expected(self) -> jax.Array:
        rows = ceil_div(CHECKED_TOKENS, self._tokens) * self._tokens
        return self._reference.run_experts(*(a[:rows] for a in self._flat))

    def _start(self, picks: Mapping[str, str], pool: ThreadPoolExecutor) -> Callable[[], Program]:
        try:
            with tuning.trying(picks) as offered:
                compiling = pool.submit(_run_batch.lower(*self._arguments).compile)
        except Exception as error:  # Compilers and drivers raise many kinds.
            return partial(Program, offered=offered, fault=f"failed with {summarize(error)}")
        return partial(self._check, offered, compiling.result)

    def _check(
        self, offered: Mapping[str, Sequence[str]], compiled: Callable[[], jax.stages.Compiled]
    ) -> Program:
        expected, config = self._expected, self._config
        try:
            run = partial(compiled(), *self._arguments)
            result = np.asarray(run()).reshape(-1, config.hidden_size)
        except Exception as error:
            return Program(offered=offered, fault=f"failed with {summarize(error)}")
        if fault := disagreement(result, expected, config.dtype, config.activation_format):
            return Program(offered=offered, fault=fault)
        return Program(offered=offered, run=run)


def pick_winner(seconds: Mapping[str, np.ndarray], heuristic: str) -> str | None:
    """The fastest of those that clearly beat the heuristic; or of all, if that was not timed."""
    better = [
        name
        for name, times in seconds.items()
        if heuristic not in seconds or np.quantile(times / seconds[heuristic], 0.75) < 1 - MARGIN
    ]
    fallback = heuristic if heuristic in seconds else None
    return min(better, key=lambda name: np.median(seconds[name]), default=fallback)


def unsettled(offered: Mapping[str, Sequence[str]], picks: Mapping[str, str]) -> str | None:
    """The first key that has several candidates and no pick."""
    return next((key for key, names in offered.items() if names[1:] and key not in picks), None)


def search(workload: Workload, picks: dict[str, str]) -> Iterator[Result]:
    """Settles each key that is not in `picks`, in the order of asking, and adds it to them.

    A key's candidates are tried with the winners of earlier keys and the heuristics of later ones.
    So the best program so far is always that of the next key's heuristic, and is used again.
    """
    (best,) = workload.build([picks])
    while key := unsettled(best.offered, picks):
        heuristic, *others = best.offered[key]
        rivals = workload.build([picks | {key: name} for name in others])
        programs = {heuristic: best, **dict(zip(others, rivals, strict=True))}
        seconds = workload.time(programs)
        winner = pick_winner(seconds, heuristic)
        picks[key] = winner or heuristic
        best = programs[picks[key]]
        yield Result(
            key=key,
            heuristic=heuristic,
            winner=winner,
            seconds={name: float(np.median(times)) for name, times in seconds.items()},
            faults={name: program.fault for name, program in programs.items() if program.fault},
        )
