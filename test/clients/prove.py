"""Proves from a job's counters and memory maps that Laneway, and no other UCX, carried its bytes.

Usage: prove.py FOLDER PREFIX NETWORK RANKS

FOLDER holds stats.PID and maps.PID for the job's processes, launchers included.
"""

import os
import re
import sys
from collections import Counter
from pathlib import Path

UCX_LIBRARY = re.compile(r"/.*/libuc[mpst](?:[_-]\w+)?\.so[.\d]*$", re.MULTILINE)
SHARED_MEMORY = ("shm.tx_bytes", "shm.rx_bytes", "cma.bytes", "mapped.bytes")
TCP = ("tcp.tx_bytes", "tcp.rx_bytes")
VERBS = ("rc_verbs.tx_bytes", "rc_verbs.rx_bytes")
CARRIERS = (*SHARED_MEMORY, *TCP, *VERBS, "rdma.bytes")


def read_counters(path: Path) -> Counter[str]:
    pairs = re.findall(r"^(\S+) (\d+)$", path.read_text(), re.MULTILINE)
    return Counter({name: int(value) for name, value in pairs})


def check_libraries(maps: str, prefix: Path) -> None:
    libraries = {Path(name) for name in UCX_LIBRARY.findall(maps)}
    if not any(library.name.startswith("libucp.") for library in libraries):
        sys.exit("a memory map shows no libucp")
    for library in libraries:
        if prefix not in library.parents:
            sys.exit(f"a memory map shows {library}, which is not under {prefix}")


def check_transports(network: str, ranks: list[Counter[str]]) -> None:
    total = sum(ranks, Counter[str]())
    on_shared_memory = sum(any(rank[name] for name in SHARED_MEMORY) for rank in ranks)
    on_tcp = sum(any(rank[name] for name in TCP) for rank in ranks)
    if network == "shm":
        right = on_shared_memory == len(ranks) and not any(total[name] for name in TCP)
    elif network == "tcp":
        right = on_tcp == len(ranks) and not total["shm.tx_bytes"] and not total["cma.bytes"]
    elif network in ("rc", "ud", "ib"):
        on_verbs = sum(all(rank[name] for name in VERBS) for rank in ranks)
        elsewhere = any(total[name] for name in ("shm.tx_bytes", "cma.bytes", *TCP))
        used = [total[name] > 0 for name in ("rdma.bytes", "rc_verbs.datagrams")]
        expected = [network != "ud", network != "rc"]
        right = on_verbs == len(ranks) and used == expected and not elsewhere
        right &= network != "ib" or total["rc_verbs.promotions"] > 0
    else:
        # Ranks that share a host must not have used the network between them.
        right = on_tcp >= 2 and (on_shared_memory >= 2) == (len(ranks) > 2)
    summary = ", ".join(f"{name} {total[name]}" for name in CARRIERS)
    if not right:
        sys.exit(f"of {len(ranks)} ranks {on_shared_memory} used shm, {on_tcp} tcp: {summary}")
    print(f"Laneway carried the bytes of {len(ranks)} ranks: {summary}")


def check_encryption(ranks: list[Counter[str]]) -> None:
    """The counter of encrypted bytes also covers the headers of messages."""
    for rank in ranks:
        if rank["tcp.encrypted_rx_bytes"] < rank["tcp.rx_bytes"]:
            sys.exit(f"a rank received clear text: {rank}")
    print(f"{sum(rank['tcp.encrypted_rx_bytes'] for rank in ranks)} bytes arrived encrypted")


def main(folder: Path, prefix: Path, network: str, expected: int) -> None:
    ranks = []
    for path in folder.glob("stats.*"):
        counters = read_counters(path)
        if any(counters[name] for name in CARRIERS):
            check_libraries(path.with_name(f"maps{path.suffix}").read_text(), prefix)
            ranks.append(counters)
    if len(ranks) < expected:
        sys.exit(f"{len(ranks)} processes counted bytes on Laneway, but the job has {expected}")
    check_transports(network, ranks)
    if network == "chaos":
        failovers = sum(rank["failovers"] for rank in ranks)
        if failovers == 0:
            sys.exit("no connection failed over")
        print(f"{failovers} failovers")
    if os.environ.get("UCX_ENCRYPT") == "y":
        check_encryption(ranks)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
