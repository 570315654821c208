"""What contrib/compare --docs writes. contrib/suites/compare runs it."""

import tempfile
import unittest
from pathlib import Path

from compare import applications, report
from compare.launch import CompareError
from compare.rows import GROUPS

ROWS = {row.name: row for group in GROUPS for row in group.rows}


class Page(unittest.TestCase):
    def test_headlines_are_rows(self) -> None:
        self.assertLessEqual(set(report.HEADLINES), ROWS.keys())

    def test_shows_headlines_and_every_loss_but_nothing_void(self) -> None:
        results = [
            report.Result(ROWS["latency-8"], [100], [200]),
            report.Result(ROWS["latency-256"], [111], [222]),
            report.Result(ROWS["latency-4k"], [500], [400]),
            report.Result(ROWS["latency-64k"], [333], [999], disturbed=True),
            report.Result(ROWS["flat-endpoints"], [777], [700]),
        ]
        wins, losses = report.markdown(results, "Here.", False).split("Where Laneway is slower")
        self.assertIn("| 8 B latency | 100 ns | 200 ns | 2.00 | 2.00-2.00 |\n", wins)
        self.assertIn("busy: latency-64k.", wins)
        self.assertIn("lost 1 of 3", losses)
        self.assertIn("| 4 KiB latency | 500 ns | 400 ns | 0.800 |", losses)
        self.assertNotRegex(wins + losses, "111|333|777|Target|svg")

    def test_sums_a_sweep_up_with_its_worst_cell(self) -> None:
        results = [
            report.Result(ROWS["grid-both-fresh-1m"], [200], [100]),
            report.Result(ROWS["grid-stream-unchanged-8"], [100], [800]),
        ]
        self.assertIn(
            "| 2 | 2.00 | 0.500 (1 MiB both ways, fresh) | 8.00 (8 B stream, unchanged) |",
            report.markdown(results, "Here.", False),
        )


class Files(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def test_resumes_only_valid_rows_of_this_machine(self) -> None:
        path = self.folder / "results.json"
        valid = report.Result(ROWS["latency-8"], [100], [200])
        busy = report.Result(ROWS["rate-8"], [1], [2], disturbed=True)
        report.write_json(path, [valid, busy], "Here.")
        self.assertEqual(report.read_json(path, "Here."), {"latency-8": valid})
        self.assertRaisesRegex(CompareError, "another machine", report.read_json, path, "There.")
        path.write_text("[1")
        self.assertRaisesRegex(CompareError, "not a file of", report.read_json, path, "Here.")

    def test_takes_no_figure_from_an_application_that_failed(self) -> None:
        tests = ["AvgPingPongLatency_usec", "PTRANS_GBs"]
        for success, figures in ("1", [500, 0.25]), ("0", []):
            summary = f"Success={success}\nPTRANS_GBs=4\nAvgPingPongLatency_usec=0.5\n"
            (self.folder / "hpccoutf.txt").write_text(summary)
            self.assertEqual(applications.read_figures("hpcc", self.folder, tests), figures)
        self.assertEqual(applications.read_figures("lammps", self.folder, ["Loop"]), [])


if __name__ == "__main__":
    unittest.main()
