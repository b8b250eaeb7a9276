"""Lengths of time as a study writes them, such as "90d" or "36 hours"."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3600,
    "d|days?": 86_400,
    "w|weeks?": 7 * 86_400,
    "y|years?": 365 * 86_400,
}
_LONGEST = 200 * 365 * 86_400


def microseconds(duration: str) -> int:
    """Raises ValueError unless the text is a number and a unit, from a second to 200 years."""
    # A capital M could be minutes or months.
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?!M\s*$)([A-Za-z]+)\s*", duration)
    for unit, seconds in _SECONDS.items():
        if found and re.fullmatch(unit, found[2].lower()) and 1 <= float(found[1]) * seconds <= _LONGEST:
            return round(float(found[1]) * seconds * 1e6)
    raise ValueError(
        f"'{duration}' is no length of time. Give a number and s, m (minutes), h, d, w or y, as in \"90d\". "
        "Write months as days"
    )


def _checked(value: Any) -> str:
    if value != "":
        microseconds(str(value))
    return value


# Empty text means "not set".
Duration = Annotated[str, BeforeValidator(_checked)]
