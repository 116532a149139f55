"""Turns the results of `benchmarks.run --json` into the table and chart of the manual.

Run it on the machine that gave them: it measures the limits that they are compared with.
"""

import argparse
import json
from html import escape
from pathlib import Path

from benchmarks import limits
from benchmarks.harness import machine
from benchmarks.harness.table import Table

ROW, LEFT, WIDTH, LONGEST = 20, 170, 440, 4


def print_table(rows: list[dict]) -> None:
    times = {"Compile, s": ".2f", "Ours, ms": ".3g", "PyTorch, ms": ".3g", "Ratio": ".2f"}
    table = Table({"Workload": 22, "Class": 9, **times, "Rate": "s", "Of the limit": ".0%"})
    for row in rows:
        rates = ["", ""]
        if row["kind"] != "launch":
            moved = round(row["rate"] * row["ours_ms"] * 1e6) if row["unit"] == "GB/s" else None
            share = row["rate"] / limits.of_workload(row["dtype"], moved)
            rates = [f"{row['rate']:.0f} {row['unit']}", share]
        figures = (row[key] for key in ("kind", "cold_s", "ours_ms", "best_ms", "over_best"))
        table.row(f"`{row['name']}`", *figures, *rates)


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
    machine.prepare()
    print_table(rows)
    if args.chart:
        args.chart.write_text(chart(rows))
