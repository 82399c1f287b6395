"""Trains a small MoE to predict the next byte of the Python manual."""

import argparse
from collections.abc import Sequence
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmoe

CONTEXT = 8


class Model(nnx.Module):
    """The last few bytes, side by side, go through residual MoE layers."""

    def __init__(self, width: int, depth: int, rngs: nnx.Rngs):
        config = jmoe.MoEConfig(hidden_size=width, intermediate_size=width, num_experts=8, top_k=2)
        self.embed = nnx.Embed(256, width // CONTEXT, rngs=rngs)
        self.layers = nnx.List(jmoe.MoE(config, rngs=rngs) for _ in range(depth))
        self.head = nnx.Linear(width, 256, rngs=rngs)

    def __call__(self, context: jax.Array) -> tuple[jax.Array, list[jmoe.RouterStats]]:
        x, stats = self.embed(context).reshape(len(context), -1), []
        for layer in self.layers:
            normalized = jax.nn.standardize(x)
            stats.append(layer.router_stats(normalized))
            x += layer(normalized)
        return self.head(jax.nn.standardize(x)), stats


def losses(model: Model, windows: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """What is minimized; then the cross-entropy alone, and each layer's tokens per expert."""
    logits, stats = model(windows[:, :-1])
    entropy = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()
    steering = sum(0.01 * one.load_balancing_loss + 0.001 * one.z_loss for one in stats)
    return entropy + steering, (entropy, jnp.stack([one.tokens_per_expert for one in stats]))


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, windows: jax.Array) -> list[jax.Array]:
    gradients, report = nnx.grad(losses, has_aux=True)(model, windows)
    optimizer.update(model, gradients)
    return report


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=128, choices=[32, 64, 128, 256, 512])
    parser.add_argument("--depth", type=int, default=2, choices=range(1, 9))
    options = parser.parse_args(arguments)
    if options.steps < 1:
        parser.error("--steps should be at least 1")

    text = np.frombuffer("\n".join(topics.values()).encode(), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text.astype(np.int32), CONTEXT + 1)
    rng, model = np.random.default_rng(0), Model(options.width, options.depth, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(5e-3, options.steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)

    history = []
    for step in range(options.steps):
        entropy, load = train_step(model, optimizer, windows[rng.integers(len(windows), size=256)])
        history.append(float(entropy))
        if step % 100 == 0 or step == options.steps - 1:
            recent, load = np.mean(history[-20:]), np.asarray(load)
            busiest = load.max() / load.mean()
            print(f"step {step:4}  loss {recent:.3f}  busiest expert {busiest:.2f} x the mean")
    return history


if __name__ == "__main__":
    main()
