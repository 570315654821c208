"""Counts of an eager send and receive under callgrind, for contrib/suites/cost."""

import json
import platform
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from . import launch

PAGE = launch.ROOT / "docs/performance.md"
SKIP_STATUS = 77
ALLOCATORS = re.compile(r"(malloc|calloc|realloc|memalign|aligned_alloc|mmap|sbrk)")
# Outside valgrind, the clock is read with no system call.
HARMLESS = re.compile(r"_*(mem(cpy|move|set|cmp)|clock_gettime)")
# The benchmark's functions that make up each side.
SIDES = {"Send": "counted_send", "Receive": "counted_receive"}
TOOLCHAIN = re.compile(r"^Counted with (.*)\.$", re.MULTILINE)


def run_callgrind(folder: Path, library: str, pattern: str) -> tuple[list[str], int]:
    """Returns the profile of each process, and the number of messages."""
    output = folder / "callgrind"
    command = ["valgrind", "--quiet", "--tool=callgrind", "--trace-children=yes"]
    command += ["--collect-bus=yes", "--collect-atstart=no"]
    command += [f"--toggle-collect={pattern}", f"--callgrind-out-file={output}.%p"]
    command += ["--compress-strings=no", str(launch.binary("ucp")), "eager-cost"]
    settings = [f"LD_LIBRARY_PATH={library}", "UCX_MEM_BISTRO_GRACE_DURATION=1us"]
    text = subprocess.check_output(["env", *settings, *command, "--library", library], text=True)
    profiles = []
    for path in folder.glob("callgrind.*"):
        profiles.append(path.read_text(errors="replace"))
        path.unlink()
    return profiles, round(float(text.split("eager-cost ")[1].split()[0]))


def add_up(profile: str) -> Counter[str]:
    events = re.findall(r"^events: (.*)", profile, re.MULTILINE)[0].split()
    totals = re.findall(r"^totals: (.*)", profile, re.MULTILINE)[0].split()
    counts = Counter(dict(zip(events, map(int, totals), strict=False)))
    library = function = ""
    # The line after a call gives the cost of the function that was called.
    for line in re.sub(r"(?m)^calls=.*\n.*", "", profile).splitlines():
        if line.startswith("ob="):
            library = line
        elif line.startswith("fn="):
            function = line.removeprefix("fn=")
        # Functions that ran outside the count are listed too, with no cost after the position.
        elif re.match(r"[-+*\d]+ [1-9]", line) and "/libc.so" in library:
            if not HARMLESS.match(function):
                counts[f"libc {function}"] += 1
    return counts


def count(folder: Path, name: str, library: str) -> None:
    profiles, messages = run_callgrind(folder, library, "counted_*")
    result = {}
    for side, function in SIDES.items():
        (profile,) = (text for text in profiles if f"fn={function}" in text)
        result[side] = {event: total / messages for event, total in add_up(profile).items()}
    if name == "laneway":
        profiles, _ = run_callgrind(folder, library, "ucp_worker_create")
        result["control"] = dict(sum(map(add_up, profiles), Counter()))
    (folder / f"{name}.json").write_text(json.dumps(result))


def load(folder: Path, name: str) -> dict[str, dict[str, float]]:
    return dict(json.loads((folder / f"{name}.json").read_text()))


def toolchain() -> str:
    version = subprocess.check_output(["gcc", "-dumpversion"], text=True).strip()
    return f"gcc {version.split('.')[0]} on {platform.machine()}"


def record(folder: Path) -> None:
    ours, theirs, text = load(folder, "laneway"), load(folder, "ucx"), PAGE.read_text()
    for side in SIDES:
        cells = [f"{counts[side]['Ir']:.0f}" for counts in (ours, theirs)]
        cells += [f"{counts[side].get('Ge', 0):.2g}" for counts in (ours, theirs)]
        text = re.sub(rf"(?m)^\| {side} \|.*$", f"| {side} | {' | '.join(cells)} |", text)
    PAGE.write_text(TOOLCHAIN.sub(f"Counted with {toolchain()}.", text))


def check_instructions(folder: Path) -> int:
    ours, theirs, text = load(folder, "laneway"), load(folder, "ucx"), PAGE.read_text()
    status = 0
    for side in SIDES:
        recorded = int(re.findall(rf"(?m)^\| {side} \| (\d+)", text)[0])
        print(f"{side}: {ours[side]['Ir']:.0f}; recorded {recorded}; UCX {theirs[side]['Ir']:.0f}")
        status |= ours[side]["Ir"] >= 1.1 * recorded
    if (recorded_with := TOOLCHAIN.findall(text)[0]) != toolchain():
        print(f"the record is for {recorded_with}, and this is {toolchain()}")
        return SKIP_STATUS
    if status:
        print("If the growth is meant, run contrib/check cost -- --record")
    return status


def forbidden_events(counts: dict[str, float]) -> list[str]:
    """Callgrind counts system calls also while it is not collecting, so libc stands for them."""
    calls = [event for event in counts if event.startswith("libc ")]
    found = {
        "allocation": any(ALLOCATORS.search(call) for call in calls),
        "system call": any(not ALLOCATORS.search(call) for call in calls),
        "atomic": counts.get("Ge", 0) > 0,
    }
    return [name for name, is_found in found.items() if is_found]


def main(folder: Path, action: str, *arguments: str) -> int:
    if action == "count":
        count(folder, *arguments)
    elif action == "record":
        record(folder)
    elif action == "instructions":
        return check_instructions(folder)
    elif action == "forbidden":
        counts = load(folder, "laneway")
        print(counts)
        return any(counts[side]["Ir"] < 10 or forbidden_events(counts[side]) for side in SIDES)
    else:
        # Creating a worker does all three.
        found = forbidden_events(load(folder, "laneway")["control"])
        print(found)
        return len(found) != 3
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]))
