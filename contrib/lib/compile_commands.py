"""Writes BUILD/compile_commands.json for clang-tidy, from what make would run.

Usage: compile_commands.py BUILD SOURCE... [-- FLAG...]

A source that make does not compile, such as an MPI test, gets FLAG... and every include folder
that the build uses.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Automake names a source either plainly or behind a test for a generated one.
COMPILE = re.compile(r"(.*) -c -o \S+ (?:`.*`)?(\S+\.(?:c|cc|cpp))\b")


def preprocessor_flags(command: str) -> list[str]:
    words = iter(shlex.split(command))
    flags = []
    for word in words:
        if word in ("-isystem", "-idirafter"):
            flags.append(word + next(words))
        elif word == "-include":
            flags.append("--include=" + next(words))
        elif word.startswith(("-I", "-D", "-U", "-std=", "-isystem", "-m")):
            flags.append(word)
    return flags


def flags_from_make(build: Path) -> dict[Path, list[str]]:
    make = ["make", "--no-print-directory", "-C", str(build)]
    subprocess.run([*make, "Makefile", "config.h"], check=True)
    # Plans every object, but not configure: make runs that even in a dry run.
    make += ["--dry-run", "--always-make", "--keep-going", "--old-file=Makefile"]
    make += ["--old-file=config.h", "V=1", "all-am", "check-programs"]
    plan = subprocess.run(make, check=False, text=True, stdout=subprocess.PIPE).stdout
    flags = {}
    for match in filter(None, map(COMPILE.match, plan.splitlines())):
        folder = ROOT if "`" in match[0] else build
        flags[(folder / match[2]).resolve()] = preprocessor_flags(match[1])
    return flags


def main(arguments: list[str]) -> None:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    build = Path(arguments[0]).resolve()
    known = flags_from_make(build)
    includes = {
        flag for flags in known.values() for flag in flags if flag.startswith(("-I", "-is"))
    }
    fallback = ["-D_GNU_SOURCE", f"-I{ROOT}/src", *sorted(includes), *arguments[split + 1 :]]

    entries = []
    for source in (Path(name).resolve() for name in arguments[1:split]):
        compiler, standard = ("cc", "gnu11") if source.suffix == ".c" else ("c++", "gnu++17")
        flags = known.get(source, [f"-std={standard}", *fallback])
        command = [compiler, *flags, "-c", str(source)]
        entries.append({"directory": str(build), "file": str(source), "arguments": command})
    (build / "compile_commands.json").write_text(json.dumps(entries, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
