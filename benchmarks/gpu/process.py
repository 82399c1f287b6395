"""The driver's end of one worker process. `worker.py` lists the messages."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence

from benchmarks.gpu.results import Row, failure

#: Workers share the device, tracebacks keep JAX's frames, and no peer may report its use or look
#: for a cloud.
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OPENBLAS_NUM_THREADS": "2",
    "JAX_TRACEBACK_FILTERING": "off",
    "PYTHONUNBUFFERED": "1",
    "HF_HUB_OFFLINE": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}


class Process:
    """A running worker.

    Attributes:
        is_ready: Whether it waits for its turn.
        was_cut: Whether it was killed because time ran out.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self.is_ready = self.was_cut = False
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | ENVIRONMENT,
            process_group=0,  # With the compilers that it starts.
        )

    def messages(self, deadline: float) -> Iterator[Row]:
        """What it sends until it is ready or has ended. It is killed at `deadline`."""
        timer = threading.Timer(deadline - time.monotonic(), self.cut)
        timer.daemon = True
        timer.start()
        try:
            for line in self._process.stdout:
                # Importing a library may print, and being killed may leave half a line.
                if not (line.startswith(b'{"') and line.endswith(b"}\n")):
                    continue
                message = json.loads(line)
                if "ready" in message:
                    self.is_ready = True
                    return
                yield message
            self._process.wait()  # Only then is its memory free.
        finally:
            timer.cancel()

    def give_turn(self, free_bytes: int) -> None:
        self.is_ready = False
        with contextlib.suppress(BrokenPipeError):  # It died waiting, which `close` reports.
            self._process.stdin.write(b"%d\n" % free_bytes)

    def cut(self) -> None:
        if self._process.poll() is None:
            self.was_cut = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> Row:
        """Waits for its end. Unless that was a success, returns the fields of a failed row."""
        with self._process, self._log:
            status = self._process.wait()
            self._log.seek(0)
            return failure(self._log.read(), f"exit status {status}") if status else {}
