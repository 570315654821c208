"""Calls every load-only function, which must print its name and fail, and finds it in the docs.

Usage: call_load_only.py SOURCE_DIR LIBRARY_DIR
"""

import ctypes
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

UCS_ERR_UNSUPPORTED = -22
FAILURES: dict[str, tuple[Any, object]] = {
    "STATUS": (ctypes.c_int8, UCS_ERR_UNSUPPORTED),
    "ZERO": (ctypes.c_int, 0),
    "NULL": (ctypes.c_void_p, None),
    "VOID": (None, None),
}


def call(library: Path, name: str, result_type: Any) -> tuple[object, str]:
    """The function's result, and what it wrote to stderr."""
    function = ctypes.CDLL(str(library))[name]
    function.restype = result_type
    with tempfile.TemporaryFile("w+") as output:
        stderr = os.dup(2)
        os.dup2(output.fileno(), 2)
        result = function()
        os.dup2(stderr, 2)
        os.close(stderr)
        output.seek(0)
        return result, output.read()


def main() -> None:
    source, libraries = map(Path, sys.argv[1:])
    listing = (source / "src/compat/load_only.c").read_text()
    entries = re.findall(r"^LOAD_ONLY_(\w+)\((\w+)\)", listing, re.MULTILINE)
    # The docs name a family by its stem, as in `uct_md_*`.
    documented = re.findall(r"`(uc[st]_[\w*]+)`", (source / "docs/compatibility.md").read_text())
    problems = [] if entries else ["the list is empty"]
    for kind, name in entries:
        result_type, expected = FAILURES[kind]
        result, message = call(libraries / f"lib{name[:3]}.so.0", name, result_type)
        if result != expected or f" {name} is not supported" not in message:
            problems.append(f"{name} returned {result!r} and printed {message!r}")
        if not any(re.fullmatch(pattern.replace("*", ".*"), name) for pattern in documented):
            problems.append(f"{name} is missing from docs/compatibility.md")
    print(f"{len(entries)} functions")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
