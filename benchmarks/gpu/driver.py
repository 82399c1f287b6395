"""Runs jobs in worker processes, so that none takes another's memory or spoils its timing.

Timed jobs go in waves. As many as the device has room for hold their weights and compile side by
side. Then each in turn has the device to itself, runs what fits into the free memory, and exits.
"""

import concurrent.futures
import dataclasses
import json
import re
import sys
import time
from collections.abc import Callable, Sequence

from benchmarks.gpu.process import Process
from benchmarks.gpu.results import Results, Row

WORKER = (sys.executable, "-m", "benchmarks.gpu.worker")
#: The share of the device that a wave's workers may hold. The first turns run in the rest.
WAVE_SHARE = 0.8
#: Before the deadline, so much is kept for each worker's turn, however slowly another compiles.
TURN_SECONDS = 3
OUT_OF_TIME = "time ran out"
_OUT_OF_MEMORY = re.compile(r"out.of.memory|failed to allocate|alloc_failed", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What one worker does.

    Attributes:
        kind: The worker's function, and the section of the results.
        names: Its keywords that each row repeats.
        options: Its other keywords.
        tokens: A layer's counts of tokens, each of which gets exactly one row.
        memory: The bytes that are set aside for it in a wave.
        is_ours: Whether a second try goes before the jobs that have had none.
    """

    kind: str
    names: Row = dataclasses.field(default_factory=dict)
    options: Row = dataclasses.field(default_factory=dict)
    tokens: tuple[int, ...] = ()
    memory: int = 0
    is_ours: bool = False


@dataclasses.dataclass
class _Attempt:
    """A timed job's worker, the counts of tokens that have no row yet, and the one in hand."""

    job: Job
    process: Process
    left: list[int]
    step: int | None = None
    #: The rows that found no room, with the bytes that they need; 0 where that is not known.
    crowded: dict[int, int] = dataclasses.field(default_factory=dict)


class Run:
    """Runs jobs on at most `workers` processes at once, and adds their rows to `results`."""

    def __init__(
        self,
        results: Results,
        free_bytes: Callable[[], int],
        workers: int,
        command: Sequence[str] = WORKER,
    ) -> None:
        self._results, self._free_bytes, self._workers = results, free_bytes, workers
        self._command, self._device_bytes = command, free_bytes()
        self._started: list[Process] = []
        self._is_stopped = False

    def stop(self) -> None:
        """Makes time run out now."""
        self._is_stopped = True
        for process in self._started:
            process.cut()

    def check(self, jobs: Sequence[Job], deadline: float) -> None:
        """Runs conformance jobs. They time nothing, so a new one starts when any has ended."""
        room = int(WAVE_SHARE * self._device_bytes) // max([1, *(job.memory for job in jobs)])
        with concurrent.futures.ThreadPoolExecutor(max(1, min(self._workers, room))) as pool:
            list(pool.map(lambda job: self._check(job, deadline), jobs))

    def time(self, jobs: Sequence[Job], deadline: float) -> None:
        """Runs timed jobs, the first ones first."""
        queue = list(jobs)
        while queue and self._has_time(deadline):
            wave, queue = self._next_wave(queue)
            again = self._run_wave(wave, deadline)
            queue = [j for j in again if j.is_ours] + queue + [j for j in again if not j.is_ours]
        for job in queue:
            self.give_up(job, job.tokens, {"cut": OUT_OF_TIME})

    def give_up(self, job: Job, tokens: Sequence[int], why: Row) -> None:
        """Saves why these counts of tokens were not timed. The first row holds any traceback."""
        for count in [{"tokens": count} for count in tokens] if job.tokens else [{}]:
            self._save(job, count | why)
            why = {key: value for key, value in why.items() if key != "traceback"}

    def _has_time(self, deadline: float) -> bool:
        return not self._is_stopped and time.monotonic() < deadline

    def _save(self, job: Job, row: Row) -> None:
        self._results.add(job.kind, job.names | row)

    def _start(self, job: Job) -> Process:
        keywords = job.names | job.options | ({"tokens": job.tokens} if job.tokens else {})
        process = Process([*self._command, job.kind, json.dumps(keywords)])
        self._started.append(process)
        return process

    def _check(self, job: Job, deadline: float) -> None:
        cut = job.options | {"status": "cut", "detail": OUT_OF_TIME}
        if not self._has_time(deadline):
            return self._save(job, cut)
        process, total, done = self._start(job), None, 0
        for message in process.messages(deadline):
            total = message.get("cases", total)
            if "row" in message:
                self._save(job, message["row"])
                done += 1
        progress = {"done": done, "of": total}
        if crash := process.close():
            failed = job.options | {"status": "failed", "detail": crash.pop("failed")}
            self._save(job, (cut if process.was_cut else failed) | progress | crash)

    def _next_wave(self, queue: list[Job]) -> tuple[list[Job], list[Job]]:
        """The first job, alone if it must be, and those that fit beside it; and the others."""
        wave, rest = queue[:1], []
        room = WAVE_SHARE * self._device_bytes - queue[0].memory
        for job in queue[1:]:
            if len(wave) < self._workers and job.memory <= room:
                wave.append(job)
                room -= job.memory
            else:
                rest.append(job)
        return wave, rest

    def _run_wave(self, jobs: list[Job], deadline: float) -> list[Job]:
        """Returns the jobs that deserve another worker."""
        start = time.monotonic()
        attempts = [_Attempt(job, self._start(job), list(job.tokens)) for job in jobs]
        compiled_by = deadline - min(TURN_SECONDS * len(jobs), (deadline - start) / 2)
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda attempt: self._listen(attempt, compiled_by), attempts))
        compiled, again = time.monotonic(), []
        for attempt in attempts:
            if attempt.process.is_ready:
                attempt.process.give_turn(self._free_bytes())
                self._listen(attempt, deadline)
            again += self._settle(attempt)
        took = f"compiled in {compiled - start:.0f} s, timed in {time.monotonic() - compiled:.0f} s"
        print(f"a wave of {len(jobs)}: {took}", file=sys.stderr, flush=True)
        return again

    def _listen(self, attempt: _Attempt, deadline: float) -> None:
        for message in attempt.process.messages(deadline):
            attempt.step = message.get("step", attempt.step)
            if "row" not in message:
                continue
            row = message["row"]
            if "tokens" in row:
                attempt.left.remove(row["tokens"])
            if "needs" in row or self._lacked_room(attempt.job, row):
                attempt.crowded[row["tokens"]] = row.get("needs", 0)
            else:
                self._save(attempt.job, row)

    def _lacked_room(self, job: Job, row: Row) -> bool:
        """Whether it ran out of memory, and may not with more of the device."""
        return not self._has_all(job) and bool(_OUT_OF_MEMORY.search(row.get("failed", "")))

    def _has_all(self, job: Job) -> bool:
        return job.memory >= WAVE_SHARE * self._device_bytes

    def _settle(self, attempt: _Attempt) -> list[Job]:
        """Accounts for each row that an ended worker did not give: now, or in a new job."""
        job, left, crash = attempt.job, attempt.left, attempt.process.close()
        again, crowded = [], attempt.crowded
        if attempt.process.was_cut:
            self.give_up(job, left, {"cut": OUT_OF_TIME, "traceback": crash.get("traceback", "")})
        elif crash and job.tokens and self._lacked_room(job, crash):
            crowded |= dict.fromkeys(left, 0)
        elif crash and attempt.step in left:  # A crash costs the row in hand, and no other.
            self.give_up(job, [attempt.step], crash)
            if others := tuple(count for count in left if count != attempt.step):
                again.append(dataclasses.replace(job, tokens=others))
        elif crash:
            self.give_up(job, left, crash)

        for count, needs in list(crowded.items()):
            if needs > self._device_bytes or self._has_all(job):
                why = f"it needs {needs / 2**30:.1f} GiB beside its weights, and does not fit"
                self.give_up(job, [count], {"skipped": why})
                del crowded[count]
        if crowded:
            memory = job.memory + max(job.memory, *crowded.values())
            again.append(dataclasses.replace(job, tokens=tuple(sorted(crowded)), memory=memory))
        return again
