"""From a TOML file and `--set` overrides to a `Study`."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.config.addresses import public, public_values
from pipeline.config.errors import InputError
from pipeline.config.formats import with_format_defaults
from pipeline.config.study import Study

DEFAULT_METHODS = (
    *("random", "popularity", "trending", "repeat", "covisit", "ctr", "ctr-deep", "ease", "ease-rescaled", "ease-deep"),
    *("content", "content-deep", "mf", "mf-penalised", "two-tower", "sasrec"),
    *("mf-pnsm", "dice", "vbpr", "causalrec", "mmgcn-frozen", "cr", "mmgcn", "mmgcn-ct", "hcr"),
    *("multi-interest", "cwmi", "funnel-deep-only", "funnel", "blend", "stack", "ranker"),
)


def load_study(path: str | Path, overrides: Sequence[str] = ()) -> Study:
    """Read a study file.

    Args:
        path: A TOML file in UTF-8. Paths in it are relative to it.
        overrides: Changes to its keys, each as `key=value`, such as `methods.dice.alpha=0.2`.

    Raises:
        InputError: The file cannot be read, or a key is unknown or has a wrong value.
    """
    path = Path(path).absolute()
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path.name} is not valid TOML in UTF-8: {error}") from None
    return study_from(keys, path, overrides)


def study_from(keys: Mapping[str, Any], file: Path | None = None, overrides: Sequence[str] = ()) -> Study:
    """The study with these keys. Its paths are relative to its file, or without one to the working folder."""
    keys, folder = dict(keys), file.parent if file else Path.cwd()
    # Filled in first, so that overriding one method's setting does not make it the only method.
    keys["methods"] = keys.get("methods") or {method: {} for method in DEFAULT_METHODS}
    for override in overrides:
        _apply(keys, *_parsed(override))
    study = Study.parse(with_format_defaults(keys, folder), file.name if file else "The study")
    return study.at(folder, str(file or ""), list(map(public_override, overrides)))


def public_override(override: str) -> str:
    """The override as it may be stored. It is unchanged unless a URL in it has parts that are not public."""
    dotted, value = _parsed(override)
    return override if public_values(value) == value else f"{dotted}={public_values(value)}"


def _parsed(override: str) -> tuple[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip().split(".")[-1] or "://" in dotted:
        raise InputError(f"--set takes key=value, such as split.holdout=time, not '{public(override)}'.")
    try:
        return dotted, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return dotted, text.strip()


def _apply(keys: dict[str, Any], dotted: str, value: Any) -> None:
    *tables, key = dotted.strip().split(".")
    for name in tables:
        keys = keys.setdefault(name, {})
        if not isinstance(keys, dict):
            raise InputError(f"--set {dotted}: '{name}' is not a table.")
    keys[key] = value
