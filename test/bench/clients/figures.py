"""The command line and output that the clients' benchmarks share with laneway-bench-mpi."""

import argparse
import re
import sys
from pathlib import Path

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("tests", nargs="+")
    parser.add_argument("--library", type=Path, help="the folder that every libucp must lie in")
    parser.add_argument("--time", type=int, default=1000, metavar="MS")
    return parser.parse_args()


def parse_size(text: str) -> int:
    return int(text.rstrip("km")) * UNITS[text.lstrip("0123456789")]


def require_library(folder: Path | None) -> None:
    maps = Path("/proc/self/maps").read_text()
    loaded = {Path(name) for name in re.findall(r"/.*/libucp[.-].*", maps)}
    if folder and not (loaded and all(folder.resolve() in name.parents for name in loaded)):
        sys.exit(f"loaded {sorted(map(str, loaded))} instead of a libucp in {folder}")


def print_figure(test: str, seconds: float, count: int) -> None:
    print(f"{test} {seconds * 1e9 / count:.3f} ns ({count} operations)")
