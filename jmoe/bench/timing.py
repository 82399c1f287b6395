"""Times a layer as a model would run it."""

import dataclasses
import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

from jmoe._math import ceil_div
from jmoe.backends.targets import attached_device, attached_target
from jmoe.layers.moe import MoE
from jmoe.layers.stack import MoEStack, stack

#: Calls take turns among copies of a smaller layer, so that no cache holds the weights for them.
UNCACHED_BYTES = 2**28
MAX_COPIES = 16
#: Every batch starts with this many known tokens, on which the error is measured.
PROBE_TOKENS = 16
#: A measurement is the median of at least so many batches, and goes on for at least so long.
MIN_BATCHES, MIN_SECONDS = 3, 0.3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
    """One layer at one count of tokens.

    Attributes:
        seconds: The median for one call.
        experts_used: How many different experts a call's tokens go to, on average.
        probe_output: `[PROBE_TOKENS, H]`, from the program that was timed.
    """

    seconds: float
    experts_used: float
    probe_output: np.ndarray


def machine() -> dict[str, str]:
    """What times are measured on: the `target`, the kind of `device`, and the version of `jax`."""
    device = attached_device().device_kind
    return {"target": attached_target().name, "device": device, "jax": jax.__version__}


def calls_per_batch(tokens: int) -> int:
    """Enough to hide the cost of one dispatch from Python, which a GPU feels most."""
    if attached_target().platform == "cpu":
        return ceil_div(PROBE_TOKENS, tokens)
    return int(np.clip(2**15 // tokens, 4, 128))


@functools.partial(jax.jit, static_argnames="shape")
def _fresh_tokens(seed: int, probe: jax.Array, shape: tuple[int, int, int]) -> jax.Array:
    """`[calls, T, H]`, starting with the probe if `seed` is 0."""
    rows = jax.random.normal(jax.random.key(seed), (shape[0] * shape[1], shape[2]), jnp.float32)
    rows = rows.astype(probe.dtype)
    return rows.at[: len(probe)].set(jnp.where(seed == 0, probe, rows[: len(probe)])).reshape(shape)


@jax.jit
def _run_batch(model: MoE | MoEStack, xs: jax.Array, first: int) -> jax.Array:
    """One call for each `[T, H]` of `xs`. A stack's layers take turns, from layer `first`."""
    if isinstance(model, MoE):
        return jax.lax.map(model, xs)
    indices = (first + jnp.arange(len(xs))) % model.num_layers
    return jax.lax.map(lambda call: model(*call), (xs, indices))


def uncached(layer: MoE) -> MoE | MoEStack:
    """The layer, or a stack of its copies if it is small."""
    sets = [experts for experts in (layer.experts, layer.shared) if experts]
    nbytes = sum(w.nbytes for experts in sets for w in experts.projections().values())
    copies = min(ceil_div(UNCACHED_BYTES, nbytes), MAX_COPIES)
    return stack([layer] * copies) if copies > 1 else layer


class Stopwatch:
    """Times one layer at any number of tokens. `probe` is `[PROBE_TOKENS, H]`."""

    def __init__(self, layer: MoE, probe: jax.Array) -> None:
        self._model, self._layer, self._probe = uncached(layer), layer, probe

    def time(self, tokens: int) -> Timing:
        """Each call has new tokens, and so new routing. The first batch only compiles."""
        calls = calls_per_batch(tokens)
        shape = (calls, tokens, self._probe.shape[1])
        first = _run_batch(self._model, _fresh_tokens(0, self._probe, shape), 0)
        output = np.asarray(first).reshape(-1, shape[2])[:PROBE_TOKENS].astype(np.float32)
        seconds: list[float] = []
        experts: list[int] = []
        deadline = time.perf_counter() + MIN_SECONDS
        while len(seconds) < MIN_BATCHES or time.perf_counter() < deadline:
            batch = len(seconds) + 1
            xs = _fresh_tokens(batch, self._probe, shape).block_until_ready()
            start = time.perf_counter()
            _run_batch(self._model, xs, batch * calls).block_until_ready()
            seconds.append((time.perf_counter() - start) / calls)
            ids = np.asarray(self._layer.route(xs.reshape(-1, shape[2]))[0])
            experts += [len(np.unique(call)) for call in ids.reshape(calls, -1)]
        return Timing(
            seconds=statistics.median(seconds),
            experts_used=statistics.mean(experts),
            probe_output=output,
        )
