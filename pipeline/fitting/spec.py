"""A method with the label and the settings that a study gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.method_settings import MethodSettings, TrainingSettings
from pipeline.config.profile import Profile
from pipeline.methods.method import SIGNAL_NEEDS, Method, Variant
from pipeline.storage.limits import memory_shortfall


@dataclass(frozen=True)
class MethodSpec:
    """One method as a run trains it. A study may list the same method under several labels.

    Attributes:
        label: Its name in the study and in the report.
        fixed: The names of the settings that the user wrote, which tuning leaves as they are.
    """

    label: str
    method: Method[Any]
    settings: MethodSettings
    fixed: frozenset[str] = frozenset()

    @classmethod
    def from_keys(cls, label: str, method: Method[Any], keys: Mapping[str, Any]) -> "MethodSpec":
        """Return the method with the keys of a study's `[methods.LABEL]`, which override its preset.

        Raises:
            InputError: A key is unknown, or its value is not allowed.
        """
        settings = method.settings.parse({**method.preset, **keys}, f"[methods.{label}]")
        return cls(label=label, method=method, settings=settings, fixed=frozenset(keys))

    def with_settings(self, changes: Mapping[str, Any]) -> "MethodSpec":
        """Return the same method with these settings changed. They do not count as written by the user."""
        return replace(self, settings=self.settings.but(**changes))

    def cache_key(self) -> object:
        """Return all that a fit depends on.

        The label and the popularity penalty are left out, so `mf-penalised` and `mf` share one stored fit.
        """
        fit = self.method.fit
        settings = self.settings.model_dump(exclude={"popularity_penalty"})
        return [fit.__module__, fit.__qualname__, self.method.version, settings]

    @property
    def is_by_gradient(self) -> bool:
        """Whether it is trained by gradient descent, in epochs. Other methods count, or solve in closed form."""
        return isinstance(self.settings, TrainingSettings)

    def features(self, profile: Profile) -> list[str]:
        """Return the names of the item features that it reads. Its settings may name one that the data lacks."""
        return list(self.method.features(profile, self.settings))

    def variants(self, profile: Profile) -> list[Variant]:
        """Return the method's variants whose needs the data meets."""
        variants = []
        for variant in self.method.readings:
            if all(need.met(profile, self.settings) for need in variant.needs):
                variants.append(variant)
        return variants

    def memory(self, profile: Profile) -> int:
        """Return an estimate of the bytes that its fit takes."""
        return self.method.memory(profile, self.settings)

    def why_untrainable(self, profile: Profile) -> str | None:
        """Return why this data or this machine cannot train it, or None if it can."""
        unmet_need = self.unmet_need(profile)
        if unmet_need:
            return unmet_need
        return memory_shortfall(self.memory(profile))

    def unmet_need(self, profile: Profile) -> str | None:
        """Return what the data lacks for it, as a phrase that starts with "needs", or None."""
        lacking = []
        for need in (*self.method.needs, *SIGNAL_NEEDS):
            if not need.met(profile, self.settings) and need.what not in lacking:
                lacking.append(need.what)
        if lacking:
            return f"needs {' and '.join(lacking)}"

        for name in self.features(profile):
            if name not in profile.features:
                return f"needs the feature '{name}'"
        return None
