"""Something that a user should know about their data, their study or a model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

_MOST_OF_A_KIND = 3


class Finding(NamedTuple):
    """Code goes by the `kind`, and the `sentence` is for people. A `severe` finding keeps a model from going live.

    One that has a `key` is accepted along with the version that had it, and is only a warning from then on.

    A sentence is logged, stored and sent where `recause forget` cannot reach, so it names no user, except in a check.
    """

    kind: str
    sentence: str
    severe: bool = False
    key: str = ""

    @classmethod
    def of(cls, kind: str, clause: str, severe: bool = False, key: str = "") -> "Finding":
        """From a clause without a capital or a full stop."""
        return cls(kind, f"{clause[0].upper()}{clause[1:]}.", severe, key)

    @property
    def clause(self) -> str:
        return f"{self.sentence[0].lower()}{self.sentence[1:-1]}"


def without_echoes(findings: Iterable[Finding]) -> Iterator[Finding]:
    """A fault that many files share is told once, with a count of the others."""
    by_kind: dict[str, list[Finding]] = {}
    for each in findings:
        by_kind.setdefault(each.kind, []).append(each)
    for first, *others in by_kind.values():
        if len(others) < _MOST_OF_A_KIND:
            yield from (first, *others)
        else:
            yield first._replace(sentence=f"{first.sentence} There are {len(others):,} more warnings like this one.")


def sentences(findings: Iterable[Finding]) -> list[str]:
    return [each.sentence for each in findings]
