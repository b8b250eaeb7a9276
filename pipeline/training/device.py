"""Where tensors live."""

import re

import torch

from pipeline.config.cores import DEVICES
from pipeline.config.errors import InputError


def choose_device(wish: str) -> str:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that this machine has."""
    if not (found := re.fullmatch(DEVICES, wish)):
        raise InputError(f"Unknown device '{wish}'. Choose from: auto, cpu, cuda, or cuda:N for the GPU numbered N.")
    if not found[1]:
        return "cuda" if wish == "auto" and torch.cuda.is_available() else "cpu"
    if not torch.cuda.is_available():
        raise InputError(f"The device is '{wish}', but torch finds no CUDA device here. Use --device cpu or auto.")
    if int(found[2] or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"The device is '{wish}', but the last that torch finds here is cuda:{count - 1}.")
    return wish
