"""Proves that the dependencies within source folders point one way. Run from the checkout's root.

Each line of standard input is a rule:

    FOLDER [--files]: low < middle < side by_side < top

A subfolder may use only itself and those of a lower level, and every subfolder must be listed.
Files that lie directly in FOLDER are lower than all. With --files, there must also be no circle
among the modules, where a module is a .c file together with the header of the same name.

A file uses another if it includes it or calls a function that it defines. Calls count because a
header that declares the functions of several files would otherwise hide a circle. The inline
functions of public headers, in a folder named api, run in the application and are left out.
"""

import os
import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)
# clang-format starts a definition in the first column, and gives its brace a line.
DEFINITION = re.compile(r"^(?!static\b)\w[^;{}()]*?\b(\w+)\([^;{}]*\)\n\{", re.MULTILINE)
BODY = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)
COMMENT_OR_STRING = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?:'(?:\\.|[^'\\])')""", re.DOTALL)


def find_uses(folder: Path) -> dict[tuple[Path, Path], str]:
    """For each pair of a file and one that it uses, says how."""
    texts = {path: path.read_text() for path in sorted(folder.rglob("*.[ch]"))}
    code = {path: COMMENT_OR_STRING.sub("", text) for path, text in texts.items()}
    homes = {name: path for path in code for name in DEFINITION.findall(code[path])}
    uses = {}
    for path, text in texts.items():
        bodies = "" if "api" in path.parts else "".join(BODY.findall(code[path]))
        for name in re.findall(r"(?<![.>])\b\w+", bodies):
            if name in homes and name != "main":
                uses[path, homes[name]] = f"calls {name} in"
        for bracket, name in INCLUDE.findall(text):
            for base in [path.parent, Path("src")] if bracket == '"' else [Path("src")]:
                if (target := Path(os.path.normpath(base / name))) in texts:
                    uses[path, target] = "includes"
                    break
    return uses


def check_rule(rule: str) -> list[str]:
    head, order = rule.split(":")
    name, *flags = head.split()
    folder = Path(name)
    levels = {"": -1} | {
        part: level for level, parts in enumerate(order.split("<")) for part in parts.split()
    }

    def part_of(path: Path) -> str:
        return "" if path.parent == folder else path.relative_to(folder).parts[0]

    found = {part_of(path) for path in folder.rglob("*.[ch]")} | {""}
    if found != levels.keys():
        return [f"{folder} and its rule differ in: {' '.join(sorted(found ^ levels.keys()))}"]

    faults = []
    modules: TopologicalSorter[str] = TopologicalSorter()
    for (user, used), how in find_uses(folder).items():
        if part_of(user) != part_of(used) and levels[part_of(user)] <= levels[part_of(used)]:
            faults.append(f"{user} {how} {used}, which is not in a lower layer")
        if "--files" in flags and user.with_suffix("") != used.with_suffix(""):
            modules.add(str(used.with_suffix("")), str(user.with_suffix("")))
    try:
        modules.prepare()
    except CycleError as error:
        faults.append(f"a circle, in which each uses the next: {', '.join(error.args[1])}")
    return faults


if __name__ == "__main__":
    all_faults = [fault for line in sys.stdin if line.strip() for fault in check_rule(line)]
    sys.exit("\n".join(all_faults) or None)
