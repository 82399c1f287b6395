"""`jmoe bench`."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jmoe.backends.selection import requested_backends
from jmoe.backends.targets import attached_device, attached_target
from jmoe.checkpoints.checkpoint import Checkpoint
from jmoe.cli import console
from jmoe.cli.shapes import SHAPES, FormatsOption, canonical_formats, shape_config
from jmoe.cli.subjects import CheckpointSubject, RandomSubject, Subject, free_memory
from jmoe.cli.timing import PROBE_TOKENS, Stopwatch, calls_per_batch
from jmoe.layers.experts import ExpertSet

TOKENS = (1, 16, 512)


def bench(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help=f"A checkpoint's folder or hub id, or a shape: {', '.join(SHAPES)}.",
        ),
    ] = "granite",
    quantize: FormatsOption = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(metavar="N ...", min=1, help="Tokens in a call. By default 1, 16 and 512."),
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(metavar="L", help="Of a checkpoint. By default its first MoE layer."),
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="NAME", help="Instead of the best for this device.")
    ] = None,
    as_json: console.JsonFlag = False,
) -> None:
    """Measure one layer's size, error and speed in each format."""
    asked, counts = canonical_formats(quantize or ()), list(dict.fromkeys(tokens or TOKENS))
    requested_backends(backend)  # A bad name fails now, not after a download.
    subject = _subject(model, layer, asked, counts)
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


def _subject(model: str, layer: int | None, formats: list[str], counts: list[int]) -> Subject:
    if model.lower() in SHAPES:
        if layer is not None:
            raise ValueError(f"--layer is for checkpoints, and {model} is a shape")
        config = shape_config(model)
        return RandomSubject(config, formats, _free_for_weights(config.hidden_size, counts))
    if "/" not in model and not os.path.exists(model):
        raise ValueError(
            f"MODEL is {model!r}; it should be a folder, a hub id such as owner/name, or one of "
            f"the shapes {', '.join(SHAPES)}"
        )
    checkpoint = Checkpoint(model)
    free = _free_for_weights(checkpoint.config.hidden_size, counts)
    return CheckpointSubject(model, checkpoint, layer, formats, free)


def _free_for_weights(hidden_size: int, counts: list[int]) -> int:
    """The device's free bytes, less those of the largest batch: in, out, and while it is drawn."""
    tokens = max(counts, key=lambda count: count * calls_per_batch(count))
    needed, free = 20 * tokens * calls_per_batch(tokens) * hidden_size, free_memory()
    if needed > free / 2:
        raise ValueError(
            f"--tokens is {tokens}, which needs about {console.size(needed)}: more than half of "
            f"the device's {console.size(free)} of free memory"
        )
    return free - needed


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
    stopwatch = Stopwatch(layer, routed_bytes + shared_bytes, probe)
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
    "size": ("bytes", console.size),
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
        "\nerror: relative L2 of the output, against the layer before quantizing, in float32."
        "\nms: one call with new routing, inside a jitted loop. GB/s: of the experts it used."
    )
    for note in report["notes"]:
        console.say(f"{note[0].upper()}{note[1:]}.")
