"""Every method that a study can name: ours, and those of installed packages."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pipeline.config.errors import InputError, suggest
from pipeline.methods import causalrec, cr, cwmi, dice, ease, hcr, mf, mmgcn, popularity, visual
from pipeline.methods.method import Method

ENTRY_POINT_GROUP = "recause.methods"

BUILT_IN: dict[str, Method[Any]] = {
    method.name: method
    for module in (popularity, ease, mf, dice, visual, causalrec, mmgcn, cr, hcr, cwmi)
    for method in module.METHODS
}


def method_names() -> list[str]:
    return [*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names - BUILT_IN.keys())]


@cache
def find_method(name: str) -> Method[Any]:
    """A package's method is imported only when it is named, so a broken one harms no other study."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    for point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            method = point.load()
        except Exception as error:
            raise InputError(f"The method '{name}' cannot be imported from {point.value}: {error!r}") from error
        if not isinstance(method, Method) or method.name != name:
            raise InputError(f"The entry point {point.value} must be a recause.Method whose name is '{name}'.")
        return method
    raise InputError(f"Unknown method '{name}'. {suggest(name, method_names())}")
