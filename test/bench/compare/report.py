"""Turns paired figures into text, Markdown and JSON."""

import json
import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median, quantiles

from .launch import CompareError
from .rows import GROUPS, MIB, Row

BEGIN, END = "<!-- contrib/compare writes from here -->", "<!-- to here -->"


@dataclass
class Result:
    """Figures at the same index were taken one after the other."""

    row: Row
    subject: list[float] = field(default_factory=list)
    reference: list[float] = field(default_factory=list)
    error: str = ""
    disturbed: bool = False

    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.subject, self.reference, strict=False)]

    def verdict(self) -> str:
        if self.error:
            return "failed"
        if self.disturbed:
            return "busy"
        if self.row.target is None:
            return ""
        if self.row.reference is None:
            return "met" if median(self.subject) <= self.row.target else "short"
        return "met" if median(self.ratios()) >= self.row.target else "short"

    def cells(self) -> list[str]:
        """Laneway's figure, the reference's, the ratio, its quartiles, the target, the verdict."""
        row, ratios = self.row, self.ratios()
        if self.error:
            return ["", "", "", "", "", "failed"]
        ours = figure(row, median(self.subject))
        if row.reference is None:
            most = "" if row.target is None else f"≤ {figure(row, row.target)}"
            return [ours, "", "", "", most, self.verdict()]
        low, _, high = quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
        theirs, ratio = figure(row, median(self.reference)), digits(median(ratios))
        spread = f"{digits(low)}-{digits(high)}"
        return [ours, theirs, ratio, spread, f"{row.target:g}", self.verdict()]


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def figure(row: Row, value: float) -> str:
    if row.unit == "bytes":
        return f"{digits(value / MIB)} MiB"
    if row.unit == "packets":
        return f"{value:.2f}"
    if row.unit == "rate":
        return f"{digits(1000 / value)} M/s"
    if row.unit == "bandwidth":
        speed = row.size / value
        return f"{digits(speed)} GB/s" if speed >= 1 else f"{digits(speed * 1000)} MB/s"
    for unit, scale in ("ms", 1e6), ("µs", 1e3):
        if value >= scale:
            return f"{digits(value / scale)} {unit}"
    return f"{digits(value)} ns"


def text_line(name: str, cells: list[str]) -> str:
    widths = (11, 12, 7, 14, 10, 6)
    return f"{name:28}" + "".join(f" {c:>{w}}" for c, w in zip(cells, widths, strict=True)).rstrip()


def headings(reference: str) -> list[str]:
    if not reference:
        return ["Figure", "", "", "", "Target", ""]
    return ["Laneway", reference, "Ratio", "Quartiles", "Target", ""]


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.MULTILINE))
    cpu = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        cpu += f" (family {facts['cpu family']}, model {facts.get('model')})"
    guest = " in a virtual machine" if " hypervisor" in cpuinfo else ""
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{cpu}, {os.cpu_count()} CPUs{guest}, Linux {kernel}, {' '.join(platform.libc_ver())}"


def write_json(path: Path, results: list[Result], origin: str) -> None:
    rows = [
        {
            "name": result.row.name,
            "title": result.row.title,
            "unit": result.row.unit if result.row.unit in ("bytes", "packets") else "ns",
            "laneway": result.subject,
            "reference": result.reference,
            "ratio": median(result.ratios()) if result.ratios() and not result.error else None,
            "target": result.row.target,
            "verdict": result.verdict(),
            "error": result.error,
        }
        for result in results
    ]
    path.write_text(json.dumps({"origin": origin, "rows": rows}, indent=1) + "\n")


def markdown(results: list[Result], origin: str) -> str:
    by_name = {result.row.name: result for result in results}
    lines = [origin]
    for group in GROUPS:
        members = [by_name[row.name] for row in group.rows if row.name in by_name]
        if not members:
            continue
        table = [["Work", *headings(group.reference)[:-1], "Verdict"]]
        table += [[result.row.title, *result.cells()] for result in members]
        used = [i for i in range(len(table[0])) if any(cells[i] for cells in table[1:])]
        table.insert(1, ["---"] + ["--:"] * 6)
        body = ["| " + " | ".join(cells[i] for i in used) + " |" for cells in table]
        count = max(len(result.subject) for result in members)
        note = f"`contrib/compare {group.name}`, median of {count}."
        if group.sweep:
            met = sum(result.verdict() == "met" for result in members)
            summary = f"<details><summary>{met} of {len(members)} rows meet the target</summary>"
            body = [summary, "", *body, "", "</details>"]
        lines += ["", f"### {group.title}", "", note, "", *body]
    return "\n".join(lines)


def split_page(page: Path) -> tuple[str, str]:
    """Returns what stands before and after the generated part."""
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise CompareError(f"{page} needs the lines {BEGIN} and {END}")
    return f"{before}{BEGIN}\n", f"\n{END}{after}"
