"""One rank's run of mpi4py's own tests, which records each as it starts and ends.

Usage: mpi4py_rank.py TESTS PLAN RECORDS

TESTS is the folder of mpi4py's tests. PLAN is JSON: a regular expression that finds the ids of the
tests to run ("select"), the ids to leave out ("done"), and the seconds that each test may take.
"""

import faulthandler
import json
import re
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mpi4py import MPI

SLOW_SECONDS = 10


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            yield from flatten(test)
        else:
            yield test


class Recorder(unittest.TestResult):
    def __init__(self, records: TextIO, seconds: int) -> None:
        super().__init__()
        self.records = records
        self.seconds = seconds
        self.skips_before = 0
        self.start = 0.0

    def report_problems(self) -> bool:
        problems = self.errors + self.failures
        for test, trace in problems:
            print(f"rank {MPI.COMM_WORLD.rank}, {test.id()}: {trace}", file=sys.stderr)
        self.errors.clear()
        self.failures.clear()
        return bool(problems)

    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self.skips_before = len(self.skipped)
        print("started", test.id(), file=self.records, flush=True)
        self.start = time.monotonic()
        faulthandler.dump_traceback_later(self.seconds, exit=True)

    def stopTest(self, test: unittest.TestCase) -> None:
        verdict = "skipped" if len(self.skipped) > self.skips_before else "passed"
        if self.report_problems():
            verdict = "failed"
        # Keeps the ranks in step, so that a hang is blamed on the test that caused it.
        MPI.COMM_WORLD.Barrier()
        print(verdict, test.id(), file=self.records, flush=True)
        elapsed = time.monotonic() - self.start
        if elapsed > SLOW_SECONDS and MPI.COMM_WORLD.rank == 0:
            print(f"{test.id()} took {elapsed:.0f} s", file=sys.stderr)


def main(tests: str, plan_file: str, records_folder: str) -> None:
    plan = json.loads(Path(plan_file).read_text())
    done = set(plan["done"])
    chosen = [
        test
        for test in flatten(unittest.defaultTestLoader.discover(tests))
        if test.id() not in done and re.search(plan["select"], test.id())
    ]
    with Path(records_folder, f"rank.{MPI.COMM_WORLD.rank}").open("w") as records:
        recorder = Recorder(records, plan["seconds"])
        unittest.TestSuite(chosen).run(recorder)
    sys.exit(recorder.report_problems())


if __name__ == "__main__":
    main(*sys.argv[1:])
