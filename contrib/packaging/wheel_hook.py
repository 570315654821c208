"""Hatchling's hook: builds a prefix for the wheel, and adds configure to the source package."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder

# It is installed under a staging folder, and finds its parts by relative paths.
PREFIX = "/laneway"
# An unpacked archive's times may make these look due.
NO_AUTOTOOLS = ["ACLOCAL=:", "AUTOCONF=:", "AUTOHEADER=:", "AUTOMAKE=:"]


def need_programs(why: str, packages: str, *programs: str) -> None:
    if missing := [name for name in programs if not shutil.which(name)]:
        raise SystemExit(f"{why} needs {', '.join(missing)}: install {packages}")


def files_under(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}


def prepare_source(root: Path, work: Path) -> Path:
    """Returns a tree that has configure. A checkout is copied, and so stays as it is."""
    if (root / "configure").exists() and not (root / ".git").exists():
        return root
    need_programs(
        "Building Laneway from git",
        "autoconf, automake, libtool and pkg-config, or use its source package",
        *("autoreconf", "automake", "libtoolize", "pkg-config"),
    )
    source = work / "source"
    for file in SdistBuilder(str(root)).recurse_included_files():
        (source / file.distribution_path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.path, source / file.distribution_path)
    subprocess.run([source / "autogen.sh"], check=True)
    shutil.rmtree(source / "autom4te.cache")
    return source


def build_prefix(source: Path, work: Path) -> Path:
    need_programs("Building Laneway", "make and a C compiler", "make")
    build = work / "build"
    build.mkdir()
    cuda = distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime")
    (build / "cuda").symlink_to(str(cuda))
    # Neither libtool nor make takes a path with a space.
    (build / "source").symlink_to(source)
    options = [f"--prefix={PREFIX}", f"--with-cuda={build}/cuda", "--without-gtest"]
    # libtool then writes no absolute run path.
    options += [f"LT_SYS_LIBRARY_PATH={PREFIX}/lib", "--disable-dependency-tracking"]
    subprocess.run(["sh", "source/configure", *options], cwd=build, check=True)
    jobs = os.environ.get("LANEWAY_JOBS", len(os.sched_getaffinity(0)))
    make = ["make", f"-j{jobs}", "install-strip", f"DESTDIR={work}/stage", *NO_AUTOTOOLS]
    subprocess.run(make, cwd=build, check=True)
    return Path(f"{work}/stage{PREFIX}")


def fit_into_wheel(prefix: Path) -> None:
    """A wheel has no links, and does not know where it will be."""
    lib = prefix / "lib"
    shutil.rmtree(lib / "laneway/run/bin")
    for libtool_file in list(lib.rglob("*.la")):
        libtool_file.unlink()
    for link in list(lib.glob("*.so")):
        library, soname = link.resolve(), f"{link.name}.0"
        link.unlink()
        library.replace(lib / soname)
        link.write_text(f"INPUT({soname})\n")
    description = lib / "pkgconfig/ucx.pc"
    description.write_text(description.read_text().replace(f"={PREFIX}\n", "=${pcfiledir}/../..\n"))


class Hook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.work = tempfile.TemporaryDirectory()
        root, work = Path(self.root), Path(self.work.name)
        source = prepare_source(root, work)
        if self.target_name == "sdist":
            tracked = SdistBuilder(self.root).recurse_included_files()
            generated = files_under(source).keys() - {file.distribution_path for file in tracked}
            files = {name: source / name for name in generated - {"PKG-INFO"}}
        else:
            prefix = build_prefix(source, work)
            fit_into_wheel(prefix)
            files = {f"laneway/{name}": path for name, path in files_under(prefix).items()}
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
        build_data["force_include"].update({str(path): name for name, path in files.items()})

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.work.cleanup()
