"""A static estimate, not a timing: the cycles that the TPU compiler schedules for one tile.

    python benchmarks/tpu_cycles.py [--target v5e v6e v7] [--format fp8 int4 nvfp4] [--rows 16 256]

It needs libtpu and no TPU. Each figure is the longest path through one step of the kernel's grid,
for a 2048 x 512 tile of weights: index arithmetic, starting and awaiting every copy, decoding, the
matmul, and merging the rows that two groups share. No copy is ever waited for, so a chip is slower.
tokamax's gmm_v2 is counted in the same way where it is installed, with bfloat16 activations.
"""

import argparse
import functools
import importlib.util
import itertools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from rich.console import Console
from rich.table import Table

from jmoe.aot import tpu as aot_tpu
from jmoe.backends.targets import parse_target
from jmoe.backends.tpu import encoding_of
from jmoe.formats.spec import Format, parse_format
from pallas_kernels.tpu.chips import CHIPS
from pallas_kernels.tpu.grouped_matmul import Matrices, grouped_matmul, make_schedule
from pallas_kernels.tpu.tiling import Tiles

EXPERTS, M, K, N, COLUMNS = 64, 16384, 2048, 4096, 512
# One core's bandwidth in `pltpu.get_tpu_info`, over the clock rate that its peak FLOP/s implies.
HBM_BYTES_PER_CYCLE = {"v5e": 820 / 1.5, "v5p": 1230 / 1.75, "v6e": 1640 / 1.75, "v7": 3700 / 2.2}
PEER_DTYPES = {"e4m3": "float8_e4m3fn", "e2m1": "float4_e2m1fn", "int4": "int4", "int8": "int8"}

Shape = jax.ShapeDtypeStruct
Program = tuple[Callable[..., jax.Array], *tuple[Any, ...]]


def our_matrices(generation: str, format: Format) -> Matrices:
    encoding = encoding_of(format, K, N)
    words = encoding.word_rows(CHIPS[generation])
    arrays: Any = {name: Shape((EXPERTS, rows, N), jnp.int32) for name, rows in words.items()}
    multipliers: Any = Shape((EXPERTS,), jnp.float32) if format.expert_scale else None
    return Matrices(arrays=arrays, multipliers=multipliers, encoding=encoding)


def ours(generation: str, format: Format, rows: int) -> Program:
    def multiply(x: jax.Array, weights: Matrices, bounds: jax.Array, first: jax.Array) -> jax.Array:
        return grouped_matmul(
            x,
            [weights],
            make_schedule(bounds, first, M),
            combine=lambda product: product,
            out_dtype=jnp.bfloat16,
            tiles=Tiles(rows=(rows,), columns=COLUMNS),
            chip=CHIPS[generation],
        )

    groups = Shape((EXPERTS + 1,), jnp.int32), Shape((), jnp.int32)
    return multiply, Shape((M, K), jnp.bfloat16), our_matrices(generation, format), *groups


def peer(format: Format, rows: int) -> Program:
    from tokamax._src.ops.gmm_v2 import gmm_v2

    multiply = functools.partial(
        gmm_v2.gmm_v2,
        tile_info=gmm_v2.TileSizes(tile_m=rows, tile_k=K, tile_n=COLUMNS, bucket_base=rows),
        maybe_quantize_lhs=False,
        zero_initialize=False,
    )
    return (
        multiply,
        Shape((M, K), jnp.bfloat16),
        Shape((EXPERTS, K, N), jnp.dtype(PEER_DTYPES[format.element])),
        Shape((EXPERTS,), jnp.int32),
        Shape((EXPERTS, format.scale_shape(K, N)[0], 1, N), jnp.float32),
    )


def step_cycles(listing: str) -> int:
    """The longest path through the outermost loop around a matmul, with inner loops taken once."""
    bundles = re.split(r"(?m)^ *(0x[0-9a-f]+|0) +(?:[A-Z]{2})? *:", listing)[1:]
    code = {int(at, 16): text for at, text in zip(bundles[::2], bundles[1::2], strict=True)}
    jumps = {
        at: (int(match[2]), "%p" in match[1])  # Where to, and whether on a condition.
        for at, text in code.items()
        if (match := re.search(r"sbr\.rel([^;]*?)bundleno = (\d+)", text))
    }
    matmul = next(at for at, text in code.items() if "vmatmul" in text)
    loops = [(target, at) for at, (target, _) in jumps.items() if target <= matmul <= at]
    first, last = max(loops, key=lambda loop: loop[1] - loop[0])
    remaining: dict[int, int] = {}
    for at in range(last, first - 1, -1):
        target, conditional = jumps.get(at, (at + 1, False))
        onward = [at + 1] if target <= at else [target, at + 1] if conditional else [target]
        remaining[at] = 1 + max(remaining.get(to, 0) for to in onward)
    return remaining[first]


def count(dumps: Path, generation: str, program: Program) -> int:
    for path in dumps.iterdir():
        path.unlink()
    aot_tpu.compile_for(parse_target(f"tpu-{generation}"), *program)
    # The later listing, `final_bundles`, leaves out stalls, and would beat the chip's peak.
    listings = (path.read_text() for path in dumps.glob("*-packed-bundles-post-ra.txt"))
    return step_cycles(next(listing for listing in listings if "vmatmul" in listing))


def peer_cells(dumps: Path, generation: str, format: Format, rows: int, cycles: int) -> list[str]:
    if importlib.util.find_spec("tokamax") is None:
        return ["not installed", ""]
    if format.element not in PEER_DTYPES or format.zero_points:
        return ["no such format", ""]
    program = peer(format, rows)
    try:
        theirs = count(dumps, generation, program)
    except Exception as error:  # Mosaic's errors have no public type.
        print(f"gmm_v2, {format}, {generation}: {error}".splitlines()[0], file=sys.stderr)
        return ["does not compile", ""]
    return [str(theirs), f"{cycles / theirs:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", choices=CHIPS, default=["v5e", "v6e", "v7"])
    parser.add_argument("--format", nargs="+", default=["fp8", "int4", "nvfp4"])
    parser.add_argument("--rows", nargs="+", type=int, choices=[16, 32, 64, 128, 256])
    parser.set_defaults(rows=[16, 256])
    options = parser.parse_args()
    if reason := aot_tpu.missing_toolchain():
        parser.error(reason)
    table = Table(
        *("target", "format", "rows", "jmoe", "gmm_v2", "ratio", "HBM fetch"),
        title=f"Static estimate, not a timing: scheduled cycles for a {K} x {COLUMNS} tile",
        caption="jmoe does not permute activations, so there is no such cost to add.",
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = (
            f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=.*packed-bundles-post-ra.*"
        )
        formats = map(parse_format, options.format)
        for rows, format, generation in itertools.product(options.rows, formats, options.target):
            cycles = count(Path(folder), generation, ours(generation, format, rows))
            words = sum(a.shape[1] for a in our_matrices(generation, format).arrays.values())
            rate = HBM_BYTES_PER_CYCLE.get(generation)
            table.add_row(
                *map(str, (generation, format, rows, cycles)),
                *peer_cells(Path(folder), generation, format, rows, cycles),
                f"{4 * words * COLUMNS / rate:.0f}" if rate else "",
            )
    Console().print(table)


if __name__ == "__main__":
    main()
