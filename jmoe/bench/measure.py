"""One layer's size, error and speed, in each format and at each count of tokens."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from jmoe.bench.subjects import Subject
from jmoe.bench.timing import PROBE_TOKENS, Stopwatch
from jmoe.layers.experts import RoutedExperts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """One format at one count of tokens.

    Attributes:
        bytes: Of the weights of all experts, the shared one included.
        error: Relative L2 of the output, against the original layer run in float32.
        seconds: For one call.
        gb_per_s: Counts the weights of only the experts that a call uses.
    """

    format: str
    backend: str
    bytes: int
    error: float
    tokens: int
    seconds: float
    gb_per_s: float
    tflop_per_s: float


def measure(
    subject: Subject, backend: str | None, counts: Sequence[int], announce: Callable[[str], None]
) -> Iterator[Measurement]:
    """Each of the subject's formats at each of `counts`. `announce` is told what starts next."""
    shape = (PROBE_TOKENS, subject.config.hidden_size)
    probe = jnp.asarray(np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16))
    expected = np.asarray(subject.expected(probe))

    def in_format(format: str) -> Iterator[Measurement]:
        """A function of its own, so that one layer is freed before the next is made."""
        announce(f"Quantizing to {format}")
        layer = subject.layer(format, backend)
        config = layer.config
        routed_bytes, routed_weights = _sizes(layer.experts)
        shared_bytes, shared_weights = _sizes(layer.shared)
        weights_per_token = routed_weights * config.top_k / config.num_experts + shared_weights
        stopwatch = Stopwatch(layer, probe)
        for tokens in counts:
            announce(f"Timing {format} at {tokens} tokens")
            timing = stopwatch.time(tokens)
            error = float(np.linalg.norm(timing.probe_output - expected) / np.linalg.norm(expected))
            if not np.isfinite(error):
                raise ValueError(f"the layer's output in {format} at {tokens} tokens is not finite")
            read = routed_bytes * timing.experts_used / config.num_experts + shared_bytes
            yield Measurement(
                format=format,
                backend=layer.selection.backend,
                bytes=routed_bytes + shared_bytes,
                error=error,
                tokens=tokens,
                seconds=timing.seconds,
                gb_per_s=read / timing.seconds / 1e9,
                tflop_per_s=2 * tokens * weights_per_token / timing.seconds / 1e12,
            )

    for format in subject.formats:
        yield from in_format(format)


def _sizes(experts: RoutedExperts | None) -> tuple[int, int]:
    """The bytes, and the number, of these experts' weights."""
    projections = list(experts.projections().values()) if experts else []
    return sum(w.nbytes for w in projections), sum(math.prod(w.shape) for w in projections)
