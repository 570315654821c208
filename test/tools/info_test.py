"""Tests of ucx_info. contrib/suites/tools runs them with loopback as the whole network."""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path
from typing import Any

PREFIX = Path(os.environ["PREFIX"])


class Info(unittest.TestCase):
    def info(self, arguments: str, status: int = 0, before: str = "", **variables: str) -> str:
        result = subprocess.run(
            ["sh", "-c", f'{before} "$0" {arguments}', PREFIX / "bin/ucx_info"],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout if status != 2 else result.stderr

    def doctor(self, status: int = 0, before: str = "", **variables: str) -> dict[str, Any]:
        findings = json.loads(self.info("--doctor --json", status, before, **variables))["doctor"]
        for finding in findings:
            self.assertTrue(finding["detail"], finding)
            self.assertEqual(bool(finding["remedy"]), finding["state"] in ("warning", "failed"))
        return {finding["check"]: finding for finding in findings}

    def test_version(self) -> None:
        self.assertRegex(self.info("-v"), r"^# Library version: 1\.22\.0\n(.*\n)*# .*Laneway \d")
        version = json.loads(self.info("-v --json", UCX_TLS="bad"))["version"]
        self.assertTrue(Path(version["library"]).samefile(PREFIX / "lib/libucp.so.0"))

    def test_devices(self) -> None:
        text = self.info("-d")
        self.assertRegex(text, r"Transport: tcp\n# +Device: lo\n")
        self.assertLessEqual({"self", "shm"}, set(re.findall(r"Transport: (\w+)", text)))
        self.assertEqual(re.findall(r"Transport: (\w+)", self.info("-d -t shm")), ["shm"])
        text = self.info("-d", UCX_TLS="^tcp")
        self.assertNotIn("Transport: tcp", text)
        self.assertIn("Inactive: tcp: left out by UCX_TLS=^tcp", text)

    def test_settings(self) -> None:
        self.assertRegex(self.info("-c"), r"\A(UCX_\w+=.*\n)+\Z")
        self.assertEqual(self.info("-c -F rndv_thr", UCX_RNDV_THRESH="1k"), "UCX_RNDV_THRESH=1k\n")
        self.assertRegex(
            self.info("-fC -F UCX_YIELD"), r"\A\n(# .*\n)+# Allowed: y or n\n# UCX_YIELD"
        )
        self.assertEqual(self.info("-c", 1, UCX_TLS="pigeon"), "")

    def test_every_report_in_one_object(self) -> None:
        report = json.loads(
            self.info("-vdc --doctor --json", UCX_SHM_DIR='/a"b\\\tç', UCX_TLS="self")
        )
        self.assertEqual(report.keys(), {"version", "settings", "doctor", "transports"})
        self.assertEqual(report["settings"]["UCX_SHM_DIR"], '/a"b\\\tç')
        active = [lane["name"] for lane in report["transports"] if lane["active"]]
        self.assertEqual(active, ["self"])

    def test_doctor_tries_each_lane(self) -> None:
        findings = self.doctor()
        for check in "settings", "NUMA", "lane self", "lane shm", "lane tcp/lo":
            self.assertEqual(findings[check]["state"], "ok", findings[check])
        if findings["cross-memory attach"]["state"] == "ok":
            self.assertEqual(findings["lane cma"]["state"], "ok")
        self.assertEqual(findings["network"]["state"], "warning")
        self.assertRegex(
            self.info("--doctor"), r"(?s)\nok +lane shm .*Remedy|Remedy.*, 0 failed\n$"
        )

    def test_doctor_finds_denied_attach_and_low_limits(self) -> None:
        findings = self.doctor(before='ulimit -n 200; "$DENY_ATTACH"')
        self.assertEqual(findings["cross-memory attach"]["state"], "warning")
        self.assertRegex(findings["cross-memory attach"]["remedy"], "seccomp|ptrace_scope")
        self.assertIn("ulimit -n", findings["open files"]["remedy"])
        self.assertEqual(findings["lane shm"]["state"], "ok")
        self.assertNotIn("lane cma", findings)

    def test_doctor_finds_a_lane_that_spoils_data(self) -> None:
        findings = self.doctor(1, LD_PRELOAD=os.environ["CORRUPT"])
        for check in "lane self", "lane shm", "lane tcp/lo":
            self.assertEqual(findings[check]["state"], "failed")
            self.assertIn("the data arrived changed", findings[check]["detail"])

    def test_doctor_finds_bad_settings(self) -> None:
        self.assertEqual(self.doctor(1, UCX_TLS="pigeon")["settings"]["state"], "failed")
        findings = self.doctor(1, UCX_TLS="tcp", UCX_NET_DEVICES="nosuch0")
        self.assertEqual(findings["transports"]["state"], "failed")
        self.assertEqual(findings["lane shm"]["state"], "absent")

    def test_bad_options(self) -> None:
        for arguments in "", "--json", "-y", "-v extra", "-c -F":
            self.assertIn("see --help", self.info(arguments, 2))
        self.info("-v >/dev/full", 1)

    def test_help_and_manual_name_the_same_options(self) -> None:
        manual = (PREFIX / "share/man/man1/ucx_info.1").read_text().replace("\\-", "-")
        in_help = set(re.findall(r"^  (--?\w+)", self.info("--help"), re.MULTILINE))
        self.assertGreater(len(in_help), 8)
        self.assertEqual(in_help, set(re.findall(r"\.TP\n\.B[IR]? (--?\w+)", manual)))


if __name__ == "__main__":
    unittest.main()
