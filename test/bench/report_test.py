"""What contrib/compare --docs writes. contrib/suites/compare runs it."""

import unittest

from compare import report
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


if __name__ == "__main__":
    unittest.main()
