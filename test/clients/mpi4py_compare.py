"""Runs mpi4py's tests on Laneway, and fails if one fails there that passes on stock UCX.

Stock UCX runs only the tests that failed, because it spins when ranks outnumber cores.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Ranks that share a core and spin on a window's lock take tens of seconds, on stock UCX too.
SECONDS_PER_TEST = 120
SECONDS_PER_JOB = 600
MOST_RESTARTS = 10
# From best to worst. A test's verdict is its worst on any rank.
VERDICTS = ["skipped", "passed", "failed", "started"]


def read_verdicts(folder: Path) -> dict[str, str]:
    """Returns each test's verdict, up to the first test that some rank did not finish."""
    ranks = [
        {test: verdict for verdict, test in map(str.split, path.read_text().splitlines())}
        for path in folder.glob("rank.*")
    ]
    verdicts = {}
    for test in max(ranks, key=len, default={}):
        verdicts[test] = max((rank.get(test, "started") for rank in ranks), key=VERDICTS.index)
        if verdicts[test] == "started":
            break
    return verdicts


def run(options: argparse.Namespace, stock: bool, select: str) -> dict[str, str]:
    """Runs the tests, starting a new job after each one that crashes or hangs."""
    verdicts: dict[str, str] = {}
    for _ in range(MOST_RESTARTS):
        with tempfile.TemporaryDirectory() as folder:
            plan = Path(folder, "plan.json")
            plan.write_text(
                json.dumps({"select": select, "done": list(verdicts), "seconds": SECONDS_PER_TEST})
            )
            command = [HERE / "job", *["--stock"] * stock, *options.job, str(SECONDS_PER_JOB)]
            command += [options.python, "-B", HERE / "mpi4py_rank.py", options.tests, plan, folder]
            status = subprocess.run(command, cwd=folder, check=False).returncode
            latest = read_verdicts(Path(folder))
        verdicts.update(latest)
        if "started" in latest.values():
            continue
        if status != 0 and not stock:
            sys.exit(f"the job failed outside any test, with status {status}")
        return verdicts
    sys.exit(f"more than {MOST_RESTARTS} tests crashed or hung")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--select", default="", help="a regular expression for test ids")
    parser.add_argument("python")
    parser.add_argument("tests", help="the test folder of mpi4py's source package")
    parser.add_argument("job", nargs=4, help="PREFIX CLIENT NETWORK RANKS, as for the job script")
    options = parser.parse_args()

    verdicts = run(options, stock=False, select=options.select)
    failed = [test for test, verdict in verdicts.items() if verdict in ("failed", "started")]
    only_failed = "|".join(f"^{re.escape(test)}$" for test in failed)
    on_stock = run(options, stock=True, select=only_failed) if failed else {}
    excused = [test for test in failed if on_stock.get(test) in ("failed", "started")]
    for test in failed:
        print(f"{test}: fails on Laneway, and {'also' if test in excused else 'not'} on stock UCX")
    passed = list(verdicts.values()).count("passed")
    print(
        f"of {len(verdicts)} tests {passed} pass, {len(verdicts) - passed - len(failed)} are "
        f"skipped by mpi4py, {len(excused)} fail on stock UCX too, and "
        f"{len(failed) - len(excused)} fail only on Laneway"
    )
    sys.exit(passed == 0 or excused != failed)


if __name__ == "__main__":
    main()
