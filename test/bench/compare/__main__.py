"""Runs one benchmark on Laneway and on UCX 1.22 in turn, and prints the median ratios."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import median

from . import launch, report
from .launch import CompareError, Launcher
from .report import Result
from .rows import GROUPS, TABLE, Group, Row, Run

EXAMPLES = """examples:
  contrib/compare                          the main table
  contrib/compare latency-8 'put-*' tcp    rows and groups, by name or pattern
  contrib/compare --lib build/.libs --pairs 5 rate-8
  contrib/compare --commands stream-1m     the command lines, to run under perf
  contrib/compare --docs                   everything, summed up in docs/performance.md
"""
PAIRS, SWEEP_PAIRS = 25, 7
# Other work on the two cores hurts UCX, which never yields, far more than Laneway.
BUSY_SHARE = 0.1


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0")
    return int(text)


def cpu_pair(text: str) -> tuple[int, int]:
    first, _, second = text.partition(",")
    if not (first.isdecimal() and second.isdecimal()):
        raise argparse.ArgumentTypeError(f"'{text}' is not two core numbers, as in 0,1")
    return int(first), int(second)


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    return name, value


def library_directory(text: str) -> Path:
    if not (Path(text) / "libucp.so.0").exists():
        raise argparse.ArgumentTypeError(f"{text} holds no libucp.so.0")
    return Path(text).resolve()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="contrib/compare",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a row, a group, a pattern, 'table' or 'all'")
    add("--list", action="store_true", help="list the groups and rows")
    add("--commands", action="store_true", help="print the command lines, and run nothing")
    add("--pairs", type=positive, help=f"pairs of runs ({PAIRS}, or {SWEEP_PAIRS} in a sweep)")
    add("--time", type=positive, default=20, metavar="MS", help="length of a timed batch (20)")
    add("--cpus", type=cpu_pair, metavar="A,B", help="cores for the ranks (the first two)")
    add("--lib", type=library_directory, metavar="DIR", help="use this Laneway, and build none")
    add("--against", type=library_directory, metavar="DIR", help="use these libraries for UCX's")
    add("--set", type=setting, action="append", metavar="NAME=VALUE", help="a setting for Laneway")
    add("--keep-load-wait", action="store_true", help="let UCX wait as it loads, in every row")
    add("--json", type=Path, metavar="FILE", help="where every figure goes (build/compare)")
    add("--resume", action="store_true", help="keep the rows that FILE has, and run only others")
    add("--docs", action="store_true", help="write docs/performance.md and its plots")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if options.docs and (options.set or options.against):
        parser.error("--docs reports default settings against UCX: drop --set and --against")
    return options


def select(names: list[str]) -> list[Group]:
    chosen: set[str] = set()
    for name in names:
        rows = [
            row.name
            for group in GROUPS
            for row in group.rows
            if name == group.name
            or (name == "all" and not group.rdma and not group.client_pairs)
            or (name == "all" and group.name in report.SHOWN)
            or (name == "table" and group in TABLE)
            or fnmatchcase(row.name, name)
        ]
        if not rows:
            raise CompareError(f"no row or group is named '{name}': --list shows them")
        chosen.update(rows)
    groups = [replace(g, rows=[row for row in g.rows if row.name in chosen]) for g in GROUPS]
    return [group for group in groups if group.rows]


def launches(group: Group) -> list[list[Row]]:
    """Clients are slow to start, so the rows of one client and transport share a launch."""
    batches: dict[str, list[Row]] = {}
    for row in group.rows:
        run = row.subject
        key = row.name if run.program == "ucp" else f"{run.program} {run.tcp}"
        batches.setdefault(key, []).append(row)
    return list(batches.values())


def merged(runs: list[Run]) -> Run:
    return replace(runs[0], arguments=" ".join(run.arguments for run in runs))


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def measure(launcher: Launcher, rows: list[Row], pairs: int, progress: str) -> list[Result]:
    results = [Result(row) for row in rows]
    sides = [(merged([row.subject for row in rows]), [result.subject for result in results])]
    if references := [row.reference for row in rows if row.reference]:
        sides.append((merged(references), [result.reference for result in results]))
    # Only rows with a launch of their own have rivals.
    rivals: list[list[float]] = [[] for _ in rows[0].rivals]
    sides += [(run, [figures]) for run, figures in zip(rows[0].rivals, rivals, strict=True)]
    start, foreign = time.monotonic(), launcher.foreign_seconds()
    try:
        for pair in range(pairs):
            show_progress(f"{progress} {rows[0].name}: {pair + 1} of {pairs}")
            for run, series in sides:
                for figures, figure in zip(series, launcher.measure(run), strict=True):
                    figures.append(figure)
            # Neither side always goes first.
            sides.reverse()
        results[0].reference = min([results[0].reference, *rivals], key=lambda x: median(x or [0]))
    except CompareError as error:
        for result in results:
            result.error = str(error)
    # The kernel counts in hundredths of a second, which the constant allows for.
    tolerated = BUSY_SHARE * 2 * (time.monotonic() - start) + 0.04
    disturbed = launcher.foreign_seconds() - foreign > tolerated
    for result in results:
        result.disturbed = disturbed and result.row.unit not in ("bytes", "packets")
    show_progress("")
    return results


def run_groups(
    launcher: Launcher, groups: list[Group], options: argparse.Namespace, json: Path, origin: str
) -> list[Result]:
    """Returns the results of those groups, and with --resume all others that the file has."""
    known = report.read_json(json, origin) if options.resume and json.exists() else {}
    total, done = sum(len(group.rows) for group in groups), 0
    for group in groups:
        print(f"\n{group.title}\n" + report.text_line("", report.headings(group.reference)))
        for rows in launches(group):
            count = options.pairs or group.client_pairs or (SWEEP_PAIRS if group.sweep else PAIRS)
            count = 1 if rows[0].unit == "bytes" else count
            if any(row.name not in known for row in rows):
                batch = measure(launcher, rows, count, f"[{done + 1}/{total}]")
                known |= {result.row.name: result for result in batch}
                report.write_json(json, list(known.values()), origin)
            for row in rows:
                print(report.text_line(row.name, known[row.name].cells()), flush=True)
            if known[rows[0].name].error:
                print(known[rows[0].name].error, file=sys.stderr)
            done += len(rows)
        if group.name in report.SUMMED_UP:
            print(report.summary([known[row.name] for row in group.rows]))
    return [known[row.name] for group in GROUPS for row in group.rows if row.name in known]


def python_with_matplotlib() -> str:
    for python in sys.executable, "/usr/bin/python3":
        check = [python, "-c", "import matplotlib"]
        if Path(python).exists() and subprocess.call(check, stderr=subprocess.DEVNULL) == 0:
            return python
    raise CompareError("the plots need matplotlib: install python3-matplotlib")


def write_docs(results: list[Result], json: Path, origin: str) -> None:
    page = launch.ROOT / "docs/performance.md"
    before, after = report.split_page(page)
    has_plots = any(result.row.name.startswith("grid-") for result in results)
    if has_plots:
        plot = Path(__file__).with_name("plot.py")
        subprocess.run([python_with_matplotlib(), plot, json, page.parent], check=True)
    page.write_text(before + report.markdown(results, origin, has_plots) + after)
    print(f"Wrote {page}")


def print_commands(launcher: Launcher, groups: list[Group]) -> None:
    for group in groups:
        for row in group.rows:
            print(f"# {row.name}")
            for run in filter(None, (row.subject, row.reference)):
                print(shlex.join(launcher.command(run)))


def default_cpus() -> tuple[int, int]:
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise CompareError("the benchmark needs two cores, and this process may use only one")
    return allowed[0], allowed[1]


def compare(options: argparse.Namespace) -> int:
    groups = select(options.names or ["*" if options.list else "all" if options.docs else "table"])
    if options.list:
        for group in groups:
            print(f"{group.name}: {group.title}" + (" (in the table)" if group in TABLE else ""))
            print("".join(f"  {row.name:28}{row.title}\n" for row in group.rows), end="")
        return 0
    if options.docs and any(group.rdma for group in groups):
        raise CompareError("docs/performance.md holds no figures of RDMA: drop --docs")
    if not options.isolated:
        runs = [run for g in groups for row in g.rows for run in (row.subject, row.reference)]
        for program in sorted({run.program for run in runs if run}):
            launch.build_program(program)
        if options.docs:
            report.split_page(launch.ROOT / "docs/performance.md")
            launch.shell("need_packages python3-matplotlib")
            python_with_matplotlib()
    launcher = Launcher(
        laneway=options.lib or launch.build_laneway(),
        reference=options.against or launch.STOCK_UCX / "lib",
        cpus=options.cpus or default_cpus(),
        time_ms=options.time,
        keep_load_wait=options.keep_load_wait,
        laneway_settings=dict(options.set or []),
    )
    if options.commands:
        print_commands(launcher, groups)
        return 0
    # RDMA devices belong to the machine's own network namespace.
    if not options.isolated and not all(group.rdma for group in groups):
        if any(group.rdma for group in groups):
            raise CompareError("run the groups verbs and packets apart from the others")
        isolate = str(launch.ROOT / "contrib/lib/isolate")
        again = [sys.executable, sys.argv[0], "--isolated", f"--lib={launcher.laneway}"]
        os.execv(isolate, [isolate, "86400", *again, *sys.argv[1:]])

    start = time.monotonic()
    origin = f"Measured on {report.describe_machine()}, with timed batches of {options.time} ms."
    print(f"Laneway: {launcher.laneway}\nUCX: {launcher.reference}\n{origin}")
    json = options.json or launch.OUTPUT / "results.json"
    results = run_groups(launcher, groups, options, json, origin)
    verdicts = [result.verdict() for result in results]
    counts = ", ".join(
        f"{verdicts.count(word)} {word}" for word in ("met", "short", "busy", "failed")
    )
    print(f"\n{counts}, in {time.monotonic() - start:.0f} s. Every figure is in {json}")
    if "busy" in verdicts:
        print("Other work ran on the cores during the rows marked busy. Their figures are void.")
    if options.docs:
        write_docs(results, json, origin)
    return 1 if "failed" in verdicts else 0


def main() -> int:
    try:
        return compare(parse_arguments())
    except (CompareError, OSError) as error:
        print(f"contrib/compare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
