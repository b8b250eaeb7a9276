"""Choosing the device that a run trains on."""

import re
from functools import cache
from importlib.util import find_spec

import torch

from pipeline.config.cores import DEVICE_PATTERN
from pipeline.config.errors import InputError


def choose_device(name: str) -> str:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that this machine has.

    Raises:
        InputError: The name is none of those, or it is a GPU that this machine lacks.
    """
    if not re.fullmatch(DEVICE_PATTERN, name):
        raise InputError(f"Unknown device '{name}'. Choose from: auto, cpu, cuda, or cuda:N for the GPU numbered N.")
    if name == "cpu":
        return "cpu"
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"

    if not torch.cuda.is_available():
        raise InputError(f"The device is '{name}', but torch finds no CUDA device here. Use --device cpu or auto.")
    _, _, number = name.partition(":")
    last_number = torch.cuda.device_count() - 1
    if int(number or 0) > last_number:
        raise InputError(f"The device is '{name}', but the last that torch finds here is cuda:{last_number}.")
    return name


@cache
def can_compile(device: torch.device) -> bool:
    """Return whether compiled loops can run on this device's tensors. A bare GPU host may lack numba."""
    return device.type == "cpu" and find_spec("numba") is not None
