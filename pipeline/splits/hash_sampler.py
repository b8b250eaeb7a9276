"""Random numbers that depend only on the seed and on ids, so that a pair keeps its number as the log grows."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from data_contracts import Col

Hashes = NDArray[np.uint64]


def hash_ids(ids: Iterable[str]) -> Hashes:
    """Unlike Python's hash and polars', this is the same in every process and release."""
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in ids), "<u8")


def _mix(x: Hashes) -> Hashes:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@dataclass(frozen=True)
class HashSampler:
    """`hashes` holds the hash of every id, by row number, for each of the columns `user`, `item` and `slate`.

    A `session` is a hash already.
    """

    seed: int
    hashes: dict[str, Hashes]

    def draw(self, purpose: str, rows: pl.DataFrame, *columns: str) -> NDArray[np.float64]:
        """A uniform number in (0, 1) per row, from the ids in these columns. Each purpose draws independently."""
        state = hash_ids([f"{self.seed} {purpose}"])
        for column in columns:
            values = rows[column].fill_null(0).to_numpy()
            state = _mix(state ^ (values.astype(np.uint64) if column == Col.SESSION else self.hashes[column][values]))
        return ((state >> np.uint64(12)) + 0.5) / 2.0**52
