"""Prints a result file as tables: `python -m benchmarks.gpu.report FILE`."""

import collections
import json
import sys
from pathlib import Path

from benchmarks.gpu.driver import Row
from jmoe.cli import console

OURS = ("pallas-", "xla")


def print_report(results: dict[str, list[Row]]) -> None:
    counts = collections.Counter((row["backend"], row["status"]) for row in results["conformance"])
    for (backend, status), count in sorted(counts.items()):
        console.say(f"{backend}: {count} cases {status}")
    for row in results["conformance"]:
        if row["status"] == "failed":
            console.say(f"failed: {row}")
    [ceiling] = results["ceilings"]
    if "failed" in ceiling:
        raise SystemExit(f"the ceilings could not be measured: {ceiling['failed']}")
    copy, dense = ceiling["copy_bytes_per_second"], ceiling["dense_flops_per_second"]
    console.say(f"{ceiling['device']}: copy {copy / 1e9:.0f} GB/s, bf16 {dense / 1e12:.0f} TFLOP/s")

    timed = [row for row in results["layer"] if "seconds" in row]
    best_peer: dict[tuple[str, int], float] = {}
    for row in sorted(timed, key=lambda row: -row["seconds"]):
        if row["format"] == "bf16" and not row["contender"].startswith(OURS):
            best_peer[row["shape"], row["tokens"]] = row["seconds"]

    def line(row: Row) -> list[str]:
        seconds, peer = row["seconds"], best_peer.get((row["shape"], row["tokens"]))
        return [
            *(str(row[key]) for key in ("shape", "tokens", "contender", "format")),
            f"{seconds * 1e6:.1f}",
            f"{row['bytes'] / seconds / copy:.0%}",
            f"{row['flops'] / seconds / dense:.0%}",
            f"{peer / seconds:.2f}" if peer else "",
        ]

    timed.sort(key=lambda row: (row["shape"], row["tokens"], row["seconds"]))
    figures = ["us", "of copy", "of dense", "over bf16 peer"]
    columns = ["shape", "tokens", "contender", "format", *figures]
    console.print_table(columns, [line(row) for row in timed], numeric=["tokens", *figures])
    missing = {
        (
            row["contender"],
            row.get("skipped") or f"{row['shape']}, {row['tokens']}: {row['failed']}",
        )
        for row in results["layer"]
        if "seconds" not in row
    }
    for contender, reason in sorted(missing):
        console.say(f"{contender} did not run: {reason}")


if __name__ == "__main__":
    print_report(json.loads(Path(sys.argv[1]).read_text()))
