"""`jmoe bench`."""

from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jmoe._text import size_text
from jmoe.backends.selection import requested_backends
from jmoe.backends.targets import attached_device, attached_target
from jmoe.bench.subjects import Subject, find_subject
from jmoe.bench.timing import PROBE_TOKENS, Stopwatch
from jmoe.cli import console
from jmoe.cli.options import (
    TOKENS,
    BackendOption,
    FormatsOption,
    ModelArgument,
    TokensOption,
    canonical_formats,
)
from jmoe.layers.experts import ExpertSet


def bench(
    model: ModelArgument = "granite",
    quantize: FormatsOption = None,
    tokens: TokensOption = None,
    layer: Annotated[
        int | None,
        typer.Option(metavar="L", help="Of a checkpoint. By default its first MoE layer."),
    ] = None,
    backend: BackendOption = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Measure one layer's size, error and speed in each format."""
    asked, counts = canonical_formats(quantize or ()), list(dict.fromkeys(tokens or TOKENS))
    requested_backends(backend)  # A bad name fails now, not after a download.
    subject = find_subject(model, asked, counts, layer=layer)
    rows = []
    with console.progress(
        "Computing the reference", len(subject.formats) * (len(counts) + 1)
    ) as bar:
        shape = (PROBE_TOKENS, subject.config.hidden_size)
        probe = jnp.asarray(np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16))
        expected = np.asarray(subject.expected(probe))
        for format in subject.formats:
            rows += _measure(subject, format, backend, counts, probe, expected, bar)

    config = subject.config
    sizes = ("hidden_size", "intermediate_size", "num_experts", "top_k")
    report = {
        "model": model,
        **{name: getattr(config, name) for name in sizes},
        "target": attached_target().name,
        "device": attached_device().device_kind,
        "jax": jax.__version__,
        "notes": subject.notes,
        "results": rows,
    }
    (console.print_json if as_json else _print)(report)


def _measure(
    subject: Subject,
    format: str,
    backend: str | None,
    counts: list[int],
    probe: jax.Array,
    expected: np.ndarray,
    bar: console.Bar,
) -> list[dict[str, Any]]:
    """One row for each count of tokens. The layer is freed on return."""
    bar.describe(f"Quantizing to {format}")
    layer = subject.layer(format, backend)
    config = layer.config
    (routed_bytes, routed), (shared_bytes, shared) = _sizes(layer.experts), _sizes(layer.shared)
    stopwatch = Stopwatch(layer, probe)
    bar.advance()
    rows = []
    for tokens in counts:
        bar.describe(f"Timing {format} at {tokens} tokens")
        timing = stopwatch.time(tokens)
        error = float(np.linalg.norm(timing.probed - expected) / np.linalg.norm(expected))
        if not np.isfinite(error):
            raise ValueError(f"the layer's output in {format} at {tokens} tokens is not finite")
        read = routed_bytes * timing.experts / config.num_experts + shared_bytes
        operations = 2 * tokens * (routed * config.top_k / config.num_experts + shared)
        rows.append(
            {
                "format": format,
                "backend": layer.selection.backend,
                "bytes": routed_bytes + shared_bytes,
                "error": error,
                "tokens": tokens,
                "seconds": timing.seconds,
                "gb_per_s": read / timing.seconds / 1e9,
                "tflop_per_s": operations / timing.seconds / 1e12,
            }
        )
        bar.advance()
    return rows


def _sizes(experts: ExpertSet | None) -> tuple[int, int]:
    """The bytes, and the number, of these experts' weights."""
    projections = list(experts.projections().values()) if experts else []
    return sum(w.nbytes for w in projections), sum(int(np.prod(w.shape)) for w in projections)


def _figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:,.{max(0, 2 - int(np.floor(np.log10(value or 1))))}f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "format": ("format", str),
    "backend": ("backend", str),
    "size": ("bytes", size_text),
    "error": ("error", "{:.2%}".format),
    "tokens": ("tokens", str),
    "ms": ("seconds", lambda seconds: _figure(seconds * 1e3)),
    "GB/s": ("gb_per_s", _figure),
    "TFLOP/s": ("tflop_per_s", _figure),
}


def _print(report: dict[str, Any]) -> None:
    console.say(
        "{model}: {num_experts} experts of {hidden_size} x {intermediate_size}, top {top_k}, "
        "on {target} with JAX {jax}\n".format(**report)
    )
    console.print_table(
        list(_COLUMNS),
        [[show(row[key]) for key, show in _COLUMNS.values()] for row in report["results"]],
        numeric=list(_COLUMNS)[2:],
    )
    console.say(
        "\nerror: relative L2 of the output, against the original layer run in float32."
        "\nms: one call with new routing, inside a jitted loop. GB/s: of the experts it used."
    )
    for note in report["notes"]:
        console.say(f"{note[0].upper()}{note[1:]}.")
