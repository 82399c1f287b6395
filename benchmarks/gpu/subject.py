"""The random layer that every contender computes, and the answer that it must give."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmoe
from jmoe.cli.shapes import shape_config
from jmoe.formats.dequantize import dequantize
from jmoe.formats.random import random_weights
from jmoe.layers.config import projection_shapes
from jmoe.routing import router_logits

LOCAL_EXPERTS = {"deepseek-v3": 32}
TINY = jmoe.MoEConfig(hidden_size=128, intermediate_size=64, num_experts=4, top_k=2)
CHECKED_TOKENS = 8

#: Runs a batch of calls without waiting, and returns the last call's output.
Batch = Callable[[], Any]


class Subject:
    """A model's sizes, with softmax routing and plain SwiGLU, which every peer can run."""

    def __init__(self, shape: str, format: str) -> None:
        sizes = TINY if shape == "tiny" else shape_config(shape)
        self.config = config = jmoe.MoEConfig(
            hidden_size=sizes.hidden_size,
            intermediate_size=sizes.intermediate_size,
            num_experts=LOCAL_EXPERTS.get(shape, sizes.num_experts),
            top_k=sizes.top_k,
        )
        self._random = np.random.default_rng(0)
        self.router = self._normal(config.hidden_size, config.num_experts, config.hidden_size**-0.5)
        self.weights = {
            name: random_weights(jax.random.key(seed), format, (config.num_experts, *sizes))
            for seed, (name, sizes) in enumerate(
                projection_shapes(config, config.intermediate_size).items()
            )
        }

    def _normal(self, rows: int, columns: int, scale: float = 1) -> jax.Array:
        values = self._random.standard_normal((rows, columns), np.float32) * scale
        return jax.device_put(values.astype(jnp.bfloat16))

    def inputs(self, tokens: int) -> list[jax.Array]:
        """New tokens for each call of a batch, which is long enough to hide its dispatch."""
        calls = 16 if tokens <= 4 else 8 if tokens <= 512 else 2
        calls = calls if jax.default_backend() != "cpu" else 2
        return [self._normal(tokens, self.config.hidden_size) for _ in range(calls)]

    def work(self, inputs: list[jax.Array]) -> dict[str, float]:
        """What a call must do on average: read its routed weights, and multiply its rows."""
        config, router = self.config, np.asarray(self.router, np.float32)
        chosen = (
            np.argsort(np.asarray(x, np.float32) @ router)[:, -config.top_k :] for x in inputs
        )
        share = np.mean([len(np.unique(ids)) for ids in chosen]) / config.num_experts
        rows = len(inputs[0]) * config.top_k
        return {
            "bytes": float(share) * sum(w.nbytes for w in self.weights.values()),
            "flops": 6 * rows * config.hidden_size * config.intermediate_size,
        }

    def error(self, x: jax.Array, y: np.ndarray) -> float:
        """The relative L2 error of the last few tokens, against every expert run in float32."""
        x = np.resize(np.asarray(x)[::-1], (CHECKED_TOKENS, x.shape[1]))
        expected = np.asarray(_dense(self.config, self.router, self.weights, x))[: len(y)]
        found = y[::-1][:CHECKED_TOKENS].astype(np.float32)
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def route(x: jax.Array, router: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
    logits, ids = jax.lax.top_k(router_logits(x, router), top_k)
    return ids, jax.nn.softmax(logits)


@jax.jit(static_argnums=0)
def _dense(config: jmoe.MoEConfig, router: jax.Array, weights: Any, x: jax.Array) -> jax.Array:
    ids, shares = route(x, router, config.top_k)

    def project(rows: jax.Array, expert: Any) -> jax.Array:
        arrays = {name: array[None] for name, array in expert.arrays.items()}
        matrix = dequantize(dataclasses.replace(expert, arrays=arrays), jnp.float32)[0]
        return jnp.dot(rows.astype(jnp.float32), matrix, precision="highest")

    def run(w: Any) -> jax.Array:
        return project(jax.nn.silu(project(x, w["gate"])) * project(x, w["up"]), w["down"])

    outputs = jax.lax.map(run, weights)[ids, jnp.arange(len(x))[:, None]]
    return (outputs * shares[..., None]).sum(axis=1)


def chain(
    layer: Callable[[Any, jax.Array], jax.Array],
    copies: list[Any],
    inputs: list[jax.Array],
    options: dict[str, Any] | None = None,
) -> Batch:
    """One program that calls `layer` on each input, taking turns among `copies` of its weights.

    Each call waits for the one before, as a model's layers do, through a residual add of zero.
    """
    layer = jax.jit(layer)

    def run(copies: list[Any], inputs: list[jax.Array]) -> jax.Array:
        y = layer(copies[0], inputs[0])
        for call, x in enumerate(inputs[1:], 1):
            y = layer(copies[call % len(copies)], x + 0 * y)
        return y

    compiled = jax.jit(run).lower(copies, inputs).compile(options)
    return lambda: compiled(copies, inputs)


def twice(weights: Any) -> list[Any]:
    """Two copies, so that no call finds what the last one left in the cache."""
    return [weights, jax.tree.map(jnp.copy, weights)]
