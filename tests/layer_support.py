"""Small layers, a dense float64 reference for them, and backends that can be told to misbehave."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jmoe
from jmoe.backends.registry import get_backend
from jmoe.formats.random import random_weights
from jmoe.layers.config import projection_shapes

H, WIDTH, E, TOP_K = 32, 16, 4, 2
XLA = get_backend("xla")

FUNCTIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def config(**changes):
    sizes = {"hidden_size": H, "intermediate_size": WIDTH, "num_experts": E, "top_k": TOP_K}
    return jmoe.MoEConfig(**sizes | {"dtype": jnp.float32} | changes)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def arrays(seed=0, *extras):
    """Keywords for `from_weights`: the four that it needs, and those named in `extras`."""
    shapes = {
        "router": (H, E), "gate": (E, H, WIDTH), "up": (E, H, WIDTH), "down": (E, WIDTH, H),
        "router_bias": (E,), "selection_bias": (E,),
        "gate_bias": (E, WIDTH), "up_bias": (E, WIDTH), "down_bias": (E, H),
        "shared_gate": (H, 24), "shared_up": (H, 24), "shared_down": (24, H),
        "shared_output_gate": (H,),
    }  # fmt: skip
    return {
        name: normal([seed, index], *shape) / 4
        for index, (name, shape) in enumerate(shapes.items())
        if index < 4 or name in extras
    }


BIASES = ("gate_bias", "up_bias", "down_bias")
SHARED = ("shared_gate", "shared_up", "shared_down")
EVERYTHING = ("router_bias", "selection_bias", *BIASES, *SHARED, "shared_output_gate")


def make_layer(seed=0, *extras, **changes):
    return jmoe.MoE.from_weights(config(**changes), **arrays(seed, *extras))


def random_layer(formats, settings=None):
    """With random codes, which saves compiling a quantizer. `formats` is as in `MoE.quantize`."""
    settings = settings or config()
    shapes = projection_shapes(settings, settings.intermediate_size)
    formats = formats if isinstance(formats, dict) else dict.fromkeys(shapes, formats)

    @quickly
    def draw(key):
        return {
            name: random_weights(jax.random.fold_in(key, index), formats[name], (count, *shape))
            for index, (name, shape) in enumerate(shapes.items())
        }

    count = settings.num_experts
    router = normal(0, settings.hidden_size, count) / 4
    return jmoe.MoE.from_weights(settings, router=router, **draw(jax.random.key(0)))


def quickly(function):
    """`jax.jit` for a tiny program that runs once, so that optimizing it would not pay."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def dense_reference(layer, x, ids, weights):
    """What `layer.run_experts` should give, one token and one expert at a time."""
    activation, on_input = layer.config.activation, layer.config.routing.weight_on_input
    w = {name: array.astype(float) for name, array in float_weights(layer).items()}

    def expert(prefix, e, row):
        def project(name, row):
            bias = w.get(f"{prefix}{name}_bias")
            return row @ w[prefix + name][e] + (0 if bias is None else bias[e])

        def f(z):
            is_silu = activation.function == "silu"
            return (
                z * sigmoid(activation.alpha * z) if is_silu else FUNCTIONS[activation.function](z)
            )

        if "gate" not in w:
            return project("down", f(project("up", row)))
        limit = activation.limit or np.inf
        up = np.clip(project("up", row), -limit, limit) + activation.beta
        return project("down", f(np.minimum(project("gate", row), limit)) * up)

    y = np.zeros(np.shape(x))
    for t, row in enumerate(np.asarray(x, float)):
        for e, weight in zip(np.asarray(ids)[t], np.asarray(weights, float)[t], strict=True):
            if 0 <= e < layer.config.num_experts:
                y[t] += expert("", e, weight * row) if on_input else weight * expert("", e, row)
        if "shared_up" in w:
            share = sigmoid(row @ w["shared_output_gate"]) if "shared_output_gate" in w else 1
            y[t] += share * expert("shared_", 0, row)
    return y


def dense_jax(config, w, x, routes=None):
    """A layer of float `from_weights` keywords in plain JAX, with every token in every expert."""

    def experts(prefix, rows):
        def project(name, rows):
            y = jnp.einsum("tek,ekn->ten", rows, w[prefix + name], precision="highest")
            return y + w[bias][None] if (bias := f"{prefix}{name}_bias") in w else y

        gate = project("gate", rows) if config.gated else None
        return project("down", config.activation(gate, project("up", rows)))

    if routes is None:
        logits = x @ w["router"] + (w["router_bias"][None] if "router_bias" in w else 0)
        chosen, ids = jax.lax.top_k(logits, config.top_k)
        routes = ids, jax.nn.softmax(chosen)
    ids, weights = routes
    y = 0
    for slot in range(ids.shape[1]):
        picked, weight = jax.nn.one_hot(ids[:, slot], config.num_experts), weights[:, slot, None]
        before, after = (weight, 1) if config.routing.weight_on_input else (1, weight)
        rows = jnp.repeat((before * x)[:, None], config.num_experts, axis=1)
        y += after * (experts("", rows) * picked[..., None]).sum(axis=1)
    if "shared_up" in w:
        gate = w.get("shared_output_gate")
        share = 1 if gate is None else jax.nn.sigmoid(x @ gate)[:, None]
        y += share * experts("shared_", x[:, None])[:, 0]
    return y


def float_weights(layer):
    """The layer's `from_weights` keywords, dequantized."""
    return {
        name: np.asarray(jmoe.dequantize(a) if isinstance(a, jmoe.QuantizedWeights) else a)
        for name, a in layer.weights().items()
        if a is not None
    }


def by_keyword(state):
    """A layer's state, or its gradient, under the keywords of `from_weights`."""
    return {
        "_".join(path).removeprefix("experts_"): np.asarray(variable.get_value())
        for path, variable in nnx.to_flat_state(state)
    }


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


@dataclasses.dataclass
class Mirror:
    """Has a layout of its own and no fused form, and leaves NaN in the rows outside its groups."""

    name: str = "mirror"
    platforms: tuple = ("cpu",)
    priority: int = 0
    features: frozenset = XLA.features
    layout: str = "mirror-v1"
    reasons: tuple = ()

    def objections(self, problem, target):
        return self.reasons

    def pack(self, weights, target):
        return weights.arrays | {"codes": weights.arrays["codes"][..., ::-1]}

    unpack = pack

    def portable(self, weights, context):
        return dataclasses.replace(weights, arrays=self.unpack(weights, context.target))

    def grouped_matmul(self, x, weights, groups, out_dtype, context):
        y = XLA.grouped_matmul(x, self.portable(weights, context), groups, out_dtype, context)
        row = jnp.arange(len(x))[:, None]
        return jnp.where((row >= groups.bounds[0]) & (row < groups.bounds[-1]), y, jnp.nan)
