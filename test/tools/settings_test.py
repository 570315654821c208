"""Tests of ucx.conf files and variables, through ucx_info. contrib/suites/tools runs them."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

PREFIX = Path(os.environ["PREFIX"])
CLEAN = "UCX_TLS=tcp,self\nUCX_RNDV_THRESH=8k\nUCX_NET_DEVICES=mlx5_0:1\n"


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.program = PREFIX / "bin/ucx_info"
        for name in "home", "chosen", "current":
            (self.root / name).mkdir()

    def write(self, content: str | bytes, folder: str = "current") -> Path:
        path = self.root / folder / "ucx.conf"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def info(self, *arguments: str, **variables: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            [self.program, *arguments],
            env={"HOME": str(self.root / "home"), **variables},
            cwd=self.root / "current",
            capture_output=True,
            text=True,
            timeout=20,
            check=False,
        )

    def values(self, *arguments: str, **variables: str) -> dict[str, str]:
        """The settings, which must have been read in silence."""
        result = self.info("-c", "--json", *arguments, **variables)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return dict(json.loads(result.stdout)["settings"])

    def messages(self, status: int = 0, **variables: str) -> list[str]:
        result = self.info("-c", **variables)
        self.assertEqual(result.returncode, status, result.stderr)
        return [line.partition("] Laneway ")[2] for line in result.stderr.splitlines()]


class Settings(Case):
    def test_later_places_win(self) -> None:
        copy = self.root / "prefix"
        shutil.copytree(PREFIX / "lib", copy / "lib", symlinks=True)
        (copy / "etc/ucx").mkdir(parents=True)
        # Preloading outranks the program's run path, so the library is the copy.
        variables = {
            "LD_PRELOAD": str(copy / "lib/libucs.so.0"),
            "UCX_CONFIG_DIR": str(self.root / "chosen"),
        }
        for size, folder in enumerate(["prefix/etc/ucx", "home", "chosen", "current"]):
            self.write(f"UCX_RNDV_THRESH=99\nUCX_RNDV_THRESH={size}\n", folder)
            self.assertEqual(self.values(**variables)["UCX_RNDV_THRESH"], str(size))
        self.assertEqual(self.values(UCX_RNDV_THRESH="7")["UCX_RNDV_THRESH"], "7")

    def test_prefixed_names_win_for_their_client(self) -> None:
        self.write("MPI_UCX_RNDV_THRESH=1\n")
        variables = {"UCX_TLS": "tcp", "MPI_UCX_TLS": "sm", "UCX_RNDV_THRESH": "2"}
        for prefix, expected in ("MPI", ("sm", "1")), ("OSHMEM", ("tcp", "2")):
            values = self.values("--prefix", prefix, **variables)
            self.assertEqual((values["UCX_TLS"], values["UCX_RNDV_THRESH"]), expected)

    def test_spellings_of_a_file(self) -> None:
        self.write(CLEAN)
        expected = self.values()
        self.assertEqual(expected["UCX_NET_DEVICES"], "mlx5_0:1")
        for form in [
            "\ufeff" + CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r").rstrip(),
            CLEAN.replace("=", " \t=\u00a0 ").replace("\n", "  \n\n  "),
            CLEAN.replace("=", '="').replace("\n", '" # why\n'),
            CLEAN.replace("=", "= ‘").replace("\n", "’\t; why\n"),
            CLEAN.replace("=", ": "),
            CLEAN.replace("UCX_", "export UCX_"),
            CLEAN.lower(),
            f"# UCX_TLS=sm\n; x\n[job] # mine\n{CLEAN}[empty]",
        ]:
            with self.subTest(form):
                self.write(form)
                self.assertEqual(self.values(), expected)

    def test_errors_name_the_file_and_line(self) -> None:
        for line, message in {
            "UCX_RNDV_THRESH=8x": "UCX_RNDV_THRESH='8x' is not valid; allowed: a size",
            "UCX_TLS='tcp": "a quote is not closed",
            "UCX_TLS tcp": "the line is not UCX_NAME=value",
            "UCX TLS=tcp": "a name may hold only",
            "=tcp": "the line has no name",
            "[job": "a section's line must be",
            "UCX_TLS=" + "tcp," * 200: "the value of UCX_TLS is too long",
        }.items():
            self.write(f"# first\r\n\n{line}\n")
            self.assertIn(f"error: ./ucx.conf:3: {message}", self.messages(1)[0])
        self.write(CLEAN.encode("utf-16"))
        self.assertRegex(self.messages(1)[0], "ucx.conf:1: .* save it as UTF-8")
        self.write("#" * 2**21)
        self.assertRegex(self.messages(1)[0], "over the limit of 1 MiB")

    def test_a_long_file_is_read_in_time(self) -> None:
        """Searching the whole file again for each line would take minutes."""
        self.write("UCX_YIELD=y\n" * 30000 + "UCX_YIELD=n\n")
        self.assertEqual(self.values()["UCX_YIELD"], "n")

    def test_repairs_name_the_file_and_line(self) -> None:
        self.write("UCX_RNDV_THRESH=8,192\nUCX_NET_DEVICES=eth0;eth1\n")
        self.assertEqual(
            [message.partition("; allowed")[0] for message in self.messages()],
            [
                "warn: ./ucx.conf:2: UCX_NET_DEVICES='eth0;eth1' is taken as 'eth0,eth1'",
                "warn: ./ucx.conf:1: UCX_RNDV_THRESH='8,192' is taken as '192'",
            ],
        )

    def test_the_most_specific_name_wins_and_the_loser_is_named(self) -> None:
        self.write("UCX_RC_VERBS_SL=1\n")
        self.assertEqual(self.values(UCX_IB_SL="1")["UCX_IB_SL"], "1")
        self.assertEqual(self.values("--prefix", "MPI", MPI_UCX_UD_SL="3")["UCX_IB_SL"], "3")
        result = self.info("-c", UCX_IB_SL="2")
        self.assertIn("UCX_IB_SL=1", result.stdout.split())
        self.assertIn("UCX_IB_SL is ignored, because ./ucx.conf:1: UCX_RC_VERBS_SL", result.stderr)
        result = self.info("-c", UCX_MAX_RNDV_RAILS="4", UCX_MAX_RNDV_LANES="3")
        self.assertIn("UCX_MAX_RNDV_RAILS=4", result.stdout.split())

    def test_a_variable_overrides_a_bad_line(self) -> None:
        self.write("UCX_TLS=nonsense\n")
        self.assertEqual(self.values(UCX_TLS=" 'tcp' ")["UCX_TLS"], "tcp")

    def test_a_pipe_is_not_waited_for(self) -> None:
        os.mkfifo(self.root / "current/ucx.conf")
        self.assertEqual(self.messages(), ["warn: ./ucx.conf is not a regular file; ignored"])

    def test_sections_with_conditions(self) -> None:
        self.write("[a]\nCPU model=Grace\nUCX_YIELD=n\n[b]\nUCX_RNDV_THRESH=1\n")
        values = self.values()
        self.assertEqual((values["UCX_YIELD"], values["UCX_RNDV_THRESH"]), ("y", "1"))
        self.write("[a]\nCPU model=Grace\nUCX_TLS=tcp\n")
        self.assertRegex(self.messages()[0], "^warn: ./ucx.conf:3: UCX_TLS is ignored, because")
        self.write("[a]\nCPU vendor=AMD\nUCX_SHM_DIR=AMD\n[b]\nCPU vendor=Intel\nUCX_SHM_DIR=Intel")
        cpu = Path("/proc/cpuinfo").read_text()
        vendor = "AMD" if "AuthenticAMD" in cpu else "Intel" if "GenuineIntel" in cpu else ""
        self.assertEqual(self.values()["UCX_SHM_DIR"], vendor)

    def test_typos_get_one_warning_with_the_nearest_name(self) -> None:
        for wrong, right in {
            "UCX_TSL": "UCX_TLS",
            "UCX_NET_DEVICE": "UCX_NET_DEVICES",
            "UCX_RNDV_TRESH": "UCX_RNDV_THRESH",
            "UCX_TCP_AF_PRI": "UCX_TCP_AF_PRIO",
            "UCX_MEMTYPE_CACH": "UCX_MEMTYPE_CACHE",
            "UCX_RC_VERBS_TIMEOT": "UCX_RC_VERBS_TIMEOUT",
            "UCX_PORT_RANGE": "UCX_TCP_PORT_RANGE",
            "ucx_tls": "UCX_TLS",
        }.items():
            expected = f"warn: {wrong} is not a setting and is ignored; did you mean {right}?"
            self.assertEqual(self.messages(0, **{wrong: "x"}), [expected])
            self.assertEqual(self.messages(0, **{wrong: "x", "UCX_WARN_UNUSED_ENV_VARS": "n"}), [])
        self.write("TLS=tcp\nTLS=sm\n")
        (warning,) = self.messages()
        self.assertRegex(warning, r"ucx.conf:1: TLS is not a setting .* mean UCX_TLS\?")
        warning = self.info("-c", "--prefix", "MPI", MPI_UCX_TSL="x").stderr
        self.assertIn("did you mean MPI_UCX_TLS?", warning)

    def test_the_rest_of_a_job_script_is_reported_at_info_level(self) -> None:
        variables = {
            "UCX_MEMTYPE_CACHE": "n",
            "UCX_DC_MLX5_NUM_DCI": "4",
            "UCX_HOME": "/opt/ucx",
            "UCX_TLS": "dc_x,knem,gdr_copy,ud:aux,self",
            "UCX_PROTO_INFO": "used",
        }
        self.assertEqual(self.messages(0, **variables), [])
        text = "\n".join(self.messages(0, UCX_LOG_LEVEL="INFO", **variables))
        for expected in [
            "info: UCX_MEMTYPE_CACHE has no effect",
            "info: UCX_DC_MLX5_NUM_DCI has no effect",
            "info: UCX_HOME is not a setting",
            "no transport dc_x; rc and ud stand in",
            "no transport knem; shm stands in",
            "no transport gdr_copy; ignored",
        ]:
            self.assertIn(expected, text)

    def test_its_own_output_is_a_valid_file(self) -> None:
        variables = {"UCX_TLS": "^tcp", "UCX_RNDV_THRESH": "intra:1k,inter:inf"}
        expected = self.values(**variables)
        for flags in "-c", "-f", "-fC":
            self.write(self.info(flags, **variables).stdout)
            self.assertEqual(self.values(), expected)

    def test_config_modify_takes_the_names_of_ucx(self) -> None:
        ucp, config = ctypes.CDLL(str(PREFIX / "lib/libucp.so.0")), ctypes.c_void_p()
        ucp.ucp_config_read.restype = ucp.ucp_config_modify.restype = ctypes.c_int8
        self.assertEqual(ucp.ucp_config_read(None, None, ctypes.byref(config)), 0)
        no_such_element = -12
        for name, status in {
            b"MEMTYPE_COPY_ENABLE": 0,
            b"ADDRESS_VERSION": 0,
            b"NO_SUCH_SETTING": no_such_element,
        }.items():
            self.assertEqual(ucp.ucp_config_modify(config, name, b"n"), status, name)
        ucp.ucp_config_release(config)


class LogFile(Case):
    def test_takes_the_messages_and_the_host_name(self) -> None:
        result = self.info("-c", UCX_LOG_FILE="log.%h", UCX_RNDV_TRESH="1k")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        log = self.root / "current" / f"log.{os.uname().nodename}"
        self.assertIn("UCX_RNDV_THRESH", log.read_text())


class StockFiles(Case):
    def test_files_of_stock_ucx(self) -> None:
        stock, defaults = Path(os.environ["STOCK_UCX"]), self.values()
        self.write((stock / "etc/ucx/ucx.conf").read_text())
        self.assertEqual(self.values(), defaults)
        self.write(subprocess.check_output([stock / "bin/ucx_info", "-caf"], env={}))
        self.assertEqual(self.values()["UCX_RNDV_THRESH"], "intra:auto,inter:auto")
        unknown = [line for line in self.messages(UCX_LOG_LEVEL="info") if "not a setting" in line]
        self.assertEqual(unknown, [])

    def stock_names(self) -> dict[str, str]:
        """Every name that UCX lists, and those that they inherit from, with a valid value."""
        program = Path(os.environ["STOCK_UCX"]) / "bin/ucx_info"
        names: dict[str, str] = {}
        for entry in subprocess.check_output([program, "-caf"], env={}, text=True).split("\n\n"):
            if found := re.search(r"^UCX_(\w+)=(.*)", entry, re.MULTILINE):
                inherited = "".join(re.findall(r"^# inherits:.*", entry, re.MULTILINE))
                names |= dict.fromkeys([found[1], *re.findall(r"UCX_(\w+)", inherited)], found[2])
        return names

    def test_config_modify_takes_every_name(self) -> None:
        ucp, config = ctypes.CDLL(str(PREFIX / "lib/libucp.so.0")), ctypes.c_void_p()
        ucp.ucp_config_read.restype = ucp.ucp_config_modify.restype = ctypes.c_int8
        self.assertEqual(ucp.ucp_config_read(None, None, ctypes.byref(config)), 0)
        names = self.stock_names()
        self.assertIn("CM_REUSEADDR", names)
        for name, value in names.items():
            self.assertEqual(ucp.ucp_config_modify(config, name.encode(), value.encode()), 0, name)
        ucp.ucp_config_release(config)

    def test_every_form_for_one_transport_takes_effect(self) -> None:
        forms, names = 0, self.stock_names()
        for ours in self.values():
            if not ours.startswith(("UCX_IB_", "UCX_RC_")):
                continue
            transports = "IB|RC|DC|UD" if ours.startswith("UCX_IB_") else "RC|DC"
            if ours == "UCX_RC_MAX_NUM_EPS":
                transports = "RC"  # DC's endpoints take no queue pair
            is_switch = ours in ("UCX_IB_GPU_DIRECT_RDMA", "UCX_IB_PCI_RELAXED_ORDERING")
            value = "n" if is_switch else "512" if ours == "UCX_IB_PATH_MTU" else "3"
            for name in names:
                if re.fullmatch(f"({transports})(_VERBS|_MLX5)?_{ours[len('UCX_IB_') :]}", name):
                    self.assertEqual(self.values(**{f"UCX_{name}": value})[ours], value, name)
                    forms += 1
        self.assertGreater(forms, 50)


class OtherUser(Case):
    def test_another_users_file_cannot_name_paths(self) -> None:
        path = self.write("UCX_MODULE_DIR=/tmp\nUCX_TLS=tcp\n")
        os.chown(path, 12345, -1)
        result = self.info("-c")
        self.assertIn("UCX_MODULE_DIR is ignored, because another user owns", result.stderr)
        self.assertLessEqual({"UCX_MODULE_DIR=", "UCX_TLS=tcp"}, set(result.stdout.split()))
        self.assertEqual(self.values(UCX_CONFIG_DIR=str(path.parent))["UCX_MODULE_DIR"], "/tmp")


if __name__ == "__main__":
    unittest.main()
