"""Preloaded by the workers of a local Dask cluster, so that each has a GPU of its own."""

import os
from typing import Any

GPUS = "RECAUSE_WORKER_GPUS"


def dask_setup(worker: Any) -> None:
    """A worker's name is its number. CUDA reads the variable when it is first used, which is after this."""
    gpus = os.environ[GPUS].split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[int(worker.name) % len(gpus)]
