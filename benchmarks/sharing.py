"""Training beside other work: our way for idle threads to wait, against OpenMP's own."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.measuring import apart, print_table

# What GNU OpenMP spins for unless it is told otherwise.
WAITS = {"recause's": os.environ.get("GOMP_SPINCOUNT", ""), "OpenMP's own": "300000"}


def train() -> tuple[float, float]:
    """The seconds and the CPU seconds of a few fits on a log of the demo's size."""
    import torch

    from benchmarks.training import epoch_seconds, with_random_media

    torch.manual_seed(0)
    data = with_random_media(torch.randint(600, (20_000,)), torch.randint(300, (20_000,)), 600, 300)
    epoch_seconds("cr", data)
    started, used = time.perf_counter(), time.process_time()
    for name in ("vbpr", "causalrec", "cr", "hcr") * 3:
        epoch_seconds(name, data)
    return time.perf_counter() - started, time.process_time() - used


def row(name: str) -> list[str]:
    os.environ["GOMP_SPINCOUNT"], cells = WAITS[name], []
    for others in (0, max(1, len(os.sched_getaffinity(0)) // 2)):
        with ExitStack() as stack:
            for _ in range(others):
                busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                stack.callback(busy.kill)
            cells += apart(train)[0]
    return [name, *(f"{each:.1f}" for each in cells)]


if __name__ == "__main__":
    print_table(
        ["Waiting", "Alone: seconds", "CPU seconds", "Half the cores busy: seconds", "CPU seconds"], map(row, WAITS)
    )
