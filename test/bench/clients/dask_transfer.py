"""Times how long a Dask worker takes to get an array from another.

A test is PROTOCOL:SIZE, as in ucx:256m. The figure is the median of several transfers, as the
worker itself logs them: from asking for the array until it has it.
"""

import logging
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from distributed import Client, LocalCluster
from figures import parse_arguments, parse_size, print_figure, require_library

WARM_UP, TRANSFERS = 1, 5


def holds_only(array: Any, value: int) -> bool:
    return bool(array.min() == value == array.max())


def durations(dask_worker: Any, size: int) -> list[float]:
    log = dask_worker.transfer_incoming_log
    return [entry["duration"] for entry in log if entry["total"] >= size]


def measure(test: str, library: Path | None) -> None:
    protocol, size_text = test.split(":")
    size = parse_size(size_text)
    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": logging.ERROR}
    cluster = LocalCluster(protocol=protocol, host="127.0.0.1", n_workers=2, **options)
    with cluster, Client(cluster) as client:
        source, target = client.nthreads()
        for value in range(1, WARM_UP + TRANSFERS + 1):
            array = client.submit(np.full, size // 8, value, np.int64, workers=[source])
            if not client.submit(holds_only, array, value, workers=[target]).result():
                raise SystemExit("the array arrived with wrong data")
        if protocol == "ucx":
            client.run(require_library, library)
        times = client.run(durations, size=size, workers=[target])[target]
    if len(times) != WARM_UP + TRANSFERS:
        raise SystemExit(f"the worker logged {len(times)} transfers")
    print_figure(test, median(times[WARM_UP:]), 1)


if __name__ == "__main__":
    arguments = parse_arguments()
    for each in arguments.tests:
        measure(each, arguments.library)
