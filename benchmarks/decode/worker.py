"""One loaded model, which answers each line of JSON on standard input with another.

transformers has an environment of its own, so this file imports only the engine that it is to run.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Jmoe:
    def __init__(self, model: str, format: str) -> None:
        import jax

        from jmoe.models import load_model

        jax.config.update("jax_platforms", "cpu")
        self.model = load_model(model, quantize=format, backend="xla")
        self.versions = f"JAX {jax.__version__}"

    def generate(self, prompt: list[int], count: int, put: Callable[[int], None]) -> None:
        from jmoe.models import generate

        for id in generate(self.model, prompt, max_tokens=count):
            put(id)


class Transformers:
    def __init__(self, model: str, dtype: str, experts: str, compiled: str = "") -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self.versions = f"transformers {transformers.__version__}, PyTorch {torch.__version__}"
        self.experts, self.options = experts, {}
        if compiled:
            config = transformers.CompileConfig(mode="default")
            config._compile_all_devices = True  # It compiles only for accelerators otherwise.
            self.options = {"cache_implementation": "static", "compile_config": config}

    def generate(self, prompt: list[int], count: int, put: Callable[[int], None]) -> None:
        import torch
        import transformers

        model, experts = self.model, self.experts

        class Streamer(transformers.generation.BaseStreamer):
            calls = 0

            def put(self, ids: torch.Tensor) -> None:
                """Gets the prompt, and then each token. `batched_mm` is only fit for one token."""
                if self.calls < 2:
                    model.set_experts_implementation(experts if self.calls else "grouped_mm")
                if self.calls:
                    put(int(ids))
                self.calls += 1

            def end(self) -> None:
                pass

        ids = torch.tensor([prompt])
        with torch.inference_mode():
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                do_sample=False,
                eos_token_id=None,
                streamer=Streamer(),
                **self.options,
            )


def answer(engine: Jmoe | Transformers, request: dict[str, Any]) -> dict[str, Any]:
    """The tokens, the time of day at which each came, and the process's peak resident memory."""
    tokens: list[tuple[int, float]] = []
    engine.generate(put=lambda id: tokens.append((id, time.time())), **request)
    ids, times = zip(*tokens, strict=True)
    # getrusage would count the memory that the parent had when it started this process.
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return {"ids": ids, "times": times, "peak": 1024 * int(peak), "versions": engine.versions}


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    name, *arguments = sys.argv[1:]
    engine = {"jmoe": Jmoe, "transformers": Transformers}[name](*arguments)
    for line in sys.stdin:
        print(json.dumps(answer(engine, json.loads(line))), file=replies, flush=True)
