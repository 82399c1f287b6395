"""Recovers part of a layer's INT2 error, by training it to match the unquantized layer.

python recover_int2.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import argparse
from collections.abc import Sequence
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jmoe
from jmoe.models import Decoder, load_model, load_tokenizer

EXPERTS = nnx.All(nnx.Param, nnx.PathContains("experts"))  # The router stays as it is.


def layer_inputs(model: Decoder, index: int, sequences: np.ndarray) -> np.ndarray:
    """What the experts of block `index` see of `[sequences, T]` tokens, as `[tokens, H]`."""
    through = jax.jit(lambda block, x: block(x)[0])
    into = jax.jit(lambda block, x: block.mlp_norm(block.attend(x)[0]))
    rows = []
    for tokens in sequences:
        x = model.vocabulary.embed(tokens)
        for block in model.blocks[:index]:
            x = through(block, x)
        rows.append(into(model.blocks[index], x))
    return np.concatenate(rows)


def squared_error(layer: jmoe.MoE, x: np.ndarray, wanted: np.ndarray) -> jax.Array:
    return jnp.square(layer(x) - wanted).sum() / jnp.square(wanted).sum()


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    layer: jmoe.MoE, optimizer: nnx.Optimizer, x: np.ndarray, wanted: np.ndarray
) -> jax.Array:
    differentiate = nnx.value_and_grad(squared_error, argnums=nnx.DiffState(0, EXPERTS))
    loss, gradients = differentiate(layer, x, wanted)
    optimizer.update(layer, gradients)
    return loss


def recover(teacher: jmoe.MoE, format: str, x: np.ndarray, steps: int, batch: int) -> jmoe.MoE:
    """The teacher in `format`, tuned on the `[tokens, H]` inputs `x`, and ready to serve."""
    # Steps this small would vanish in a checkpoint's bfloat16.
    floats = jax.tree.map(lambda array: jnp.array(array, jnp.float32), teacher)
    student = floats.quantize(format, trainable=True)
    rate = 0.03 * float(student.experts.up[...].std())
    optimizer = nnx.Optimizer(
        student, optax.adam(optax.cosine_decay_schedule(rate, steps), eps=1e-12), wrt=EXPERTS
    )
    rng, wanted = np.random.default_rng(0), np.asarray(teacher(x))
    for step in range(steps):
        rows = rng.integers(len(x), size=batch)
        loss = train_step(student, optimizer, x[rows], wanted[rows])
        if step % 10 == 0:
            print(f"step {step:4}  error on the batch {float(loss) ** 0.5:.3f}", flush=True)
    return student.prepare()


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder, or an id on the Hugging Face Hub")
    parser.add_argument("--layer", type=int, default=2)
    parser.add_argument("--format", default="int2")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--batch", type=int, default=1024, help="tokens in a step")
    parser.add_argument("--sequences", type=int, default=96, help="of up to 256 tokens each")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.sequences // 8) < 1:
        parser.error("--steps and --batch should be at least 1, and --sequences at least 8")

    try:
        model, tokenizer = load_model(options.model), load_tokenizer(options.model)
        layers = [i for i, block in enumerate(model.blocks) if isinstance(block.mlp, jmoe.MoE)]
        if options.layer not in layers:
            raise ValueError(f"--layer should be one of {layers}")
        untuned = model.blocks[options.layer].mlp.quantize(options.format)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # Some of the manual's topics repeat others, so paragraphs are taken once each.
    text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokens, length = tokenizer.encode(text), min(256, model.config.max_positions)
    if len(tokens) < options.sequences * length:
        parser.error(f"--sequences should be at most the text's {len(tokens) // length}")
    sequences = np.reshape(tokens[: options.sequences * length], (-1, length))
    x = layer_inputs(model, options.layer, sequences)
    teacher, (train, held_out) = model.blocks[options.layer].mlp, np.split(x, [len(x) * 7 // 8])
    del model

    tuned = recover(teacher, options.format, train, options.steps, options.batch)
    wanted = teacher(held_out)
    before, after = (float(squared_error(one, held_out, wanted)) ** 0.5 for one in (untuned, tuned))
    print(f"relative error on {len(held_out)} held-out tokens: {before:.3f} -> {after:.3f}")
    return before, after


if __name__ == "__main__":
    main()
