"""A worker process, and what has been measured of it."""

import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.decode.questions import Question

WORKER = Path(__file__).with_name("worker.py")


class Contender:
    """One engine in one setting, which stays loaded in a process of its own."""

    def __init__(self, python: Path | str, engine: str, model: Path, setting: str) -> None:
        self.engine, self.setting = engine, setting
        self._process = subprocess.Popen(
            [python, WORKER, engine, model, setting],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._decode_rates: list[float] = []
        self._prompt_rates: list[float] = []

    def ask(self, question: Question, count: int) -> list[float]:
        """The seconds after which each of `count` tokens came. A wrong answer ends the run."""
        request = {"prompt": question.prompt, "count": max(count, len(question.answer))}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.engine} {self.setting} ended with {self._process.wait()}")
        self._reply = json.loads(line)
        if (found := self._reply["ids"][: len(question.answer)]) != question.answer:
            raise SystemExit(f"{self.engine} {self.setting} answers {found}, not {question.answer}")
        return self._reply["times"]

    def time_decoding(self, question: Question, count: int) -> None:
        first, *later = self.ask(question, count)
        self._decode_rates.append(len(later) / (later[-1] - first))

    def time_prompt(self, question: Question) -> None:
        self._prompt_rates.append(len(question.prompt) / self.ask(question, 1)[0])

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def summary(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "setting": self.setting,
            "versions": self._reply["versions"],
            "tokens_per_second": statistics.median(self._decode_rates),
            "rounds": self._decode_rates,
            "prompt_tokens_per_second": statistics.median(self._prompt_rates),
            "prompt_rounds": self._prompt_rates,
            "peak_bytes": self._reply["peak"],
        }
