"""Every method that a study can name."""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pipeline.config.errors import InputError, suggest
from pipeline.methods import (
    causalrec,
    chance,
    content,
    cr,
    ctr,
    cwmi,
    dice,
    ease,
    ease_sparse,
    hcr,
    ials,
    mf,
    mmgcn,
    popularity,
    trending,
    two_tower,
    visual,
)
from pipeline.methods.method import Method

ENTRY_POINT_GROUP = "recause.methods"

_BASELINES = (chance, popularity, trending, ctr, ease, ease_sparse, content, mf, ials, two_tower)
BUILT_IN: dict[str, Method[Any]] = {
    method.name: method
    for module in (*_BASELINES, dice, visual, causalrec, mmgcn, cr, hcr, cwmi)
    for method in module.METHODS
}
# A package may have taken one of these names before it was built in, and then keeps it.
_LATER_NAMES = (
    *("random", "trending", "ctr", "ctr-deep", "ease-deep", "content", "content-deep", "two-tower"),
    *("ease-sparse", "ease-sparse-rescaled", "ease-sparse-deep", "ials"),
)


@dataclass(frozen=True)
class Methods:
    """The methods that one run can name: the built-in ones, installed ones, and `Method` objects passed to it."""

    passed: Mapping[str, Method[Any]] = field(default_factory=dict)

    @classmethod
    def including(cls, methods: Iterable[Method[Any]]) -> "Methods":
        """A notebook redefines a method without raising its `version`, so a passed method's fits are never reused."""
        passed: dict[str, Method[Any]] = {}
        for method in methods:
            if method.name in BUILT_IN or passed.setdefault(method.name, method) is not method:
                raise InputError(f"Another method is already called '{method.name}'. Give yours a name of its own.")
        return cls({name: replace(method, version=uuid.uuid4().int) for name, method in passed.items()})

    def names(self) -> list[str]:
        return list(dict.fromkeys([*_installed_names(), *self.passed]))

    def find(self, name: str) -> Method[Any]:
        return self.passed.get(name) or _find_installed(name)


def _installed_names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


@cache
def _find_installed(name: str) -> Method[Any]:
    """A package's method is imported only when it is named, so a broken one harms no other study."""
    is_reserved = name in BUILT_IN and name not in _LATER_NAMES
    for point in () if is_reserved else entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            method = point.load()
        except Exception as error:
            raise InputError(f"The method '{name}' cannot be imported from {point.value}: {error!r}") from error
        if not isinstance(method, Method) or method.name != name:
            raise InputError(f"The entry point {point.value} must be a recause.Method whose name is '{name}'.")
        return method
    if name in BUILT_IN:
        return BUILT_IN[name]
    raise InputError(f"Unknown method '{name}'. {suggest(name, _installed_names())}")
