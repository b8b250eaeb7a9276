"""Errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """A mistake in the user's study, data or arguments. The message alone says what to change."""


class FitError(Exception):
    """One method cannot be trained on this data. The others go on."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    by_lower = {name.lower(): name for name in known}
    if nearest := get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(list(by_lower.values())[:40]) or '(none)'}."
