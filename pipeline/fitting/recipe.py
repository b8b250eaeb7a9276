"""How a model was made, in a form that is stored with it and can be trained again on another day's rows."""

from contextlib import suppress
from typing import Any, Literal

from pipeline.config.errors import InputError
from pipeline.config.settings import Settings
from pipeline.methods.registry import Methods


class Ingredient(Settings):
    """One component of a model. `reading` is the suffix of its variant."""

    label: str
    method: str
    settings: dict[str, Any]
    reading: str
    weight: float


class Recipe(Settings):
    """`blend_penalty` is None for a single method, whose penalty is among its settings."""

    format: Literal[1] = 1
    name: str
    ingredients: tuple[Ingredient, ...]
    blend_penalty: float | None

    @property
    def substance(self) -> object:
        """The recipe without its names."""
        return [self.blend_penalty, [each.model_dump(mode="json", exclude={"label"}) for each in self.ingredients]]

    def with_defaults(self, known: Methods) -> "Recipe":
        """The recipe with the defaults of any settings that its methods have gained since it was stored."""
        ingredients = []
        for each in self.ingredients:
            defaults = {}
            with suppress(InputError):
                method = known.find(each.method)
                defaults = method.settings.parse({**method.preset, **each.settings}, "").model_dump(
                    mode="json", exclude={"popularity_penalty"}
                )
            ingredients.append(each.but(settings=defaults | each.settings))
        return self.but(ingredients=tuple(ingredients))


class Incumbent(Settings):
    """The registered champion: its recipe, the clicks it was trained on, and its objective's value on validation."""

    recipe: Recipe
    clicks: int
    objective: str
    value: float
