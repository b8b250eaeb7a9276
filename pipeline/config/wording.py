"""Numbers, lists and users' text, as they stand in a sentence or a table."""

import math
from collections.abc import Iterable

_MOST_PLACES = 9


def figure(value: float, places: int = 4, sign: str = "") -> str:
    """With this many decimal places, or with more if it takes them to show three significant digits."""
    needed = 2 - math.floor(math.log10(abs(value))) if abs(value) >= 10**-_MOST_PLACES else 0
    return f"{value:{sign}.{min(max(places, needed), _MOST_PLACES)}f}"


def per_cent(share: float, sign: str = "") -> str:
    """Whole per cents, with a decimal for small ones and thousands apart for large ones."""
    decimals = 0 if abs(share) >= 0.0995 else 1 if abs(share) >= 0.001 or not share else 2
    return f"{share:{sign},.{decimals}%}".replace("-", "−")


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c". No words give an empty text."""
    *others, last = list(words) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def printable(text: str) -> str:
    """Control characters in a user's text must not reach a terminal as commands."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
