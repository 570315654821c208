"""Runs a command under two-hosts, and strikes the network between the hosts with seeded faults.

Usage: CHAOS_FAULTS=N CHAOS_SEED=S two-hosts python3 chaos.py COMMAND...

It adds two rails and confines Laneway to them, so that a launcher's own connections are spared.
The command creates $CHAOS_FOLDER/ready once it is connected, and works until `done` appears there.
The seed fixes the faults and the pauses between them, but not where in the traffic they land.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

HOSTS = ("near", "far")
RAILS = (0, 1)
MEAN_PAUSE_S = 0.03
# Long enough for a connection to give a rail up, and not just wait for it.
LONG_OUTAGE_S = 2.5
LONG_OUTAGE_EVERY = 12
FILTER = """
table inet chaos {
    set silent { type ifname; }
    chain input { type filter hook input priority 0; iifname @silent drop; }
}
"""


def on(hosts: tuple[str, ...], *command: str) -> str:
    """Runs a command on those hosts at the same time."""
    enter = {"near": [], "far": ["nsenter", "--target", os.environ["FAR_PID"], "--net"]}
    processes = [
        subprocess.Popen(
            [*enter[host], *command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for host in hosts
    ]
    output = "".join(process.communicate()[0] for process in processes)
    if any(process.returncode != 0 for process in processes):
        raise OSError(f"{' '.join(command)}: {output.strip()}")
    return output


def build_rails() -> None:
    for rail in RAILS:
        name, far = f"rail{rail}", os.environ["FAR_PID"]
        on(("near",), "ip", "link", "add", name, "type", "veth", "peer", "name", name, "netns", far)
        for number, host in enumerate(HOSTS, 1):
            on((host,), "ip", "address", "add", f"10.78.{rail}.{number}/24", "dev", name)
        on(HOSTS, "ip", "link", "set", name, "up")
    on(HOSTS, "nft", FILTER)
    for rail in RAILS:
        while on(HOSTS, "ip", "-oneline", "link", "show", f"rail{rail}").count("state UP") < 2:
            time.sleep(0.05)


class Chaos:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.struck = Counter[str]()
        self.sockets_reset = 0
        # For each rail that is out: the hosts and the command that bring it back.
        self.cures: dict[int, tuple[tuple[str, ...], tuple[str, ...]]] = {}

    def some_hosts(self) -> tuple[str, ...]:
        return self.random.choice([HOSTS[:1], HOSTS[1:], HOSTS])

    def reset(self) -> None:
        hosts = self.some_hosts()
        subnet = self.random.choice(["10.78.0.0/16", "10.78.0.0/24", "10.78.1.0/24"])
        lines = on(hosts, "ss", "--kill", "-Htn", "state", "connected", "dst", subnet).splitlines()
        self.sockets_reset += sum("10.78." in line for line in lines)
        self.struck["resets on both hosts" if hosts == HOSTS else "resets on one host"] += 1

    def break_rail(self, rail: int) -> None:
        hosts, name = self.some_hosts(), f"rail{rail}"
        if self.random.random() < 0.5:
            on(hosts, "ip", "link", "set", name, "down")
            self.cures[rail] = hosts, ("ip", "link", "set", name, "up")
            self.struck["rails down"] += 1
        else:
            element = f"element inet chaos silent {{ {name} }}"
            on(hosts, "nft", f"add {element}")
            self.cures[rail] = hosts, ("nft", f"delete {element}")
            self.struck["rails silent"] += 1
        outages = self.struck["rails down"] + self.struck["rails silent"]
        if outages % LONG_OUTAGE_EVERY == 1:
            time.sleep(LONG_OUTAGE_S)

    def recover(self, rail: int) -> None:
        hosts, command = self.cures.pop(rail)
        on(hosts, *command)
        self.struck["recoveries"] += 1

    def strike(self) -> None:
        """Mostly one rail is out at a time, and now and then both are."""
        time.sleep(self.random.expovariate(1 / MEAN_PAUSE_S))
        rail, chance = self.random.choice(RAILS), self.random.random()
        if chance < 0.65:
            self.reset()
        elif not self.cures or (chance > 0.95 and rail not in self.cures):
            self.break_rail(rail)
        else:
            self.recover(rail if rail in self.cures else 1 - rail)


def run(command: list[str], folder: Path) -> int:
    faults, seed = int(os.environ["CHAOS_FAULTS"]), int(os.environ["CHAOS_SEED"])
    settings = {"CHAOS_FOLDER": str(folder), "UCX_NET_DEVICES": "rail0,rail1"}
    chaos = Chaos(seed)
    with subprocess.Popen(command, env=os.environ | settings) as job:
        try:
            while job.poll() is None and not (folder / "ready").exists():
                time.sleep(0.01)
            while job.poll() is None and chaos.struck.total() < faults:
                chaos.strike()
            for rail in list(chaos.cures):
                chaos.recover(rail)
        finally:
            (folder / "done").touch()
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(chaos.struck.items()))
    print(f"seed {seed}: {counts}; {chaos.sockets_reset} sockets were reset")
    if (folder / "summary").exists():
        print((folder / "summary").read_text(), end="")
    if job.returncode != 0 or chaos.struck.total() < faults:
        print(f"the job ended with status {job.returncode} after {chaos.struck.total()} faults")
        return 1
    if chaos.sockets_reset == 0:
        print("this kernel does not let ss reset sockets")
        return 77
    return 0


def main() -> int:
    try:
        build_rails()
    except OSError as error:
        print(f"cannot build the network: {error}")
        return 77
    with tempfile.TemporaryDirectory() as folder:
        return run(sys.argv[1:], Path(folder))


if __name__ == "__main__":
    sys.exit(main())
