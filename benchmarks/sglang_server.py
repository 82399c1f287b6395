"""A random Qwen3-MoE checkpoint, and sglang-jax's real server on it, with or without jmoe."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

HEAD = 128  # sglang-jax pads any other size.

#: The stack gets no reason to call out, be it to a cloud metadata server or to the Hub.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_NAME": "local",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DECOUPLE_GCLOUD": "TRUE",
}
_FLAGS = (
    "--skip-tokenizer-init --attention-backend native --disable-precompile --skip-server-warmup "
    "--max-total-tokens 1024 --context-length 128 --page-size 1 --chunked-prefill-size 64 "
    "--max-prefill-tokens 64 --watchdog-timeout 3000"
)


def write_checkpoint(
    folder: Path, *, hidden: int, width: int, experts: int, top_k: int, layers: int, vocab: int
) -> dict[str, np.ndarray]:
    """Writes a model of these sizes, and returns its bfloat16 tensors."""
    rng, heads = np.random.default_rng(0), 2
    matrices = {"model.embed_tokens": (vocab, hidden), "lm_head": (vocab, hidden)}
    norms = {"model.norm": hidden}
    for prefix in (f"model.layers.{layer}" for layer in range(layers)):
        norms |= {f"{prefix}.{n}_layernorm": hidden for n in ("input", "post_attention")}
        norms |= {f"{prefix}.self_attn.{n}_norm": HEAD for n in "qk"}
        matrices |= {f"{prefix}.self_attn.{n}_proj": (heads * HEAD, hidden) for n in "qkv"}
        matrices[f"{prefix}.self_attn.o_proj"] = hidden, heads * HEAD
        matrices[f"{prefix}.mlp.gate"] = experts, hidden
        for expert in (f"{prefix}.mlp.experts.{index}" for index in range(experts)):
            matrices |= {f"{expert}.{n}_proj": (width, hidden) for n in ("gate", "up")}
            matrices[f"{expert}.down_proj"] = hidden, width
    tensors = {f"{name}.weight": np.ones(size, ml_dtypes.bfloat16) for name, size in norms.items()}
    for name, shape in matrices.items():
        # Loud experts, so that the tokens depend on them.
        gain = 3 if "down_proj" in name else 8 if "embed" in name else 1
        values = rng.standard_normal(shape, np.float32) * gain * shape[1] ** -0.5
        tensors[f"{name}.weight"] = values.astype(ml_dtypes.bfloat16)
    config = {
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe",
        "vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": HEAD,
        "num_experts": experts, "num_experts_per_tok": top_k, "norm_topk_prob": True,
        "moe_intermediate_size": width, "intermediate_size": width, "hidden_act": "silu",
        "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 128,
        "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    }  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


class Server(contextlib.AbstractContextManager):
    """A server on 127.0.0.1. It starts at once, and the first request waits for it.

    `jmoe` holds the options of `jmoe serve`, or is None for sglang-jax alone.
    """

    def __init__(
        self,
        model: Path,
        log: Path,
        jmoe: Sequence[str] | None,
        flags: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        command = ["sgl_jax.launch_server", "--model-path", str(model), "--host", "127.0.0.1"]
        if jmoe is not None:
            command = ["jmoe", "serve", str(model), *jmoe, "--"]
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *command, "--port", str(self.port), *_FLAGS.split(), *flags],
                env={**os.environ, **OFFLINE, **(variables or {})},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.stopped = False

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if not self.stopped:
            self.stopped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait(self, seconds: float = 600) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self.port)).close()
            time.sleep(0.2)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-5000:]}")

    def generate(self, prompt: Sequence[Any], count: int) -> Any:
        """The `count` greedy tokens after a prompt, or after each of a list of them."""
        self.wait()
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/generate",
            json.dumps({"input_ids": prompt, "sampling_params": sampling}).encode(),
            {"Content-Type": "application/json"},
        )
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=800) as response:
                answer = json.load(response)
        except OSError as error:
            raise RuntimeError(f"the request failed:\n{self.log.read_text()[-5000:]}") from error
        if isinstance(answer, list):
            return [one["output_ids"] for one in answer]
        return answer["output_ids"]
