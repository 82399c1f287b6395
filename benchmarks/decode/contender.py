"""A worker process, and what has been measured of it."""

import itertools
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

WORKER = Path(__file__).with_name("worker.py")


class Contender:
    """Starts a process and has it answer once, which loads and compiles all that it needs."""

    def __init__(
        self, python: str, engine: str, model: str, setting: str, prompt: list[int], count: int
    ) -> None:
        self.engine, self.setting = engine, setting
        self._request = json.dumps({"prompt": prompt, "count": count})
        began = time.time()
        self._process = subprocess.Popen(
            [python, WORKER, engine, model, *setting.split()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.rates: list[float] = []
        self.run()
        self.first_token = self.reply["times"][0] - began

    def run(self) -> None:
        """Adds the rate of one answer, from its second token on: that one may compile."""
        print(self._request, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self.engine} {self.setting} ended with {self._process.wait()}")
        self.reply = json.loads(line)
        steps = [b - a for a, b in itertools.pairwise(self.reply["times"][1:])]
        self.rates.append(1 / statistics.fmean(steps))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def rate(self) -> float:
        """The median of the rounds, or of the first answer if it took part in none."""
        return statistics.median(self.rates[1:] or self.rates)

    def summary(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "setting": self.setting,
            "versions": self.reply["versions"],
            "tokens_per_second": self.rate,
            "rounds": self.rates[1:],
            "seconds_to_first_token": self.first_token,
            "peak_bytes": self.reply["peak"],
        }
