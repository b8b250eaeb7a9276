"""How many threads to run, and how they wait. The libraries read these settings when they are first imported."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

DEVICES = r"^(?:auto|cpu|(cuda)(?::(0|[1-9][0-9]*))?)$"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Those that this process may run on, or fewer under a container's CPU limit."""
    return min(_visible_cores(), _quota() or 2**31)


def share_the_machine() -> None:
    """Set what the user has not. Left alone, an idle OpenMP thread spins for milliseconds on a core."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")
    if (cores := usable_cores()) < _visible_cores() and "OMP_NUM_THREADS" not in os.environ:
        for name in THREAD_VARIABLES:
            os.environ.setdefault(name, str(cores))
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(cores, torch.get_num_threads()))


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota() -> int | None:
    """The tightest limit on this process's control group or one above it, in either version of cgroups."""
    folders = [_CGROUPS]
    with suppress(OSError):
        for line in _OWN_CGROUP.read_text().splitlines():
            for name in line.partition("0::/")[2].split("/") if line.startswith("0::") else ():
                folders.append(folders[-1] / name)
    files = [[folder / "cpu.max"] for folder in folders]
    files.append([_CGROUPS / "cpu" / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")])
    limits = []
    for paths in files:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits, default=None)
