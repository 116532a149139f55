"""Turns the results of `workloads/run.py --json` into the table and chart of the manual.

Run it on the machine that gave them: it measures the limits that they are compared with.
"""

import argparse
import json
from html import escape
from pathlib import Path

import limits

from pypto.ir.types import Type

ROW, LEFT, WIDTH, LONGEST = 20, 170, 440, 4


def limit(row: dict) -> float:
    if row["unit"] == "GB/s":
        return limits.bandwidth(round(row["rate"] * row["ours_ms"] * 1e6))
    types = {"fp32": Type.F32, "int8": Type.I8}
    return limits.arithmetic(types.get(row["name"].rpartition("_")[2], Type.BF16))


def table(rows: list[dict]) -> str:
    lines = [
        "| Workload | Class | Compile, s | Ours, ms | PyTorch, ms | Ratio | Rate | Of the limit |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        rate = (
            f"{row['rate']:.0f} {row['unit']} | {row['rate'] / limit(row):.0%}"
            if row["kind"] != "launch"
            else " | "
        )
        lines.append(
            "| `{name}` | {kind} | {cold_s:.2f} | {ours_ms:.3g} | {best_ms:.3g} "
            "| {over_best:.2f} | ".format(**row)
            + f"{rate} |"
        )
    return "\n".join(lines)


def chart(rows: list[dict]) -> str:
    """Bars end at `LONGEST`; their labels give the whole figure."""
    height, parts = ROW * (len(rows) + 3), []
    for number, row in enumerate(sorted(rows, key=lambda row: -row["over_best"])):
        y, width = ROW * (number + 2), WIDTH * min(row["over_best"], LONGEST) / LONGEST
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(row["name"])}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="15" fill="#3b7dd8"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{y + 12}">{row["over_best"]:.2f}</text>',
        ]
    even = LEFT + WIDTH // LONGEST
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 60}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="22" font-weight="bold">Speed over the best PyTorch</text>',
        *parts,
        f'<path d="M{even} {2 * ROW - 6}V{height - ROW}" stroke="black" stroke-dasharray="3"/>',
        "</svg>\n",
    ])  # fmt: skip


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--chart", type=Path, help="write an SVG file here")
    args = parser.parse_args()
    rows = [row for path in args.results for row in json.loads(path.read_text())["workloads"]]
    print(table(rows))
    if args.chart:
        args.chart.write_text(chart(rows))
