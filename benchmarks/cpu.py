"""Times `jmoe.MoE` on a CPU beside its peers, and says which speed goals hold.

Run it from the checkout: `python -m benchmarks.cpu`. docs/reference/cpu.md gives the method.
"""

import dataclasses
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Annotated

import jax
import numpy as np
import onnxruntime
import typer

import jmoe
from benchmarks import cpu_peers
from jmoe.backends.cpu import BACKEND, library
from jmoe.bench.shapes import shape_config
from jmoe.cli import console
from jmoe.conformance import reference
from jmoe.formats.random import random_weights
from jmoe.layers.config import projection_shapes

TOKENS = (1, 16, 512)
#: For each format, the most that its time may be over int4's, at each number of tokens.
OVER_INT4 = {"nvfp4": (1.2, 1.2, 1.3), "mxfp4": (1.2, 1.2, 1.3), "fp8": (2.0, 2.0, 1.3)}
#: How many parts of memory each core reads side by side, when bandwidth is measured.
STREAMS = (1, 4, 16)
TINY = jmoe.MoEConfig(hidden_size=64, intermediate_size=32, num_experts=32, top_k=2)
#: The outputs of this many tokens are compared with float64.
CHECKED_TOKENS = 2
TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-5, "int8": 3e-2}
#: Thread pools spin for a while after a call, which would slow the next contender.
PAUSE_SECONDS = 0.1


class Subject:
    """A random layer in one format."""

    def __init__(self, config: jmoe.MoEConfig, format: str) -> None:
        self.config = config
        shape = (config.hidden_size, config.num_experts)
        self.router = np.random.default_rng(0).normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        self.weights = {
            name: random_weights(jax.random.key(seed), format, (config.num_experts, *shape))
            for seed, (name, shape) in enumerate(
                projection_shapes(config, config.intermediate_size).items()
            )
        }

    def layer(self, dtype: str = "bfloat16", backend: str = "native-cpu") -> jmoe.MoE:
        config = dataclasses.replace(self.config, dtype=dtype)
        return jmoe.MoE.from_weights(config, router=self.router, backend=backend, **self.weights)

    def routed_bytes(self, x: np.ndarray) -> float:
        """The size of the experts that these tokens use."""
        used = np.unique(reference.route(x, self.router, self.config.top_k)[0]).size
        return sum(w.nbytes for w in self.weights.values()) * used / self.config.num_experts

    def error(self, x: np.ndarray, y: object) -> float:
        """The relative L2 error of the last few rows of `y`."""
        x = x[-CHECKED_TOKENS:]
        routes = reference.route(x, self.router, self.config.top_k)
        layer = reference.Layer(weights=jax.tree.map(np.asarray, self.weights))
        expected = reference.run_experts(layer, x, *routes)
        return np.linalg.norm(np.asarray(y)[-len(x) :] - expected) / np.linalg.norm(expected)

    def scratch_mb(self, tokens: int) -> float:
        """XLA's temporary memory, and the most that the kernel allocates."""
        x = np.random.default_rng(2).standard_normal((tokens, self.config.hidden_size), np.float32)
        compiled = jax.jit(jmoe.MoE.__call__).lower(layer := self.layer(), x).compile()
        library.take_peak_scratch_bytes()
        jax.block_until_ready(compiled(layer, x))
        native = library.take_peak_scratch_bytes()
        return (compiled.memory_analysis().temp_size_in_bytes + native) / 1e6


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    tokens: int
    subject: Subject
    run: cpu_peers.Peer
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True)
class Goal:
    """A figure that should be at most `bound`, or at least that if `is_floor`."""

    figure: str
    tokens: int
    value: float
    bound: float
    is_floor: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.bound if self.is_floor else self.value <= self.bound


def race(
    contenders: list[Contender],
    rounds: int,
    burst: float,
    between_turns: Callable[[], None] = lambda: None,
) -> dict[tuple[str, int], float]:
    """Median milliseconds by name and tokens. In each round, each runs for `burst` seconds."""
    rng = np.random.default_rng(1)

    def call(contender: Contender) -> tuple[np.ndarray, object, float]:
        shape = (contender.tokens, contender.subject.config.hidden_size)
        x = rng.standard_normal(shape, np.float32)  # New tokens, and so new routing.
        start = time.perf_counter()
        y = jax.block_until_ready(contender.run(x))
        return x, y, time.perf_counter() - start

    seconds: dict[tuple[str, int], list[float]] = {}
    with console.progress("Timing", (1 + rounds) * len(contenders)) as bar:
        for contender in contenders:
            error = contender.subject.error(*call(contender)[:2])
            if not error <= TOLERANCES[contender.dtype]:
                raise SystemExit(f"{contender.name} is off by {error:.2g}, so it is not timed")
            bar.advance()
        for contender in contenders * rounds:
            time.sleep(min(PAUSE_SECONDS, burst))
            between_turns()
            times = [call(contender)[2]]
            while sum(times) < burst:
                times.append(call(contender)[2])
            seconds.setdefault((contender.name, contender.tokens), []).extend(times)
            bar.advance()
    return {key: 1e3 * statistics.median(times) for key, times in seconds.items()}


def ours(name: str, subject: Subject, tokens: int, dtype: str = "bfloat16") -> Contender:
    return Contender(name, tokens, subject, subject.layer(dtype), dtype)


