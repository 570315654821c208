"""plot.py RESULTS.json DIRECTORY: draws latency and bandwidth against size."""

import json
import sys
from pathlib import Path
from statistics import median

import matplotlib  # type: ignore[import-not-found,import-untyped,unused-ignore]
from matplotlib.figure import Figure  # type: ignore[import-not-found,import-untyped,unused-ignore]

# Label, group, side, colour, line.
CURVES = [
    ("Laneway", "sweep", "laneway", "#0072b2", "-"),
    ("UCX 1.22", "sweep", "reference", "#d55e00", "-"),
    ("Open MPI 5 on Laneway", "ob1", "laneway", "#0072b2", "--"),
    ("Open MPI 5 on ob1/sm", "ob1", "reference", "#009e73", "--"),
]
TICKS = {1: "1 B", 64: "64 B", 4 << 10: "4 KiB", 256 << 10: "256 KiB", 16 << 20: "16 MiB"}


def parse_size(text: str) -> int:
    return int(text.rstrip("km")) << {"k": 10, "m": 20}.get(text[-1], 0)


def draw(results: Path, kind: str, label: str, target: Path) -> None:
    rows = [row for row in json.loads(results.read_text())["rows"] if not row["error"]]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, group, side, colour, line in CURVES:
        prefix = f"{group}-{kind}-"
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


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "laneway"})
    source, directory = Path(sys.argv[1]), Path(sys.argv[2])
    draw(source, "latency", "One-way latency (µs)", directory / "latency.svg")
    draw(source, "stream", "Bandwidth (GB/s)", directory / "bandwidth.svg")
