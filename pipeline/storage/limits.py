"""Refusing early what would not fit in memory."""

import os
from pathlib import Path

import psutil

from pipeline.config.errors import InputError

BYTES_PER_LOG_ROW = 300
BYTES_PER_CLICK = 150
# How many of a log's rows are held at once.
PIECE_ROWS = 2**21
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_limit() -> int:
    """RECAUSE_MEMORY_GB if set, and else the memory of this machine or container."""
    if setting := os.environ.get("RECAUSE_MEMORY_GB"):
        try:
            return int(float(setting) * 1e9)
        except ValueError:
            raise InputError(f"RECAUSE_MEMORY_GB must be a number, not '{setting}'.") from None
    container = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(container) if container.isdigit() else 2**62)


def shortfall(needed: int) -> str | None:
    """Why this many bytes are too many, or None if they fit."""
    limit = memory_limit()
    reason = f"needs about {round(needed / 1e9, 2):,g} GB of memory, and the limit here is {limit / 1e9:.3g} GB"
    return reason if needed > limit else None


def require_memory(what: str, needed: int, advice: str) -> None:
    if reason := shortfall(needed):
        raise InputError(f"{what} {reason}. {advice}")
