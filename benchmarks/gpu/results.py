"""The result file: a list of rows for each kind of job.

A conformance row has a `status`. A row of another kind has its figures, or says why not under one
of `failed`, `skipped` (it cannot run here) and `cut` (time ran out). `run` gets its
one row last, so a file without it is from a run that was killed.
"""

import json
import re
import threading
from pathlib import Path
from typing import Any

#: A JSON object.
Row = dict[str, Any]
Sections = dict[str, list[Row]]

#: A compiler's error may quote a whole program, where the longest traceback is a tenth of this.
LONGEST_LOG = 200_000
_CAUSE = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b|Fatal Python error|Timeout \().*", re.M)


def failure(log: str, otherwise: str = "it raised") -> Row:
    """The fields of a failed row: the line that names the cause, and all that was printed."""
    cause = [otherwise, *_CAUSE.findall(log)][-1]
    if len(log) > LONGEST_LOG:
        log = f"{log[: LONGEST_LOG // 2]}\n[...]\n{log[-LONGEST_LOG // 2 :]}"
    return {"failed": cause[:300], "traceback": log}


class Results:
    """Rows, and a file that holds them all whenever the run is stopped."""

    def __init__(self, path: Path) -> None:
        self.sections: Sections = {"conformance": [], "ceilings": [], "layer": [], "run": []}
        self._lines: dict[str, list[str]] = {kind: [] for kind in self.sections}
        self._path, self._saving = path, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def add(self, kind: str, row: Row) -> None:
        with self._saving:
            self.sections[kind].append(row)
            self._lines[kind].append(json.dumps(row))
            self._write()

    def _write(self) -> None:
        """A row to a line, so that two files can be compared."""
        parts = (f'"{kind}": [\n' + ",\n".join(rows) + "\n]" for kind, rows in self._lines.items())
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text("{" + ",\n".join(parts) + "}\n")
        partial.replace(self._path)
