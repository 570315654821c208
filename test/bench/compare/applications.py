"""Debian's MPI programs: their commands, their input, and the figures in their output."""

import re
from pathlib import Path

COMMANDS = {"hpcc": ["hpcc"], "lammps": ["lmp", "-in", "in.lammps", "-screen", "none"]}

# One value to a line: a matrix of order 1,000 in blocks of 80, on a grid of 1 by 2 ranks.
HPCC_INPUT = (
    "HPL input,,HPL.out,8,1,1000,1,80,0,1,1,2,16.0,1,2,1,4,1,2,1,1,1,1,1,1,2,64,0,0,1,8,,0,,0,"
).replace(",", "\n")

# A Lennard-Jones liquid with few atoms for each rank, as at the end of strong scaling.
LAMMPS_STEPS = 1000
LAMMPS_INPUT = f"""
units lj
lattice fcc 0.8
region cube block 0 8 0 8 0 8
create_box 1 cube
create_atoms 1 box
mass 1 1
velocity all create 1.5 1 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1 1
fix motion all nve
run {LAMMPS_STEPS}
"""


def write_input(program: str, folder: Path) -> None:
    if program == "hpcc":
        (folder / "hpccinf.txt").write_text(HPCC_INPUT + "\n")
    elif program == "lammps":
        (folder / "in.lammps").write_text(LAMMPS_INPUT)


def read_figures(program: str, folder: Path, tests: list[str]) -> list[float]:
    """Nanoseconds for an operation, a byte or a step. Fewer than the tests, if the run failed."""
    log = folder / ("hpccoutf.txt" if program == "hpcc" else "log.lammps")
    text = log.read_text() if log.exists() else ""
    if program == "hpcc":
        summary = dict(re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE))
        values = {test: float(summary[test]) for test in tests if summary.get("Success") == "1"}
        return [1000 * x if test.endswith("_usec") else 1 / x for test, x in values.items()]
    # The second column of a section's line is the mean of the ranks.
    found = (re.search(rf"^{test}(?: time of| +\| \S+ +\|) (\S+)", text, re.M) for test in tests)
    return [float(match[1]) * 1e9 / LAMMPS_STEPS for match in found if match]
