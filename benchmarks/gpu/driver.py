"""Runs the benchmark's jobs in worker processes, and saves their rows as they come."""

import concurrent.futures
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

#: Workers share the device, and no peer may report its use or look for a cloud.
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OPENBLAS_NUM_THREADS": "2",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
Row = dict[str, Any]


class Run:
    """Runs jobs in worker processes, and rewrites the result file after each row."""

    def __init__(self, out: Path, lock: str, seconds: float) -> None:
        self.results: dict[str, list[Row]] = {"conformance": [], "ceilings": [], "layer": []}
        self._out, self._lock, self._saving = out, lock, threading.Lock()
        self._deadline = time.monotonic() + seconds

    def wave(self, title: str, jobs: Sequence[Row]) -> None:
        start = time.monotonic()
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(self._finish, jobs))
        print(f"{title}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)

    def _finish(self, job: Row) -> None:
        """A worker that dies costs the row that it had started, and a new one takes the rest."""
        rows, failure = self._attempt(job)
        if failure is None:
            return
        names = {key: value for key, value in job.items() if key != "kind"}
        started = [row["started"] for row in rows if "started" in row][-1:]
        left = [n for n in job.get("tokens", ()) if not any(r.get("tokens") == n for r in rows)]
        for count in started or left:
            self._save(job["kind"], names | {"tokens": count, "failed": failure})
        if not left:
            self._save(job["kind"], names | {"status": "failed", "failed": failure})
        elif started and (rest := [n for n in left if n not in started]):
            self._finish(job | {"tokens": rest})

    def _attempt(self, job: Row) -> tuple[list[Row], str | None]:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            return [], "the benchmark ran out of time"
        command = ["timeout", "-s", "KILL", str(seconds), sys.executable, "-m"]
        command += ["benchmarks.gpu.worker", json.dumps(job | {"lock": self._lock})]
        rows, last_words = [], ""
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | ENVIRONMENT,
        ) as worker:
            for line in worker.stdout or ():
                if line.startswith('{"'):
                    rows.append(json.loads(line))
                    if "started" not in rows[-1]:
                        self._save(job["kind"], rows[-1])
                elif "Error" in line:
                    last_words = line.strip()[:200]
        return rows, (
            last_words or f"exit status {worker.returncode}"
        ) if worker.returncode else None

    def _save(self, kind: str, row: Row) -> None:
        with self._saving:
            self.results[kind].append(row)
            sections = (
                f'"{name}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]"
                for name, rows in self.results.items()
            )
            self._out.write_text("{" + ",\n".join(sections) + "}\n")
