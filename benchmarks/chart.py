"""The scan rates as a bar chart: python -m benchmarks.chart RESULTS.json > CHART.svg"""

from __future__ import annotations

import html
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import OURS

COLOURS = {OURS: "#1f6feb", "cuDF": "#8c959f", "pyarrow": "#d0d7de"}
WIDTH, LEFT, RIGHT, TOP = 760, 150, 130, 76
BAR, GAP = 15, 14


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def _rates(records: list[dict[str, Any]], case: str) -> dict[str, dict[str, float]]:
    rows = [row for row in records if row["case"] == case and row["bytes"] and "error" not in row]
    return {row["workload"]: {who: row["bytes"] / ms / 1e6 for who, ms in row["ms"].items()} for row in rows}


def draw(records: list[dict[str, Any]], machine: dict[str, Any]) -> str:
    rates = _rates(records, "all files")
    if not rates:
        raise ValueError("the results hold no run of the scan suite")
    ceiling = _rates(records, "host ceiling").get("tpch/lineitem", {}).get("fetch", 0)
    scale = (WIDTH - LEFT - RIGHT) / max(ceiling, *(rate for row in rates.values() for rate in row.values()))
    title = f"GB/s of Parquet from the page cache ({machine['gpu'] or 'no GPU'}, {machine['cores']} cores)"
    shapes = [_text(16, 26, title, 'font-size="15" font-weight="bold"')]
    for place, who in enumerate(who for who in COLOURS if any(who in row for row in rates.values())):
        shapes += [_bar(LEFT + 110 * place, 44, BAR, COLOURS[who]), _text(LEFT + 110 * place + 21, 55, who)]
    y, labels = TOP, []
    for workload, row in rates.items():
        labels.append(_text(LEFT - 10, y + BAR - 4, workload, 'text-anchor="end"'))
        for who, rate in row.items():
            ratio = f" ({rate / row['cuDF']:.1f}x cuDF)" if who == OURS and "cuDF" in row else ""
            shapes.append(_bar(LEFT, y, rate * scale, COLOURS[who]))
            labels.append(_text(LEFT + rate * scale + 6, y + BAR - 4, f"{rate:.1f}{ratio}"))
            y += BAR
        y += GAP
    if ceiling:
        x = LEFT + ceiling * scale
        shapes.append(f'<path d="M{x:.0f} {TOP - 12}V{y - GAP}" stroke="#8c959f" stroke-dasharray="4"/>')
        labels.append(_text(x, TOP - 20, f"copy alone: {ceiling:.1f}", 'text-anchor="middle"'))
    frame = f'viewBox="0 0 {WIDTH} {y}" width="{WIDTH}" font-family="sans-serif" font-size="12" fill="#1f2328"'
    background = f'<rect width="{WIDTH}" height="{y}" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, *labels, "</svg>\n"])


if __name__ == "__main__":
    report = json.loads(Path(sys.argv[1]).read_text())
    sys.stdout.write(draw(report["results"], report["machine"]))
