"""plot.py RESULTS.json DIRECTORY: draws the grid of ratios, and latency and bandwidth."""

import json
import sys
from math import log2
from pathlib import Path
from statistics import median

import matplotlib  # type: ignore[import-not-found,import-untyped,unused-ignore]
from matplotlib.figure import Figure  # type: ignore[import-not-found,import-untyped,unused-ignore]

# Label, start of the rows' names, side, colour, line.
CURVES = [
    ("Laneway", "grid-{}-unchanged-", "laneway", "#0072b2", "-"),
    ("UCX 1.22", "grid-{}-unchanged-", "reference", "#d55e00", "-"),
    ("Open MPI 5 on Laneway", "ob1-{}-", "laneway", "#0072b2", "--"),
    ("Open MPI 5 on ob1/sm", "ob1-{}-", "reference", "#009e73", "--"),
]
PATTERNS = {"latency": "Ping-pong", "stream": "Stream", "both": "Both ways"}
TICKS = {1: "1 B", 64: "64 B", 4 << 10: "4 KiB", 256 << 10: "256 KiB", 16 << 20: "16 MiB"}


def parse_size(text: str) -> int:
    return int(text.rstrip("km")) << {"k": 10, "m": 20}.get(text[-1], 0)


def draw(results: Path, kind: str, label: str, target: Path) -> None:
    rows = [row for row in json.loads(results.read_text())["rows"] if not row["error"]]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, start, side, colour, line in CURVES:
        prefix = start.format(kind)
        times = {
            parse_size(row["name"].removeprefix(prefix)): median(row[side])
            for row in rows
            if row["name"].startswith(prefix)
        }
        values = [ns / 1000 if kind == "latency" else size / ns for size, ns in times.items()]
        if times:
            axes.plot(list(times), values, line, color=colour, label=name, marker=".")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log" if kind == "latency" else "linear")
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.set(xlabel="Message size", ylabel=label)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(target, metadata={"Date": None})


def draw_grid(results: Path, target: Path) -> None:
    cells = {
        tuple(row["name"].split("-")[1:]): row["ratio"]
        for row in json.loads(results.read_text())["rows"]
        if row["name"].startswith("grid-") and row["verdict"] in ("met", "short")
    }
    lines = [(pattern, content) for pattern in PATTERNS for content in ("unchanged", "fresh")]
    sizes = sorted({size for _, _, size in cells}, key=parse_size)
    figure = Figure(figsize=(11, 2.9), layout="constrained")
    axes = figure.subplots()
    ratios = [[cells.get((*line, size)) for size in sizes] for line in lines]
    shades = [[log2(ratio or 1) for ratio in line] for line in ratios]
    axes.pcolormesh(shades, cmap="RdBu", vmin=-2.5, vmax=2.5, edgecolors="white")
    for y, line in enumerate(ratios):
        for x, ratio in enumerate(line):
            colour = "white" if abs(shades[y][x]) > 1.5 else "black"
            text = f"{ratio:.2f}" if ratio else ""
            axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", size=8, color=colour)
    axes.set_xticks([x + 0.5 for x in range(len(sizes))], [s.upper() for s in sizes], size=8)
    labels = [f"{PATTERNS[pattern]}, {content}" for pattern, content in lines]
    axes.set_yticks([y + 0.5 for y in range(len(lines))], labels)
    axes.invert_yaxis()
    axes.set(xlabel="Message size in bytes", title="Times as fast as UCX 1.22")
    figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "laneway"})
    source, directory = Path(sys.argv[1]), Path(sys.argv[2])
    draw_grid(source, directory / "grid.svg")
    draw(source, "latency", "One-way latency (µs)", directory / "latency.svg")
    draw(source, "stream", "Bandwidth (GB/s)", directory / "bandwidth.svg")
