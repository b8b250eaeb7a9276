"""Which methods a run trains, and why it skips the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from pipeline.config.errors import InputError, suggest
from pipeline.config.profile import Profile
from pipeline.config.settings import Settings
from pipeline.config.study import Study
from pipeline.methods.method import Method, Variant
from pipeline.methods.registry import BUILT_IN, find_method, method_names
from pipeline.storage.limits import shortfall
from pipeline.training.settings import MethodSettings

BLEND = "blend"


class Status(TypedDict):
    method: str
    status: Literal["ok", "skipped", "failed"]
    reason: str | None


class BlendSettings(Settings):
    """`members` is the most methods that the blend may hold."""

    members: Annotated[int, Field(ge=1, le=3)] = 3


@dataclass(frozen=True)
class MethodSpec:
    """A method as a study enters it. `fixed` are the settings that the user wrote, which tuning leaves alone."""

    label: str
    name: str
    settings: MethodSettings
    fixed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, label: str, name: str, keys: Mapping[str, Any]) -> "MethodSpec":
        method = find_method(name)
        return cls(label, name, method.settings.parse({**method.preset, **keys}, f"[methods.{label}]"), frozenset(keys))

    @property
    def method(self) -> Method[Any]:
        return find_method(self.name)

    def features(self, profile: Profile) -> list[str]:
        return list(self.method.features(profile, self.settings))

    def readings(self, profile: Profile) -> list[Variant]:
        return [each for each in self.method.readings if all(need.met(profile, self.settings) for need in each.needs)]

    def obstacle(self, profile: Profile) -> str | None:
        """Why this data or this machine cannot train it."""
        if unmet := [need.what for need in self.method.needs if not need.met(profile, self.settings)]:
            return f"needs {' and '.join(unmet)}"
        if unknown := [name for name in self.features(profile) if name not in profile.features]:
            return f"needs the feature '{unknown[0]}'"
        return shortfall(self.method.memory(profile, self.settings))


@dataclass(frozen=True)
class Plan:
    """`statuses` has a row for everything that was asked for, and `entries` those that can run."""

    entries: tuple[MethodSpec, ...]
    blends: dict[str, BlendSettings]
    statuses: tuple[Status, ...]


def plan_methods(study: Study, profile: Profile, only: Sequence[str] | None = None) -> Plan:
    """The study's methods, or exactly the labels and built-in names in `only`."""
    listed = {label: _entry(label, keys) for label, keys in study.methods.items()}
    asked = listed
    if only is not None:
        labels = dict.fromkeys(_label_of(name, listed) for name in only)
        asked = {label: listed.get(label) or _entry(label, {}) for label in labels}
    candidates = [entry for entry in asked.values() if isinstance(entry, MethodSpec)]
    for entry in candidates:
        _check(entry, asked, profile)
    reasons = {entry.label: entry.obstacle(profile) for entry in candidates}
    entries = tuple(entry for entry in candidates if not reasons[entry.label])
    if not entries:
        why = "; ".join(f"{label} {reason}" for label, reason in reasons.items())
        raise InputError(f"No method can run: {why or 'name at least one besides the blend'}.")
    statuses = (
        Status(method=label, status="skipped" if reasons.get(label) else "ok", reason=reasons.get(label))
        for label in asked
    )
    return Plan(
        entries, {label: each for label, each in asked.items() if isinstance(each, BlendSettings)}, tuple(statuses)
    )


def _entry(label: str, keys: Mapping[str, Any]) -> MethodSpec | BlendSettings:
    settings = dict(keys)
    name = str(settings.pop("method", label))
    if name in _builtin_readings():
        raise InputError(
            f"'{name}' is a reading of '{_builtin_readings()[name]}'. List that method, and both are reported."
        )
    if name == BLEND:
        return BlendSettings.parse(settings, f"[methods.{label}]")
    if name not in BUILT_IN and name not in method_names():
        hint = "" if "method" in keys else ' A label of your own needs a key such as method = "dice".'
        raise InputError(f"Unknown method '{name}'. {suggest(name, [*method_names(), BLEND])}{hint}")
    return MethodSpec.of(label, name, settings)


def _builtin_readings() -> dict[str, str]:
    return {f"{name}-{reading.suffix}": name for name, method in BUILT_IN.items() for reading in method.readings}


def _label_of(name: str, listed: Mapping[str, object]) -> str:
    """Naming a reading, such as `vbpr-debiased`, runs the fit that gives it."""
    if name in listed or name in (*method_names(), BLEND):
        return name
    if name in _builtin_readings():
        return _builtin_readings()[name]
    raise InputError(f"Unknown method '{name}'. {suggest(name, [*listed, *method_names(), BLEND])}")


def _check(entry: MethodSpec, labels: Mapping[str, object], profile: Profile) -> None:
    for reading in entry.method.readings:
        if (name := f"{entry.label}-{reading.suffix}") in labels:
            raise InputError(f"The label '{name}' is also the name of a reading of '{entry.label}'. Choose another.")
    for feature in entry.features(profile):
        if feature not in profile.features:
            raise InputError(
                f"[methods.{entry.label}]: unknown feature '{feature}'. {suggest(feature, profile.features)}"
            )
