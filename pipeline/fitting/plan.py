"""Which methods a run trains, and why it skips the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from pipeline.config.errors import InputError, suggest
from pipeline.config.profile import Profile
from pipeline.config.settings import Settings
from pipeline.config.study import Study
from pipeline.fitting.spec import MethodSpec
from pipeline.methods.registry import BUILT_IN, Methods

BLEND = "blend"
_VARIANTS = {f"{name}-{variant.suffix}": name for name, method in BUILT_IN.items() for variant in method.readings}


class Status(TypedDict):
    method: str
    status: Literal["ok", "skipped", "failed"]
    reason: str | None


class BlendSettings(Settings):
    """`members` is the most methods that the blend may hold."""

    members: Annotated[int, Field(ge=1, le=3)] = 3


@dataclass(frozen=True)
class MethodChoice:
    """`only` has the labels and names to run in place of the study's own, and `known` what a name may refer to."""

    only: Sequence[str] | None = None
    known: Methods = field(default_factory=Methods)


@dataclass(frozen=True)
class Plan:
    """`statuses` has a row for everything that was asked for, and `specs` the methods that can run.

    `biases` says what each causal method among them removes, by label, whether or not it can run.
    """

    specs: tuple[MethodSpec, ...]
    blends: dict[str, BlendSettings]
    statuses: tuple[Status, ...]
    known: Methods
    biases: dict[str, str]


def plan_methods(study: Study, profile: Profile, choice: MethodChoice) -> Plan:
    """Check the settings of the chosen methods, and find those that this data and this machine can train."""
    listed = asked = {label: _spec(label, keys, choice.known) for label, keys in study.methods.items()}
    if choice.only is not None:
        labels = dict.fromkeys(_label_of(name, listed, choice.known) for name in choice.only)
        asked = {label: listed.get(label) or _spec(label, {}, choice.known) for label in labels}
    candidates = [spec for spec in asked.values() if isinstance(spec, MethodSpec)]
    for spec in candidates:
        _check(spec, asked, profile)
    reasons = {spec.label: spec.obstacle(profile) for spec in candidates}
    specs = tuple(spec for spec in candidates if not reasons[spec.label])
    if not specs:
        why = "; ".join(f"{label} {reason}" for label, reason in reasons.items())
        raise InputError(f"No method can run: {why or 'name at least one besides the blend'}.")
    statuses = (
        Status(method=label, status="skipped" if reasons.get(label) else "ok", reason=reasons.get(label))
        for label in asked
    )
    blends = {label: each for label, each in asked.items() if isinstance(each, BlendSettings)}
    biases = {spec.label: spec.method.bias for spec in candidates if spec.method.role == "causal"}
    return Plan(specs, blends, tuple(statuses), choice.known, biases)


def _spec(label: str, keys: Mapping[str, Any], known: Methods) -> MethodSpec | BlendSettings:
    settings = dict(keys)
    name = str(settings.pop("method", label))
    if name in _VARIANTS:
        raise InputError(f"'{name}' is a variant of '{_VARIANTS[name]}'. List that method, and both are reported.")
    if name == BLEND:
        return BlendSettings.parse(settings, f"[methods.{label}]")
    if name not in BUILT_IN and name not in known.names():
        hint = "" if "method" in keys else ' A label of your own needs a key such as method = "dice".'
        raise InputError(f"Unknown method '{name}'. {suggest(name, [*known.names(), BLEND])}{hint}")
    return MethodSpec.of(label, known.find(name), settings)


def _label_of(name: str, listed: Mapping[str, object], known: Methods) -> str:
    """Naming a variant, such as `vbpr-debiased`, runs the fit that gives it."""
    if name in listed or name in (*known.names(), BLEND):
        return name
    if name in _VARIANTS:
        return _VARIANTS[name]
    raise InputError(f"Unknown method '{name}'. {suggest(name, [*listed, *known.names(), BLEND])}")


def _check(spec: MethodSpec, labels: Mapping[str, object], profile: Profile) -> None:
    for variant in spec.method.readings:
        if (name := f"{spec.label}-{variant.suffix}") in labels:
            raise InputError(f"The label '{name}' is also the name of a variant of '{spec.label}'. Choose another.")
    for feature in spec.features(profile):
        if feature not in profile.features:
            raise InputError(
                f"[methods.{spec.label}]: unknown feature '{feature}'. {suggest(feature, profile.features)}"
            )
