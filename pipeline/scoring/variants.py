"""The scorers of one fit, stored together so that the arrays they share are written once."""

from dataclasses import dataclass

from .frozen import Frozen
from .scorer import Scorer


@dataclass(frozen=True, eq=False)
class Readings(Frozen):
    """A scorer for each variant's suffix. The class's name is part of the stored format."""

    suffixes: tuple[str, ...]
    scorers: tuple[Scorer, ...]
