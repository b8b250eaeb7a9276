"""Where tensors live."""

import torch

from pipeline.config.errors import InputError


def choose_device(wish: str) -> str:
    """Turn `auto`, `cpu` or `cuda` into a device that this machine has."""
    if wish == "cuda" and not torch.cuda.is_available():
        raise InputError("The device is 'cuda', but torch finds no CUDA device here. Use --device cpu or auto.")
    if wish not in ("auto", "cpu", "cuda"):
        raise InputError(f"Unknown device '{wish}'. Choose from: auto, cpu, cuda.")
    return "cuda" if wish != "cpu" and torch.cuda.is_available() else "cpu"
