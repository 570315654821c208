"""settings_page.py UCX_INFO PAGE [--write]: checks or writes the table of docs/settings.md."""

import re
import subprocess
import sys
from pathlib import Path

MARK = "<!-- contrib/check tools -- --record writes the rest of this page -->\n"


def escaped(text: str) -> str:
    return re.sub(r"([|*<])", r"\\\1", text)


def table(ucx_info: str) -> str:
    text = subprocess.check_output([ucx_info, "-cf"], env={}, cwd="/", text=True)
    lines = ["", "| Name | Default | Meaning | Allowed |", "|---|---|---|---|"]
    for entry in text.strip().split("\n\n"):
        *comments, assignment = entry.splitlines()
        name, _, default = assignment.partition("=")
        purpose, allowed = "".join(line[1:] for line in comments).strip().split(" Allowed: ")
        cells = [f"`{name}`", f"`{default}`" if default else "", escaped(purpose), escaped(allowed)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main(ucx_info: str, page: Path, write: bool) -> int:
    current = page.read_text()
    wanted = current[: current.index(MARK)] + MARK + table(ucx_info)
    if write:
        page.write_text(wanted)
    elif wanted != current:
        print(f"{page} differs from the code: run contrib/check tools -- --record")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), "--write" in sys.argv[3:]))