def measure(
    config: jmoe.MoEConfig, formats: list[str], rounds: int, burst: float
) -> tuple[dict[tuple[str, int], float], dict[int, float], list[Goal]]:
    """The times, the GB/s of plain reads for each number of streams, and the goals."""
    subjects = {format: Subject(config, format) for format in ["int4", *formats]}
    int4 = subjects["int4"]
    peers = {
        "int4 on xla": (int4.layer(backend="xla"), "bfloat16"),
        "QMoE": (cpu_peers.onnx_runtime(int4.layer()), "float32"),
        "QMoE, 8-bit": (cpu_peers.onnx_runtime(int4.layer(), accuracy_level=4), "int8"),
    }
    contenders = []
    for tokens in TOKENS:
        contenders += [ours(format, subject, tokens) for format, subject in subjects.items()]
        contenders += [Contender(name, tokens, int4, *peer) for name, peer in peers.items()]
        contenders += [ours("int4 in float32", int4, tokens, "float32")]
    contenders += [ours("int4", int4, 10 * tokens) for tokens in TOKENS]

    read = cpu_peers.memory_reader(sum(weights.nbytes for weights in int4.weights.values()))
    rates: dict[int, list[float]] = {streams: [] for streams in STREAMS}

    def read_memory() -> None:
        streams = min(rates, key=lambda streams: len(rates[streams]))
        rates[streams].append(read(streams))

    ms = race(contenders, rounds, burst, read_memory)
    bandwidth = {streams: statistics.median(measured) for streams, measured in rates.items()}

    def goals() -> Iterator[Goal]:
        at_prefill = 0.8 if instruction_set().startswith("avx512") else 1.0
        for name, base, bounds in [
            ("int4", "QMoE, 8-bit", (1.0, 0.8, at_prefill)),
            *((format, "int4", OVER_INT4[format]) for format in formats),
        ]:
            for tokens, bound in zip(TOKENS, bounds, strict=True):
                ratio = ms[name, tokens] / ms[base, tokens]
                yield Goal(f"{name}: time over {base}", tokens, ratio, bound)
        batches = np.random.default_rng(3).standard_normal((50, 16, config.hidden_size))
        for name, subject in subjects.items():
            rate = statistics.mean(map(subject.routed_bytes, batches)) / ms[name, 16] / 1e6
            share = rate / max(bandwidth.values())
            yield Goal(f"{name}: share of the best read bandwidth", 16, share, 0.8, is_floor=True)
        for tokens, bound in zip(TOKENS, (16, 16, 96), strict=True):
            most = max(subject.scratch_mb(tokens) for subject in subjects.values())
            yield Goal("scratch MB, the most of any format", tokens, most, bound)
        for tokens in TOKENS:
            ratio = ms["int4", 10 * tokens] / ms["int4", tokens]
            yield Goal("int4: time at ten times the tokens", tokens, ratio, 10)
        for tokens in TOKENS:
            ratio = int4.scratch_mb(10 * tokens) / int4.scratch_mb(tokens)
            yield Goal("int4: memory at ten times the tokens", tokens, ratio, 10)

    return ms, bandwidth, list(goals())


def instruction_set() -> str:
    return BACKEND.instruction_set or library.instruction_sets()[0]


def main(
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender takes.")] = 7,
    tiny: Annotated[bool, typer.Option("--tiny", help="A toy layer, to test this script.")] = False,
    json: console.JsonFlag = False,
) -> None:
    """Times native-cpu at the Qwen3-30B-A3B shape, beside its peers."""
    if tiny:
        ms, bandwidth, goals = measure(TINY, ["nvfp4"], rounds, burst=0)
    else:
        ms, bandwidth, goals = measure(shape_config("qwen3-30b-a3b"), [*OVER_INT4], rounds, 0.2)
    machine = (
        f"{os.cpu_count()} {platform.machine()} cores, {instruction_set()}, JAX {jax.__version__}, "
        f"ONNX Runtime {onnxruntime.__version__}"
    )
    if json:
        console.print_json(
            {
                "machine": machine,
                "times": [{"name": n, "tokens": t, "ms": value} for (n, t), value in ms.items()],
                "read_gb_per_second_by_streams": bandwidth,
                "goals": [dataclasses.asdict(goal) | {"met": goal.met} for goal in goals],
            }
        )
        return
    console.say(f"Median milliseconds a call, on {machine}\n")
    counts = sorted({tokens for _, tokens in ms})
    columns = [str(tokens) for tokens in counts]
    rows = [
        [name, *(f"{ms[name, t]:.2f}" if (name, t) in ms else "" for t in counts)]
        for name in dict.fromkeys(name for name, _ in ms)
    ]
    console.print_table(["tokens", *columns], rows, numeric=columns)
    rates = ", ".join(f"{rate:.1f} with {streams}" for streams, rate in bandwidth.items())
    console.say(f"\nPlain reads in GB/s, by the streams that each core reads: {rates}\n")
    rows = [
        [
            g.figure,
            g.tokens,
            f"{g.value:.2f}",
            f"{'>=' if g.is_floor else '<='} {g.bound}",
            "met" if g.met else "MISSED",
        ]
        for g in goals
    ]
    console.print_table(
        ["figure", "tokens", "value", "goal", ""], rows, numeric=["tokens", "value"]
    )


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    typer.run(main)
