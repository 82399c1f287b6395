"""One loaded model, which answers each line of JSON on standard input with another.

llama.cpp has an environment of its own, so this file imports only the engine that it is to run.
"""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np


class Jmoe:
    def __init__(self, model: str, format: str) -> None:
        import jax

        from jmoe.models import load_model

        jax.config.update("jax_platforms", "cpu")
        self.model = load_model(model, quantize=format)
        self.versions = f"JAX {jax.__version__}, {self.model.blocks[0].mlp.selection.backend}"

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        from jmoe.models import generate

        return generate(self.model, prompt, max_tokens=count)


class LlamaCpp:
    def __init__(self, model: str, setting: str) -> None:
        import llama_cpp

        threads = len(os.sched_getaffinity(0))  # Its own default is half of them.
        self.model = llama_cpp.Llama(
            model,
            n_ctx=1024,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=setting.endswith("flash"),
            verbose=False,
        )
        features = llama_cpp.llama_print_system_info().decode().strip(" |")
        self.versions = f"llama-cpp-python {llama_cpp.__version__}, {features}"

    def generate(self, prompt: list[int], count: int) -> Iterator[int]:
        """Greedy, without the sampler chain, and with nothing kept of the last prompt."""
        import llama_cpp

        self.model.reset()
        tokens = prompt
        for _ in range(count):
            self.model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(self.model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax())]
            yield tokens[0]


def answer(engine: Jmoe | LlamaCpp, request: dict[str, Any]) -> dict[str, Any]:
    """The tokens, the seconds after which each came, and the process's peak resident memory."""
    began = time.perf_counter()
    tokens = [(id, time.perf_counter() - began) for id in engine.generate(**request)]
    ids, times = zip(*tokens, strict=True)
    # getrusage would count the memory that the parent had when it started this process.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"ids": ids, "times": times, "peak": 1024 * int(peak), "versions": engine.versions}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    name, *arguments = sys.argv[1:]
    engine = {"jmoe": Jmoe, "llama.cpp": LlamaCpp}[name](*arguments)
    for line in sys.stdin:
        print(json.dumps(answer(engine, json.loads(line))), file=replies, flush=True)
