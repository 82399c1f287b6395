"""The layers that `jmoe bench` times: a checkpoint's, or random ones of a model's shape."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe.backends.targets import attached_device
from jmoe.cli import console
from jmoe.formats.packed import PackedWeights, portable_shapes
from jmoe.formats.spec import parse_format
from jmoe.layers.config import MoEConfig, projection_shapes
from jmoe.layers.experts import BIASES, PROJECTIONS
from jmoe.layers.forward import choose_experts
from jmoe.layers.moe import MoE
from jmoe.routing import Routing

#: A random layer repeats as many different experts as have this many weights, and at least one.
DISTINCT_WEIGHTS = 2**23
#: Left free for the compiler, the scratch of a call, and copies of a small layer.
RESERVE_BYTES = 2**30


class Subject(Protocol):
    """One layer, in any format."""

    config: MoEConfig
    notes: list[str]

    def layer(self, format: str, backend: str | None) -> MoE: ...

    def expected(self, x: jax.Array) -> jax.Array:
        """The output before quantizing, computed in float32."""


def free_memory() -> int:
    """Bytes that the attached device can still give."""
    if stats := attached_device().memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in [
        ("/proc/meminfo", r"MemAvailable:\s*(\d+)", 1024),
        ("/sys/fs/cgroup/memory.max", r"(\d+)", 1),  # A container is killed at its own limit.
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", r"(\d+)", 1),
    ]:
        if os.path.exists(path) and (found := re.search(pattern, Path(path).read_text())):
            limits.append(int(found[1]) * unit)
    return min(limits)


def expert_bytes(config: MoEConfig, format: str) -> int:
    """The size of one routed expert."""
    record = parse_format(format)
    return sum(
        PackedWeights(portable_shapes(record, (1, k, n)), record, k, n).nbytes  # type: ignore[arg-type]
        for k, n in projection_shapes(config, config.intermediate_size).values()
    )


def _fit(config: MoEConfig, formats: list[str], free: int) -> MoEConfig:
    """`config`, with its experts halved until a layer and its repacked copy fit in `free` bytes."""
    largest = max(formats, key=lambda format: expert_bytes(config, format))
    fixed = RESERVE_BYTES + 4 * expert_bytes(config, "f32")  # The originals, being quantized.
    limit = config.routing.group_limit
    fewest = config.top_k * limit.groups // limit.keep if limit else config.top_k
    experts = config.num_experts
    while (needed := fixed + 2 * experts * expert_bytes(config, largest)) > 0.8 * free:
        if experts // 2 < fewest:
            raise ValueError(
                f"even {experts} experts of this shape need {console.size(needed)} in {largest}, "
                f"and the device has {console.size(max(free, 0))} free for them"
            )
        experts //= 2
    return dataclasses.replace(config, num_experts=experts)


class RandomSubject:
    """Gaussian weights. A few experts are drawn and quantized, and the rest are copies of them.

    Each copy has its own memory, so the time is that of a real layer, and so is the error.
    """

    def __init__(self, config: MoEConfig, formats: list[str], free: int) -> None:
        self.config = _fit(config, formats, free)
        self.notes = []
        if self.config != config:
            self.notes.append(
                f"Only {self.config.num_experts} of the model's {config.num_experts} experts are "
                f"used, to fit in {console.size(free)} of free memory"
            )
        distinct = np.clip(DISTINCT_WEIGHTS // (expert_bytes(config, "f32") // 4), 1, 8)
        few = dataclasses.replace(
            config, num_experts=int(distinct), top_k=1, routing=Routing(), dtype=jnp.float32
        )
        self._originals = MoE(few, rngs=nnx.Rngs(0))
        self._source = np.arange(self.config.num_experts, dtype=np.int32) % few.num_experts
        shape = (config.hidden_size, self.config.num_experts)
        router = np.random.default_rng(0).standard_normal(shape, np.float32) * shape[0] ** -0.5
        self._routing = {"router": jnp.asarray(router)} | {
            name: jnp.zeros(shape[1])
            for name in ("router_bias", "selection_bias")
            if getattr(config, name)
        }

    def layer(self, format: str, backend: str | None) -> MoE:
        weights = self._originals.quantize(format, backend="xla").weights()
        routed = {name: weights[name] for name in (*PROJECTIONS, *BIASES) if name in weights}
        weights |= _repeat(routed, self._source) | self._routing
        return MoE.from_weights(self.config, backend=backend, **weights).prepare()

    def expected(self, x: jax.Array) -> jax.Array:
        def run(originals: MoE, routing: dict[str, Any], x: jax.Array) -> jax.Array:
            ids, weights = choose_experts(self.config, routing, x)
            return originals.run_experts(x, ids % originals.config.num_experts, weights)

        return jax.jit(run)(self._originals, self._routing, x.astype(jnp.float32))


@jax.jit
def _repeat(arrays: Any, source: jax.Array) -> Any:
    return jax.tree.map(lambda array: jax.lax.map(lambda e: array[e], source), arrays)


class CheckpointSubject:
    """One layer of a checkpoint."""

    def __init__(self, loaded: MoE) -> None:
        self._loaded = loaded.portable()
        self.config = loaded.config
        self.notes = list(loaded.notes.lines)
        formats = dict.fromkeys(w.format for w in loaded.experts.projections().values())
        self.format = "/".join(formats)
        self.is_quantized = any(parse_format(format).is_quantized for format in formats)
        if self.is_quantized:
            self.notes.append(f"The checkpoint is in {self.format}, so errors are against that")

    def layer(self, format: str, backend: str | None) -> MoE:
        if format == self.format:
            return self._loaded.prepare(backend=backend)
        return self._loaded.quantize(format, backend=backend)

    def expected(self, x: jax.Array) -> jax.Array:
        exact = dataclasses.replace(self.config, dtype=jnp.float32)
        layer = MoE.from_weights(exact, backend="xla", **self._loaded.weights())
        return layer(x.astype(jnp.float32))
