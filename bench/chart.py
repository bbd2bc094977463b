"""Draws the worst row of each case in a bench.json against its target, as SVG on standard output.

Usage: python3 bench/chart.py OUT_DIR/bench.json > docs/performance.svg
"""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

LEFT, ROW, TOP = 170, 20, 44
TARGET_WIDTH = 260  # Of a bar that just meets its target.
LONGEST = 1.5  # In targets; longer bars are cut here.


def share_of_target(row: dict[str, Any]) -> float:
    """1 for a row that just meets its target."""
    return float((row["ratio"] or 0) / row["target"])


def draw(report: dict[str, Any]) -> str:
    """The whole picture."""
    worst: dict[str, dict[str, Any]] = {}
    for row in report["cases"]:
        worst[row["case"]] = min(worst.get(row["case"], row), row, key=share_of_target)
    bottom = TOP + ROW * len(worst)
    mark = LEFT + TARGET_WIDTH
    title = f"Ratio to the baseline, as a share of the target ({report['gpu']})"
    parts = [f'<text x="8" y="18" font-weight="bold">{escape(title)}</text>']
    for index, (case, row) in enumerate(worst.items()):
        y = TOP + ROW * index
        share = share_of_target(row)
        width = round(TARGET_WIDTH * min(share, LONGEST))
        colour = "#3b7ea1" if share >= 1 else "#d9822b"
        figures = f"{row['ratio'] or 0:.2f} (target {row['target']:.3g})"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(case)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width}" height="15" fill="{colour}"/>',
            f'<text x="{LEFT + TARGET_WIDTH * LONGEST + 8:.0f}" y="{y + 12}">{figures}</text>',
        ]
    parts += [
        f'<path d="M{mark} {TOP - 4}V{bottom}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{mark}" y="{TOP - 8}" text-anchor="middle">target</text>',
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{bottom + 8}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
